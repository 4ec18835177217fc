"""16-bit values, one at a time or two to a register. PTX ISA: "Half Precision fma" and "prmt"."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from tilewright.lang import Type, Value, constant, f16, u32
from tilewright.lang.machine import Machine, per_lane
from tilewright.targets.nvidia.ptx import Instruction, instruction


@cache
def _fma(element: Type, type: Type) -> Instruction:
    """On one `element`, or on two of them in a u32."""

    def meaning(machine: Machine, *operands: Any) -> Any:
        a, b, c = (np.array(per_lane(machine, each)).view(element.numpy).astype(np.float64) for each in operands)
        return (a * b + c).astype(element.numpy).view(type.numpy)

    lanes = f"{element}x2" if type == u32 else f"{element}"
    return Instruction(
        f"fma_{lanes}", f"fma.rn.{lanes} $result, $a, $b, $c;", meaning, dict.fromkeys("abc", type), type, pure=True
    )


def multiply_add(a: Value, b: Value, c: Value) -> Value:
    """`a * b + c` with one rounding, for three f16 or for three pairs of them, each in a u32."""
    result: Value = _fma(f16, a.type)(a, b, c)
    return result


def _twice(type: Type, number: float) -> Value:
    return constant(int(np.full(2, number, type.numpy).view(np.uint32)[0]), u32)


def scaled_add(type: Type, pair: Value, scale: float, addend: Value | None = None) -> Value:
    """`pair * scale + addend` with one rounding, for pairs of f16 or of bf16. The latter need sm80."""
    result: Value = _fma(type, u32)(pair, _twice(type, scale), _twice(type, -0.0) if addend is None else addend)
    return result


@instruction("prmt.b32 $result, $a, $b, $digits;", result=u32, pure=True, a=u32, b=u32, digits=u32)
def _permute(machine: Machine, a: Any, b: Any, digits: Any) -> Any:
    """Each of four hexadecimal digits picks one of the eight bytes. Ours are below 8, and so never spread a sign."""
    source = np.stack([per_lane(machine, a), per_lane(machine, b)], axis=1).view(np.uint8)
    picks = per_lane(machine, digits)[:, None] >> np.arange(0, 16, 4) & 7
    return np.take_along_axis(source, picks, axis=1).view(np.uint32)[:, 0]


def same_halves(a: Value, b: Value, upper: Value) -> Value:
    """The lower halves of two words in one, or where `upper` is 1 their upper halves."""
    result: Value = _permute(a, b, (0x5410 + upper * 0x2222).to(u32))
    return result

"""Products and sums in fp16, one at a time or two to a register. PTX ISA: "Half Precision fma"."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from tilewright.lang import Type, Value, f16
from tilewright.lang.machine import Machine, per_lane
from tilewright.targets.nvidia.ptx import Instruction


@cache
def _fma(type: Type) -> Instruction:
    def meaning(machine: Machine, *operands: Any) -> Any:
        a, b, c = (np.array(per_lane(machine, each)).view(np.float16) for each in operands)
        return (a.astype(np.float64) * b + c).astype(np.float16).view(type.numpy)

    lanes = "f16" if type == f16 else "f16x2"
    return Instruction(
        f"fma_{lanes}", f"fma.rn.{lanes} $result, $a, $b, $c;", meaning, dict.fromkeys("abc", type), type, pure=True
    )


def multiply_add(a: Value, b: Value, c: Value) -> Value:
    """`a * b + c` with one rounding, for three f16 or for three pairs of them, each in a u32."""
    result: Value = _fma(a.type)(a, b, c)
    return result

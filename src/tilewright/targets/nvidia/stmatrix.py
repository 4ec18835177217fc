"""Packing pairs of 16-bit values, and moving 8x8 matrices of them. PTX ISA: "cvt", "stmatrix" and "ldmatrix"."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.lang import Type, Value, f32, i32, u32, u32x4
from tilewright.lang.machine import Machine, per_lane, whole_warp
from tilewright.targets.nvidia.ptx import Instruction, instruction
from tilewright.targets.nvidia.threads import LANES


@cache
def _pack(type: Type) -> Instruction:
    def meaning(machine: Machine, low: Any, high: Any) -> Any:
        low_bits, high_bits = (value.astype(type.numpy).view(np.uint16).astype(np.uint32) for value in (low, high))
        return low_bits | high_bits << 16

    text = f"cvt.rn.{type}x2.f32 $result, $high, $low;"
    return Instruction(f"pack_{type}", text, meaning, {"low": f32, "high": f32}, u32, pure=True)


def pack(type: Type, low: Value, high: Value) -> Value:
    """Two f32, each rounded to the nearest value of a 16-bit type, in one u32."""
    packed: Value = _pack(type)(low, high)
    return packed


def _storing(qualifiers: str) -> Callable[[Any], Instruction]:
    text = f"stmatrix.sync.aligned.m8n8.{qualifiers}.shared.b16 [$row], {{$m0, $m1, $m2, $m3}};"
    return instruction(text, row=i32, m0=u32, m1=u32, m2=u32, m3=u32)


def _matrices(machine: Machine, registers: Sequence[Any]) -> NDArray[np.uint16]:
    """Each register is a matrix, of which lane l holds row l // 4 and the two columns from l % 4 * 2."""
    whole_warp(machine, "stmatrix")
    return np.stack([per_lane(machine, register) for register in registers]).view(np.uint16).reshape(4, 8, 8)


@_storing("x4")
def store_matrices(machine: Machine, row: Any, *registers: Any) -> None:
    """Row r of matrix m is stored, as 16 bytes, at the address that lane 8 * m + r gives."""
    machine.write_shared(per_lane(machine, row), _matrices(machine, registers).reshape(LANES, 8).view(np.uint8))


@_storing("x4.trans")
def store_transposed(machine: Machine, row: Any, *registers: Any) -> None:
    """The same, with each matrix's columns in place of its rows."""
    columns = _matrices(machine, registers).transpose(0, 2, 1)
    machine.write_shared(per_lane(machine, row), columns.reshape(LANES, 8).view(np.uint8))


@instruction("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 $result, [$row];", result=u32x4, row=i32)
def load_transposed(machine: Machine, row: Any) -> Any:
    """The inverse of `store_transposed`."""
    whole_warp(machine, "ldmatrix")
    values = machine.read_shared(per_lane(machine, row), 16).view(np.uint16).reshape(4, 8, 8)
    words = np.ascontiguousarray(values.transpose(0, 2, 1)).view(np.uint32).reshape(4, LANES)
    return np.ascontiguousarray(words.T).view(u32x4.numpy)[:, 0]

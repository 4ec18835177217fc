"""The tensor cores one warp at a time, from sm75 on, and what wgmma has in common with them.

PTX ISA: "Warp Level Matrix Multiply-Accumulate Instructions".
"""

from __future__ import annotations

from functools import cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tilewright.lang import Registers, Type, Value, f16, f32, i32, u32, u32x4, unpack
from tilewright.lang.machine import Machine, RegisterFile, whole_warp
from tilewright.targets.nvidia.ptx import InOut, Instruction, instruction
from tilewright.targets.nvidia.threads import LANES
from tilewright.targets.warp_instruction import WarpInstruction

# An fp32 of which the tensor cores read only the upper 19 bits. It names an instruction's operands; values stay f32.
tf32 = Type("tf32", "float", np.float32)
_TF32_BITS = np.uint32(0xFFFFE000)


def rounded_to_tf32(values: Any, ties: Literal["even", "away"]) -> Any:
    bits = values.view(np.uint32)
    half = np.uint32(0x1000) if ties == "away" else np.uint32(0xFFF) + (bits >> 13 & np.uint32(1))
    return np.where(np.isfinite(values), (bits + half) & _TF32_BITS, bits).view(np.float32)[()]


@instruction(
    "{ .reg .b32 t; cvt.rna.tf32.f32 t, $value; mov.b32 $result, t; }",
    result=f32,
    mnemonic="cvt.rna.tf32.f32",
    pure=True,
    value=f32,
)
def round_to_tf32(machine: Machine, value: Any) -> Any:
    return rounded_to_tf32(value, ties="away")


def operand_values(data: NDArray[Any], type: Type) -> NDArray[np.float32]:
    """What the tensor cores make of an operand's bytes."""
    if type == tf32:
        return (data.view(np.uint32) & _TF32_BITS).view(np.float32)
    return data.view(type.numpy).astype(np.float32)


def lane_origin(lane: Any) -> tuple[Any, Any]:
    """The row and column, in its warp's 16 rows, of a lane's first sum."""
    return lane // 4, lane % 4 * 2


def register_offset(register: Any) -> tuple[Any, Any]:
    """The rows and columns from a lane's first sum to the sum in this register."""
    return register // 2 % 2 * 8, register // 4 * 8 + register % 2


@cache
def sum_positions(columns: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The row and the column of every sum, by register and lane."""
    origin, offset = lane_origin(np.arange(LANES)), register_offset(np.arange(columns // 2)[:, None])
    return origin[0] + offset[0], origin[1] + offset[1]


@instruction("ldmatrix.sync.aligned.m8n8.x4.shared.b16 $result, [$row];", result=u32x4, row=i32)
def load_matrices(machine: Machine, row: Any) -> Any:
    """Lanes 8m to 8m + 7 address the 16-byte rows of matrix m. Lane l gets word l % 4 of row l // 4 of each."""
    whole_warp(machine, "ldmatrix")
    words = machine.read_shared(np.broadcast_to(row, LANES), 16).view(np.uint32).reshape(4, LANES)
    return np.ascontiguousarray(words.T).view(u32x4.numpy)[:, 0]


@cache
def _mma(type: Type, chunks: int, half: int) -> Instruction:
    """16 x 8 sums, kept in one half of eight registers. Each operand register is 8 rows of one 16-byte chunk."""

    def matrix(registers: tuple[Any, ...]) -> NDArray[np.float32]:
        words = np.concatenate([np.broadcast_to(register, LANES).reshape(8, 4) for register in registers], axis=1)
        return operand_values(words, type)

    def meaning(machine: Machine, sums: RegisterFile, *operands: Any) -> None:
        whole_warp(machine, "mma.sync")
        a, b = operands[: 2 * chunks], operands[2 * chunks :]
        product = np.concatenate([matrix(a[0::2]), matrix(a[1::2])]) @ matrix(b).T
        machine.own(sums)[4 * half : 4 * half + 4] += product[sum_positions(8)]

    shape = f"m16n8k{chunks * 16 // type.bytes}"
    a, b = [f"a{index}" for index in range(2 * chunks)], [f"b{index}" for index in range(chunks)]
    sums = "{" + ", ".join(f"%{4 * half + index}" for index in range(4)) + "}"
    lists = ", ".join("{" + ", ".join(f"${name}" for name in names) + "}" for names in (a, b))
    text = f"mma.sync.aligned.{shape}.row.col.f32.{type}.{type}.f32 {sums}, {lists}, {sums};"
    operands: dict[str, Type | InOut] = {"sums": InOut(f32, 8), **dict.fromkeys(a + b, u32)}
    return Instruction(f"mma_{shape}_{type}_{('left', 'right')[half]}", text, meaning, operands)


@cache
def mma_sync(type: Type, generation: int) -> WarpInstruction | None:
    """16 x 16 sums over 32 bytes of depth, which one ldmatrix of each operand feeds. None if the chip lacks it."""
    if generation < 80 and type != f16:
        return None
    chunks = 2 if generation >= 80 else 1

    def multiply(sums: Registers, a: Value, b: Value) -> None:
        a_words, b_words = unpack(a, u32), unpack(b, u32)
        for half in range(2):
            for first in range(0, 2, chunks):
                a_part, b_part = a_words[2 * first :][: 2 * chunks], b_words[2 * half + first :][:chunks]
                _mma(type, chunks, half)(sums, *a_part, *b_part)

    return WarpInstruction(
        f32 if type == tf32 else type,
        rows=16,
        columns=16,
        chunks=2,
        registers=8,
        a_source=lambda lane: (lane % 16, lane // 16),
        b_source=lambda lane: (lane // 16 * 8 + lane % 8, lane // 8 % 2),
        fetch=load_matrices,
        multiply=multiply,
        lane_origin=lane_origin,
        register_offset=register_offset,
        prepare=round_to_tf32 if type == tf32 else None,
    )

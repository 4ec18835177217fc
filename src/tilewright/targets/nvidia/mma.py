"""The tensor cores one warp at a time, from sm75 on, and what wgmma has in common with them.

PTX ISA: "Warp Level Matrix Multiply-Accumulate Instructions".
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tilewright.lang import FP8, Registers, Type, Value, f16, f32, i8, i32, u32, u32x4, unpack
from tilewright.lang.machine import Machine, RegisterFile, per_lane, whole_warp
from tilewright.targets.nvidia.ptx import InOut, Instruction, instruction
from tilewright.targets.nvidia.threads import LANES
from tilewright.targets.warp_instruction import WarpInstruction

# The side of a warp's sums, and that of the squares which a 16-bit operand's registers hold.
SIDE, SQUARE = 16, 8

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


def sum_type(operand: Type) -> Type:
    return i32 if operand == i8 else f32


def type_suffix(a: Type, b: Type) -> str:
    """The types of the sums and of the two operands, as PTX names them."""
    return "s32.s8.s8" if a == i8 else f"f32.{a}.{b}"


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
    words = machine.read_shared(per_lane(machine, row), 16).view(np.uint32).reshape(4, LANES)
    return np.ascontiguousarray(words.T).view(u32x4.numpy)[:, 0]


@cache
def _mma(
    a_type: Type, b_type: Type, total: Type, row_groups: int, chunks: int, first: int, length: int = 8
) -> Instruction:
    """Groups of 8 x 8 sums, in the registers from `first` on. An operand is 8 rows of one 16-byte chunk.

    Sums of fp16 lie two to a register, and are rounded once in each instruction.
    """
    registers = range(first, first + row_groups * total.bytes // 2)

    def matrix(operands: list[NDArray[Any]], type: Type) -> NDArray[np.float32]:
        return operand_values(np.concatenate([register.reshape(8, 4) for register in operands], axis=1), type)

    def meaning(machine: Machine, sums: RegisterFile, *operands: Any) -> None:
        whole_warp(machine, "mma.sync")
        words = [per_lane(machine, operand) for operand in operands]
        a, b = words[: row_groups * chunks], words[row_groups * chunks :]
        left = np.concatenate([matrix(a[group::row_groups], a_type) for group in range(row_groups)])
        product, own = left @ matrix(b, b_type).T, machine.own(sums)
        if total == f16:
            added = own[registers].view(f16.numpy) + product.reshape(row_groups, -1)
            own[registers] = added.astype(f16.numpy).view(u32.numpy)
        else:
            rows, columns = (index[: len(registers)] for index in sum_positions(8))
            own[registers] += product[rows, columns].astype(total.numpy)

    shape = f"m{8 * row_groups}n8k{chunks * 16 // a_type.bytes}"
    suffix = "f16.f16.f16" if total == f16 else type_suffix(a_type, b_type)
    a, b = [f"a{index}" for index in range(row_groups * chunks)], [f"b{index}" for index in range(chunks)]
    sums = "{" + ", ".join(f"%{register}" for register in registers) + "}"
    lists = ", ".join("{" + ", ".join(f"${name}" for name in names) + "}" for names in (a, b))
    text = f"mma.sync.aligned.{shape}.row.col.{suffix}.{suffix[:3]} {sums}, {lists}, {sums};"
    operands: dict[str, Type | InOut] = {"sums": InOut(u32 if total == f16 else total, length)}
    operands |= dict.fromkeys(a + b, u32)
    return Instruction(f"mma_{shape}_{a_type}_from_{first}_of_{length}", text, meaning, operands)


def multiply_words(type: Type, generation: int, sums: Registers, a: Sequence[Value], b: Sequence[Value]) -> None:
    """16 x 8 sums of a 16-bit type, over any number of chunks. For each, `a` has two words and `b` has one."""
    step = 2 if generation >= 80 else 1
    for first in range(0, len(b), step):
        part = b[first : first + step]
        _mma(type, type, f32, 2, len(part), 0, len(sums))(sums, *a[2 * first :][: 2 * len(part)], *part)


@cache
def mma_sync(a_type: Type, b_type: Type, generation: int, total: Type | None = None) -> WarpInstruction | None:
    """16 x 16 sums over 32 bytes of depth, which one ldmatrix of each operand feeds. None if the chip lacks it.

    Operands of fp16 may have that as the sums' type, `total`.
    """
    if generation < (89 if a_type in FP8 else 75 if a_type in (f16, i8) else 80):
        return None
    chunks, row_groups = (2, 2) if generation >= 80 else (1, 1 if a_type == i8 else 2)
    total = total or sum_type(a_type)
    words = 2 * total.bytes

    def multiply(sums: Registers, a: Value, b: Value) -> None:
        a_words, b_words = unpack(a, u32), unpack(b, u32)
        for half, chunk, group in itertools.product(range(2), range(0, 2, chunks), range(0, 2, row_groups)):
            a_part, b_part = a_words[2 * chunk + group :][: row_groups * chunks], b_words[2 * half + chunk :][:chunks]
            first = (2 * half + group) * words // 4
            _mma(a_type, b_type, total, row_groups, chunks, first, words)(sums, *a_part, *b_part)

    return WarpInstruction(
        a_type=f32 if a_type == tf32 else a_type,
        b_type=f32 if b_type == tf32 else b_type,
        sum_type=total,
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
        prepare=round_to_tf32 if a_type == tf32 else None,
    )

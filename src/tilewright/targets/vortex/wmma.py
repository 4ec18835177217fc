"""The tensor core: 8 x 8 sums with 8 lanes and 16 x 16 with 32, over a depth of 8, all in fp32.

Its operands are fixed registers: A in f0 to f7, B in f8 to f15, and the sums in f16 to f23 or in f24 to f31.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.lang import Registers, Value, f32, load, u32x4, unpack
from tilewright.lang.machine import Machine, RegisterFile, per_lane, whole_warp
from tilewright.lang.tree import Operation, Spelling
from tilewright.lang.values import operand, perform
from tilewright.problem import VECTOR_BYTES
from tilewright.targets.warp_instruction import WarpInstruction

DEPTH = REGISTERS = 8
OPCODE = 0x7B


def _bases(lane: Any, lanes: int) -> tuple[Any, Any]:
    """Of the rows and the columns of a group of four lanes."""
    group = lane // 4
    return (4 * group, 0) if lanes == 8 else (group % 2 * 8 + group // 4 * 4, group % 4 // 2 * 8)


def a_row(lane: Any, lanes: int) -> Any:
    return _bases(lane, lanes)[0] + lane % 4


def b_column(lane: Any, lanes: int) -> Any:
    return lane if lanes == 8 else _bases(lane, lanes)[1] + lane // 16 * 4 + lane % 4


def lane_origin(lane: Any, lanes: int) -> tuple[Any, Any]:
    row, column = _bases(lane, lanes)
    return row + (lane & 1), column + (lane & 2)


def register_offset(register: Any) -> tuple[Any, Any]:
    return register & 2, register & 5


def products(a: NDArray[np.float32], b: NDArray[np.float32], sums: NDArray[np.float32]) -> NDArray[np.float32]:
    """The new sums. All three are by register and lane. Every product and every sum is rounded."""
    lanes = np.arange(count := a.shape[1])
    left, right = np.empty((2, DEPTH, 8 if count == 8 else 16), np.float32)
    left[:, a_row(lanes, count)], right[:, b_column(lanes, count)] = a, b
    (row, column), (down, across) = lane_origin(lanes, count), register_offset(np.arange(REGISTERS)[:, None])
    terms = left[:, row + down] * right[:, column + across]
    for first in range(0, DEPTH, 2):
        # The unit adds two idle products too, which turns a negative zero positive.
        sums = terms[first] + terms[first + 1] + np.float32(0) + sums
    return np.where(np.isnan(sums), np.float32(np.nan), sums)


def _meaning(machine: Machine, sums: RegisterFile, *operands: Any) -> None:
    whole_warp(machine, "wmma")
    values = np.stack([per_lane(machine, each) for each in operands])
    machine.own(sums)[:] = products(values[:DEPTH], values[DEPTH:], machine.own(sums))


def _instruction(accumulator: int) -> Callable[[Registers, Sequence[Value], Sequence[Value]], None]:
    """The asm names every register that it reads or writes, so the compiler may use them in between."""
    inputs = range(2 * DEPTH)
    sums = range(2 * DEPTH + accumulator * REGISTERS, 2 * DEPTH + (accumulator + 1) * REGISTERS)
    sources = [*((each, f"x{each}") for each in inputs), *((each, f"sums[{each - sums[0]}]") for each in sums)]
    lines = [f'register f32 f{each} asm("f{each}") = {source};' for each, source in sources]
    written, read = ", ".join(f'"+f"(f{each})' for each in sums), ", ".join(f'"f"(f{each})' for each in inputs)
    lines.append(f'asm volatile(".insn r {OPCODE:#x}, 0, 0, x{accumulator}, x0, x0" : {written} : {read});')
    lines += [f"{source} = f{each};" for each, source in sources[len(inputs) :]]
    name, parameters = f"vx_wmma_{accumulator}", ", ".join(f"f32 x{each}" for each in inputs)
    helper = "\n    ".join([f"INLINE void {name}(f32* sums, {parameters}) {{", *lines]) + "\n}"
    call = f"{name}({', '.join(f'{{{each}}}' for each in range(1 + len(inputs)))})"
    operation = Operation(f"wmma.f{sums[0]}", None, _meaning, Spelling(call, helper))

    def multiply(sums: Registers, a: Sequence[Value], b: Sequence[Value]) -> None:
        perform(operation, operand(sums, f32), *(operand(each, f32) for each in (*a, *b)))

    return multiply


def _fetch(address: Value) -> list[Value]:
    """A lane's whole row. The swizzle keeps its two chunks side by side, in either order."""
    return [value for chunk in (address, address ^ VECTOR_BYTES) for value in unpack(load(u32x4, chunk), f32)]


@cache
def wmma(lanes: int) -> WarpInstruction:
    return WarpInstruction(
        a_type=f32,
        b_type=f32,
        sum_type=f32,
        rows=8 if lanes == 8 else 16,
        columns=8 if lanes == 8 else 16,
        chunks=DEPTH * f32.bytes // VECTOR_BYTES,
        registers=REGISTERS,
        a_source=lambda lane: (a_row(lane, lanes), 0),
        b_source=lambda lane: (b_column(lane, lanes), 0),
        fetch=_fetch,
        multiply=_instruction(0),
        alternate=_instruction(1),
        takes_words=True,
        lane_origin=lambda lane: lane_origin(lane, lanes),
        register_offset=register_offset,
    )

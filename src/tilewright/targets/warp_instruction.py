"""A warp-level matrix instruction, as data. The portable mainloop takes any of them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from tilewright.lang import Registers, Type, Value, f32, load, multiply_add, u32x4, unpack

# From a lane or a register, to a row and something along it.
Map = Callable[[Any], tuple[Any, Any]]

# Adds to the sums the product of what has been fetched of the two operands.
Multiply = Callable[[Registers, Any, Any], None]


@dataclass(frozen=True)
class WarpInstruction:
    """sums (rows x columns) += a (rows x depth) times the transpose of b (columns x depth).

    Both operands lie in shared memory in rows of 16-byte chunks, and one step takes `chunks` of each row. To fetch an
    operand, each lane names the (row, chunk) that its source map gives. A sum's (row, column) is its lane's origin plus
    its register's offset. Sums of fp16 lie two to a word, and `registers` counts them as they are once promoted.
    """

    a_type: Type
    b_type: Type
    sum_type: Type
    rows: int
    columns: int
    chunks: int
    registers: int
    a_source: Map
    b_source: Map
    fetch: Callable[[Value], Any]
    multiply: Multiply
    lane_origin: Map
    register_offset: Map
    # What a value needs on its way into shared memory.
    prepare: Callable[[Value], Value] | None = None
    # The same product in another set of registers, for every second tile.
    alternate: Multiply | None = None
    # Whether an operand is just the words of a lane's chunks, which then need not be aligned.
    takes_words: bool = False

    def in_turns(self) -> Iterator[Multiply]:
        """The product for each tile, one after another."""
        return itertools.cycle(filter(None, [self.multiply, self.alternate]))


def _inner_product(sums: Registers, a: Value, b: Value) -> None:
    total = sums[0]
    for left, right in zip(unpack(a, f32), unpack(b, f32), strict=True):
        total = multiply_add(left, right, total)
    sums[0] = total


@cache
def plain_fma(lanes: int) -> WarpInstruction:
    """IEEE fp32 with no matrix unit: the lanes form a grid, and each sums one element."""
    columns = 1 << (lanes.bit_length() // 2)
    return WarpInstruction(
        a_type=f32,
        b_type=f32,
        sum_type=f32,
        rows=lanes // columns,
        columns=columns,
        chunks=1,
        registers=1,
        a_source=lambda lane: (lane // columns, 0),
        b_source=lambda lane: (lane % columns, 0),
        fetch=lambda address: load(u32x4, address),
        multiply=_inner_product,
        lane_origin=lambda lane: (lane // columns, lane % columns),
        register_offset=lambda register: (0, 0),
    )

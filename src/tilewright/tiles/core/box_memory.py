"""A box of values in shared memory, and where each of them lies."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from tilewright.lang import VECTORS, Int, Type, Value, load, pack, store, unpack
from tilewright.problem import VECTOR_BYTES, Ints, ceil_div, round_up

CHANNELS, COLUMNS, ROWS = 0, 1, 2


def run_type(type: Type, width: int) -> Type:
    return type if width == 1 else VECTORS[type.bytes * width]


def moved(index: Sequence[Int], axis: int, by: Int) -> tuple[Any, ...]:
    return (*index[:axis], index[axis] + by, *index[axis + 1 :])


@dataclass(frozen=True)
class SharedBox:
    """The elements along the axis `along` are adjacent: the channels of each pixel, or the columns of each plane."""

    type: Type
    sizes: Ints
    along: int
    # A step along this axis takes an odd number of chunks, which spreads neighbours over the banks.
    staggered: int | None = None
    # The even columns of a row come before the odd ones, so that a stride of 2 still meets every bank.
    parted: bool = False

    @property
    def pitches(self) -> list[int]:
        pitches, step = [0] * len(self.sizes), self.type.bytes
        for axis in (*range(self.along, len(self.sizes)), *range(self.along)):
            if axis != self.along:
                step = (ceil_div(step, VECTOR_BYTES) | (axis == self.staggered)) * VECTOR_BYTES
            pitches[axis], step = step, step * self.sizes[axis]
        return pitches

    @property
    def bytes(self) -> int:
        return round_up(max(map(math.prod, zip(self.pitches, self.sizes, strict=True))), VECTOR_BYTES)

    def offset(self, index: Sequence[Int]) -> Int:
        if self.parted and index[COLUMNS:]:
            channel, column, *rest = index
            index = channel, (column >> 1) + (column & 1) * ceil_div(self.sizes[COLUMNS], 2), *rest
        return sum(at * pitch for at, pitch in zip(index, self.pitches, strict=False))

    def around(self, start: Value, origin: Sequence[Int]) -> Callable[[Ints], Value]:
        """Addresses by their distances from an index. Only one or two take a register, even in a parted box."""

        @cache
        def corner(odd: int) -> Value:
            return start + self.offset(moved(origin, COLUMNS, odd))

        def address(distances: Ints) -> Value:
            odd = distances[COLUMNS] & self.parted
            return corner(odd) + self.offset(moved(distances, COLUMNS, -odd))

        return address

    def read(self, address: Value, count: int, aligned_to: int, mask: Value | bool = True) -> list[Value]:
        """At least `count` adjacent values, from an index that is a multiple of `aligned_to`."""
        width = math.gcd(aligned_to, VECTOR_BYTES // self.type.bytes)
        runs = (load(run_type(self.type, width), address + at * self.type.bytes, mask) for at in range(0, count, width))
        return [value for run in runs for value in unpack(run, self.type)]

    def write(self, address: Value, values: Sequence[Value], mask: Value | bool = True) -> None:
        """Adjacent values, from an index that is a multiple of their count."""
        width = math.gcd(len(values), VECTOR_BYTES // self.type.bytes)
        for at in range(0, len(values), width):
            store(address + at * self.type.bytes, pack(values[at : at + width]), mask)

"""Sharing out a box of items among a block's threads, so that each item costs next to no index arithmetic.

The threads form a smaller box, which steps through the large one. An item's index along each axis is then its
thread's own, worked out once, plus a Python number.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import ClassVar

from tilewright.lang import Value
from tilewright.problem import Ints, ceil_div


@lru_cache(maxsize=8192)
def _thread_box(counts: Ints, threads: int, least: Ints) -> tuple[int, Ints]:
    """The fewest steps, and the sides that give them. Of equals it takes the one that is longest in the first axes."""
    if not counts:
        return 1, ()
    options: list[tuple[int, Ints]] = []
    for side in sorted({ceil_div(counts[0], steps) for steps in range(1, min(counts[0], 128) + 1)} | {1}, reverse=True):
        if min(*least[:1] or (1,), counts[0], threads) <= side <= threads or (side == 1 and not options):
            steps, rest = _thread_box(counts[1:], threads // side, least[1:])
            options.append((steps * ceil_div(counts[0], side), (side, *rest)))
    return min(options, key=lambda option: option[0])


def digits(number: Value, sizes: Ints) -> list[Value]:
    """The fastest first. The last is not reduced."""
    quotients = [number // math.prod(sizes[:axis]) for axis in range(len(sizes))]
    return [*(quotient % size for quotient, size in zip(quotients[:-1], sizes, strict=False)), quotients[-1]]


@dataclass(frozen=True)
class ThreadMap:
    """An item is a run of `width` elements along the axis `along`. Neighbouring lanes go that way too."""

    sizes: Ints
    along: int
    width: int
    threads: int
    # An item has runs of so many neighbouring channels.
    depth: int = 1

    # Along the first axes, at least so many neighbouring lanes take neighbouring items.
    _least_sides: ClassVar[Ints] = (16,)

    @cached_property
    def _order(self) -> list[int]:
        """Channels are axis 0. Unless runs lie along them, they come last."""
        return [*range(self.along, len(self.sizes)), *range(self.along)]

    @cached_property
    def _widths(self) -> list[int]:
        return [self.width if axis == self.along else 1 if axis else self.depth for axis in range(len(self.sizes))]

    @cached_property
    def _sides(self) -> Ints:
        counts = tuple(self.sizes[axis] // self._widths[axis] for axis in self._order)
        return _thread_box(counts, self.threads, self._least_sides)[1]

    @property
    def busy_threads(self) -> int:
        return math.prod(self._sides)

    @cached_property
    def strides(self) -> list[int]:
        """In elements, from one of a thread's items to its next along each axis."""
        sides = self._sides
        return [sides[self._order.index(axis)] * width for axis, width in enumerate(self._widths)]

    @cached_property
    def steps(self) -> int:
        return math.prod(map(ceil_div, self.sizes, self.strides))

    @property
    def runs(self) -> int:
        return self.steps * self.depth

    def origin(self, thread: Value) -> list[Value]:
        own = digits(thread, self._sides)
        return [own[self._order.index(axis)] * width for axis, width in enumerate(self._widths)]

    def offsets(self) -> list[Ints]:
        """From a thread's origin to each of its items. The last along an axis may lie outside the box."""
        ranges = [range(0, size, stride) for size, stride in zip(self.sizes, self.strides, strict=True)]
        return [offset[::-1] for offset in itertools.product(*ranges[::-1])]


class TransposingThreadMap(ThreadMap):
    """For runs of columns that are stored pixel by pixel. One channel's runs then start in few banks, so a warp
    takes several channels and not several rows."""

    _least_sides = 16, 4

    @cached_property
    def _order(self) -> list[int]:
        return [self.along, *(axis for axis in range(len(self.sizes)) if axis != self.along)]

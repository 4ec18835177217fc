"""Tiles for kernels in which few channels meet: a box of filters, columns and rows, in one slice of one sample.

Every tuple here has the channels first, and then the spatial axes from the fastest.

With a dilation, a box takes only every `gap`-th output. Those see the same inputs, so its patch has no holes, and the
kernel multiplies as if there were no dilation. Likewise a stride longer than the filter becomes the filter's length.

An upsampled input's patch has only its real values. A box starts at a multiple of the factor, so which taps meet those
is known for each of its outputs while tracing. With 3 taps, a factor of 2 and padding of 1:

    output             0      1      2      3
    tap 0 reads place         0             1
    tap 1              0             1
    tap 2                     1             2
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import repeat
from typing import TypeVar

from tilewright.lang import Value, block_index, parameter, thread_index
from tilewright.problem import Ints, Problem, ceil_div
from tilewright.tiles.core.divide import Divisor, unravel
from tilewright.tiles.core.settings import SameBits
from tilewright.tiles.core.spec import WindowSpec, spec_of

Whole = TypeVar("Whole", int, Value)


@dataclass(frozen=True)
class BoxTiling:
    filters: SameBits[int]
    columns: int
    rows: SameBits[int]

    def sizes(self, window: WindowSpec) -> Ints:
        return (self.filters, self.columns, self.rows, 1)[: window.rank + 1]


@dataclass(frozen=True)
class Sweep:
    """How a filter moves along one axis of a patch."""

    taps: int
    stride: int
    dilation: int
    # As in a window's `upsampling`.
    factor: int = 1
    remainder: int = 0

    @property
    def gap(self) -> int:
        return self.dilation // math.gcd(self.stride, self.dilation)

    @property
    def spacing(self) -> int:
        """In the patch, from one output's first tap to the next one's."""
        return min(self.stride * self.gap // self.dilation, self.taps)

    @property
    def is_dense(self) -> bool:
        """Whether neighbours in the patch are neighbours in the input."""
        return self.dilation == 1 and self.stride <= self.taps

    def span(self, outputs: int) -> int:
        return ((outputs - 1) * self.spacing + self.taps - 1 - self.remainder) // self.factor + 1

    def start(self, output: Whole) -> Whole:
        """The place in the patch where an output's window begins. The output must be a multiple of the factor."""
        return output * self.spacing // self.factor

    def places(self, output: int) -> dict[int, int]:
        """For each tap that is a term of this output, the place in the patch that it reads."""
        each_tap = (divmod(output * self.spacing + tap - self.remainder, self.factor) for tap in range(self.taps))
        return {tap: place for tap, (place, between) in enumerate(each_tap) if not between}

    def tap_at(self, output: int, place: int) -> int:
        """The tap with which an output would read a place. It may lie outside the filter."""
        return place * self.factor + self.remainder - output * self.spacing

    def distance(self, place: Value) -> Value:
        """In the input, from the patch's first place."""
        if self.spacing * self.dilation == self.stride * self.gap:
            return place * self.dilation
        return place // self.spacing * (self.stride * self.gap) + place % self.spacing * self.dilation


@lru_cache(maxsize=256)
def sweeps(window: WindowSpec) -> list[Sweep]:
    each_axis = zip(window.taps, window.stride, window.dilation, window.upsampling or repeat((1, 0)), strict=False)
    return [Sweep(taps, stride, dilation, *upsampling) for taps, stride, dilation, upsampling in each_axis][::-1]


def three_sweeps(window: WindowSpec) -> list[Sweep]:
    """The axes that a problem lacks have one tap."""
    return [*sweeps(window), Sweep(1, 1, 1), Sweep(1, 1, 1)][:3]


def gaps(window: WindowSpec) -> list[int]:
    return [1, *(sweep.gap for sweep in sweeps(window))]


def box_grid(problem: Problem, tiling: BoxTiling) -> list[int]:
    """How many boxes there are along each axis of one sample."""
    window = spec_of(problem).window
    extents = problem.output.shape[1], *problem.output_size[::-1]
    return [
        min(gap, extent) * ceil_div(extent, gap * size)
        for gap, extent, size in zip(gaps(window), extents, tiling.sizes(window), strict=True)
    ]


@dataclass(frozen=True)
class Box:
    """`first` is its first output's filter and position, and `thread` this thread's index in the block."""

    first: Sequence[Value]
    sample: Value
    thread: Value

    def in_sample(self, sample: Value) -> Box:
        """For a loop over samples. Unless the thread seems to depend on the sample, the compiler works out every
        address before the loop, and spills them."""
        return Box(self.first, sample, self.thread + (sample >> 31))


def _corner(window: WindowSpec, tiling: BoxTiling, number: Value, axes: range) -> tuple[list[Value], Value]:
    """Where a box starts along these axes, the first of which runs fastest, and its sample."""

    def count(axis: int) -> Divisor:
        return Divisor.declare("boxes", lambda problem: box_grid(problem, tiling)[axis])

    def start(axis: int, number: Value) -> Value:
        size, gap = tiling.sizes(window)[axis], gaps(window)[axis]
        if gap == 1:
            return number * size
        turn, phase = Divisor.declare("phases", lambda problem: min(gap, problem.output_size[-axis])).divmod(number)
        return turn * (size * gap) + phase

    *numbers, sample = unravel(number, [count(axis) for axis in axes])
    return [start(*each) for each in zip(axes, numbers, strict=True)], sample


def own_box(window: WindowSpec, tiling: BoxTiling) -> Box:
    """The box of this block. The filters run fastest, so that blocks which share sectors are in flight together."""
    return Box(*_corner(window, tiling, block_index(), range(window.rank + 1)), thread_index())


def box_in_loop(window: WindowSpec, tiling: BoxTiling, first_filter: Value, number: Value) -> Box:
    """For a block that keeps to its filters, and takes several boxes of pixels."""
    position, sample = _corner(window, tiling, number, range(1, window.rank + 1))
    return Box([first_filter, *position], sample, thread_index()).in_sample(sample)


def output_extents(window: WindowSpec) -> list[Value]:
    def extent(dimension: int) -> Value:
        return parameter("output_extent", lambda problem: problem.output.shape[dimension])

    return [extent(dimension) for dimension in (1, *range(-1, -1 - window.rank, -1))]

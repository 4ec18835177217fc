"""Weight gradients by boxes. A block keeps some weights' sums in registers, and adds one box of pixels after another.

A sum that is split in n parts gives a block every n-th box, so that blocks which share a halo are in flight together.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewright.lang import (
    Int,
    Value,
    about,
    constant,
    f32,
    i32,
    i64,
    load,
    loop,
    maximum,
    minimum,
    parameter,
    shared,
    store,
    sync_block,
)
from tilewright.problem import Ints, Problem, WeightGradient, layer_of, round_up
from tilewright.targets import Chip
from tilewright.tiles.core.access import Access
from tilewright.tiles.core.box_memory import SharedBox
from tilewright.tiles.core.divide import Divisor
from tilewright.tiles.core.spec import PROMOTION_TERMS, FallbackSpec, InputSpec, KernelSpec, WindowSpec, spec_of
from tilewright.tiles.core.strided import Strided
from tilewright.tiles.direct.box_copy import finish_copies
from tilewright.tiles.direct.box_loaders import Patch, column_run
from tilewright.tiles.direct.boxes import BoxTiling, box_grid, box_in_loop, sweeps
from tilewright.tiles.epilogue.bias_parts import BiasParts
from tilewright.tiles.epilogue.fallback import Sums, exact_weights

# From a weight gradient, to a convolution whose input is one of the gradient's two factors.
View = Callable[[WeightGradient], Problem]

_LOADS_IN_FLIGHT = 12


@dataclass(frozen=True)
class WgradSpec:
    """What a direct kernel for a weight gradient is compiled for.

    With a `period`, a block adds its sums to its part in global memory after so many terms, and starts them again.
    """

    layer: KernelSpec
    output: Access
    period: int | None
    fallback: FallbackSpec | None
    sums_bias: bool

    @classmethod
    def of(cls, problem: WeightGradient, period: int = PROMOTION_TERMS) -> WgradSpec:
        long_period = period if problem.terms > period * problem.splits else None
        fallback = FallbackSpec.of(problem.fallback)
        return cls(spec_of(problem.layer), Access.of(problem.output), long_period, fallback, problem.sums_bias)


class Factor(Patch):
    """A patch of `view(problem)`'s input. `sizes` are its channels and the box's extents, and `layout` has the rest of
    its `SharedBox`."""

    def __init__(
        self, spec: InputSpec, view: View, sizes: Ints, threads: int, lead: int = 0, repeats: int = 1, **layout: Any
    ) -> None:
        channels, *extents = sizes[: spec.rank + 1]
        self.view, run = view, column_run(spec, extents[0])
        columns, *rest = (sweep.span(count) for sweep, count in zip(sweeps(spec.window), extents, strict=True))
        memory = SharedBox(spec.type, (channels, round_up(lead + columns, run), *rest), **layout)
        super().__init__(spec, memory, threads, run, lead, repeats)


def gradient_view(problem: WeightGradient) -> Problem:
    layer = problem.layer
    return replace(layer, input=layer.output, padding=((0, 0),) * layer.rank)


def gradient_spec(layer: KernelSpec, taps: Ints = ()) -> InputSpec:
    """The output's gradient as an input: by default with one tap, and the dilation that picks out a box's outputs."""
    ones, gaps = (1,) * layer.rank, tuple(sweep.gap for sweep in sweeps(layer.window))[::-1]
    return InputSpec.through(layer.output, WindowSpec(taps or ones, ones, gaps, "zeros", layer.window.index_type))


def box_count(problem: Problem, tiling: BoxTiling) -> int:
    return math.prod(box_grid(problem, tiling)[1:]) * problem.samples


class BoxSums:
    """The boxes are those of the first factor's view. `addresses` has where each factor's patch lies."""

    def __init__(self, spec: WgradSpec, tiling: BoxTiling, factors: Sequence[Factor], split: Value, chip: Chip) -> None:
        self._tiling, self._factors, self._split, self._period, self._chip = tiling, factors, split, spec.period, chip
        self._spec, self._layer = spec, spec.layer
        self._type, self._taps = spec.output.type, math.prod(spec.layer.window.taps)
        self.addresses = [shared("patch", factor.memory.bytes) for factor in factors]
        self._count = parameter("boxes", lambda problem: box_count(factors[0].view(problem), tiling))
        self._splits = parameter("splits", lambda problem: problem.splits)
        first_group = [constant(0, i32)] if spec.layer.group else []
        self._start = Strided("output", spec.output).start([*first_group, split])
        with about(layer_of):
            self.channels = parameter("channels", lambda problem: problem.channels)
            self.filters = parameter("filters", lambda problem: problem.filters)
            self._group_filters = Divisor.declare("group_filters", lambda problem: problem.group_filters)

    def rounds(self) -> Iterator[None]:
        """Each turn clears the sums, goes through `boxes`, and ends with `store`."""
        if self._period is None:
            self._first, self._stop = self._split, self._count
            yield
            return
        step = self._splits * max(self._period // (self._tiling.columns * self._tiling.rows), 1)
        for first in loop(self._split, maximum(self._count, self._split + 1), step, "first_box"):
            self._first, self._stop = first, minimum(first + step, self._count)
            yield

    def boxes(self, first_channels: Sequence[Value]) -> Iterator[None]:
        """Each turn has the patches of the next box, from these channels on."""
        for number in loop(self._first, self._stop, self._splits, "box"):
            with about(self._factors[0].view):
                box = box_in_loop(self._factors[0].spec.window, self._tiling, first_channels[0], number)
            for factor, address, channel in zip(self._factors, self.addresses, first_channels, strict=True):
                with about(factor.view):
                    factor.load(address, box, channel, self._chip)
            finish_copies(self._chip)
            yield
            sync_block()

    def within_group(self, filter: Value, channel: Value) -> Value:
        """One of the input's channels, counted from the first of a filter's group."""
        return channel - self._group_filters.quotient(filter) * self.channels

    def locate(self, filter: Value, channel: Int, tap: Int) -> Value:
        """A weight's index. The channel is one of the filter's own group, and taps run along the rows first."""
        column = channel + tap * self.channels if self._layer.weight.channels_fastest else channel * self._taps + tap
        return filter * (self.channels * self._taps) + column

    def store(self, sums: Sums, locate: Callable[..., tuple[Value, Value]]) -> None:
        """`locate(*offsets)` gives the index of a sum's weight, and whether there is one."""
        exact = exact_weights(self._spec.fallback, sums, locate)
        # Unless they seem to depend on the round, the compiler works out every address beforehand, and spills them.
        start = self._start + (self._first >> 31).to(i64)
        pending = ((*locate(*offsets), total) for offsets, total in exact.items())
        while batch := list(itertools.islice(pending, _LOADS_IN_FLIGHT)):
            stores = [(start + index.to(i64) * self._type.bytes, total, wanted) for index, wanted, total in batch]
            if self._period:
                later = self._first != self._split
                stores = [(at, total + load(f32, at, wanted & later), wanted) for at, total, wanted in stores]
            for address, total, wanted in stores:
                store(address, total.to(self._type), wanted)

    def store_bias(self, sums: Iterable[tuple[Value, Value, Value]]) -> None:
        """Takes sums of the gradient alone, each after its filter and whether it is this thread's to store."""
        with about(layer_of):
            parts = BiasParts()
        for filter, wanted, total in sums:
            if self._period:
                total += parts.load(self._split, filter, wanted & (self._first != self._split))
            parts.store(self._split, filter, total, wanted)

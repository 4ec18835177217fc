"""The weights of one filter's terms (tiles/epilogue/terms.py). Each list has the fastest axis first."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

from tilewright.lang import Value, f32, i64, load, parameter
from tilewright.tiles.core.divide import Divisor
from tilewright.tiles.core.spec import KernelSpec, UnsummedSpec
from tilewright.tiles.core.strided import Strided, nested_row_bytes, stored_tap
from tilewright.tiles.core.thread_map import digits
from tilewright.tiles.core.window import per_dimension


class Filter(NamedTuple):
    """`seen_by(tap)` is the tap of the kernel's window that sees the same input.

    `weight(tap, channel, wanted)` loads one in fp32, and says whether it is wanted and exists.
    """

    seen_by: Callable[[list[Value]], list[Value]]
    weight: Callable[[list[Value], Value, Value], tuple[Value, Value]]


class StoredWeights:
    """Those that the kernel multiplies by."""

    def __init__(self, spec: KernelSpec) -> None:
        self._spec, self._weight, self.taps = spec, Strided.weight(spec.weight), spec.window.taps

    def of(self, batch: Sequence[Value], filter: Value, corner: Sequence[Value]) -> Filter:
        spec, tensor, axes = self._spec, self._weight, self._spec.weight.row_axes
        row = tensor.start(batch) + (nested_row_bytes("weight", axes, filter) if axes else filter.to(i64) * tensor.row)

        def weight(tap: list[Value], channel: Value, wanted: Value) -> tuple[Value, Value]:
            if spec.weight.interleaving:
                first, is_stored = stored_tap(spec.weight, filter.to(spec.window.index_type), tap[0])
                tap, wanted = [first, *tap[1:]], wanted & is_stored
            return load(spec.weight.type, tensor.at_channel(tensor.moved(row, tap), channel), wanted).to(f32), wanted

        return Filter(lambda tap: tap, weight)


class UnsummedWeights:
    """Those that the kernel's are sums of, as a problem's `Unsummed` has them."""

    def __init__(self, spec: KernelSpec, own: UnsummedSpec) -> None:
        self._spec, self._own, self.taps = spec, own, own.taps
        self._weight = Strided("unsummed.weight", own)

    def _filter_and_phase(self, filter: Value) -> tuple[Value, list[Value]]:
        phases = self._own.phases[::-1]
        if self._own.phases_first:
            *phase, filter = digits(filter, (*phases, 1))
            return filter, phase
        filters = Divisor.declare("unsummed_filters", lambda layer: layer.filters // math.prod(phases), filter.type)
        rest, filter = filters.divmod(filter)
        return filter, digits(rest, phases)

    def _seen_by_phase(self, phase: Sequence[Value]) -> Callable[[list[Value]], list[Value]]:
        own, type = self._own, self._spec.window.index_type
        leads = per_dimension("lead", own.rank, attrgetter("unsummed.leads"), parameter, type)
        each_axis = [*zip(leads, phase, own.factors[::-1], strict=True)][: self._spec.rank]
        return lambda tap: [
            (lead + digit + at) // factor for (lead, digit, factor), at in zip(each_axis, tap, strict=False)
        ]

    def _seen_between_places(self, corner: Sequence[Value]) -> Callable[[list[Value]], list[Value]]:
        """With an `upsampling`, the last place that holds an input, up to `factor - 1` taps further on."""
        each_axis = [*zip(corner, self.taps[::-1], self._own.factors[::-1], strict=True)]

        def along(first: Value, taps: int, factor: int, at: Value) -> Value:
            # The multiple of the factor keeps the remainder's argument above zero.
            return at + factor - 1 - (first + at + factor - 1 + (taps + 1) * factor) % factor

        return lambda tap: [along(*axis, at) for axis, at in zip(each_axis, tap, strict=True)]

    def of(self, batch: Sequence[Value], filter: Value, corner: Sequence[Value]) -> Filter:
        spec, tensor = self._spec, self._weight
        if spec.window.upsampling:
            seen_by = self._seen_between_places(corner)
        else:
            filter, phase = self._filter_and_phase(filter.to(spec.window.index_type))
            seen_by = self._seen_by_phase(phase)

        def weight(tap: list[Value], channel: Value, wanted: Value) -> tuple[Value, Value]:
            address = tensor.at_channel(tensor.moved(tensor.at_row(filter), tap), channel)
            return load(self._own.type, address, wanted).to(spec.input.type).to(f32), wanted

        return Filter(seen_by, weight)

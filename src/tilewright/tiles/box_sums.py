"""Weight gradients by boxes. A block keeps some weights' sums in registers, and adds one box of pixels after another.

A sum that is split in n parts gives a block every n-th box, so that blocks which share a halo are in flight together.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.lang import Int, Value, about, constant, i32, i64, loop, parameter, shared, store, sync_block
from tilewright.problem import Ints, Problem, layer_of, round_up
from tilewright.targets import Chip
from tilewright.tiles.box_loaders import column_run, load_patch, patch_spread
from tilewright.tiles.box_memory import SharedBox, finish_copies
from tilewright.tiles.boxes import BoxTiling, box_grid, box_in_loop, sweeps
from tilewright.tiles.divide import Divisor
from tilewright.tiles.form import Form, form_of
from tilewright.tiles.spread import Spread
from tilewright.tiles.strided import Strided

# From a weight gradient, to a convolution whose input is one of the gradient's two factors.
View = Callable[[Problem], Problem]


@dataclass(frozen=True)
class Factor:
    """A patch of the input of `view(problem)`, whose form is `form`. It begins `lead` columns before the first tap."""

    form: Form
    view: View
    patch: SharedBox
    spread: Spread
    lead: int
    repeats: int

    @classmethod
    def of(
        cls, form: Form, view: View, sizes: Ints, along: int, threads: int, lead: int = 0, repeats: int = 1
    ) -> Factor:
        """`sizes` are the patch's channels, and the box's extents."""
        channels, *extents = sizes[: form.rank + 1]
        run, (columns, *rest) = (
            column_run(form, extents[0]),
            (s.span(n) for s, n in zip(sweeps(form), extents, strict=True)),
        )
        patch = SharedBox(form.input.type, (channels, round_up(lead + columns, run), *rest), along, staggered=True)
        return cls(form, view, patch, patch_spread(form, patch, run, repeats, threads), lead, repeats)


def input_lead(layer: Problem, columns: int) -> int:
    """The unused columns that bring the start of a patch of the input to a whole vector."""
    return -layer.padding_before[-1] % column_run(form_of(layer), columns)


def gradient_view(problem: Problem) -> Problem:
    layer = layer_of(problem)
    return replace(layer, input=layer.output, padding=((0, 0),) * layer.rank)


def gradient_form(layer: Form) -> Form:
    """With one tap, and the dilation that picks out a box's own outputs."""
    ones, gaps = (1,) * layer.rank, tuple(sweep.gap for sweep in sweeps(layer))[::-1]
    return replace(layer, input=layer.output, taps=ones, stride=ones, dilation=gaps, padding_mode="zeros")


def box_count(problem: Problem, tiling: BoxTiling) -> int:
    return math.prod(box_grid(problem, tiling)[1:]) * problem.samples


class BoxLoop:
    """The boxes are those of the first factor's view. `addresses` has where each factor's patch lies."""

    def __init__(self, tiling: BoxTiling, factors: Sequence[Factor], chip: Chip) -> None:
        self._tiling, self._factors, self._chip = tiling, factors, chip
        self.addresses = [shared("patch", factor.patch.bytes) for factor in factors]

    def each(self, split: Value, first_channels: Sequence[Value]) -> Iterator[None]:
        """Each turn has the patches of the next box."""
        first = self._factors[0]
        count = parameter("boxes", lambda problem: box_count(first.view(problem), self._tiling))
        for number in loop(split, count, parameter("splits", lambda problem: problem.splits), "box"):
            with about(first.view):
                box = box_in_loop(first.form, self._tiling, first_channels[0], number)
            for factor, address, channel in zip(self._factors, self.addresses, first_channels, strict=True):
                form, patch, spread = factor.form, factor.patch, factor.spread
                with about(factor.view):
                    load_patch(form, patch, address, spread, box, self._chip, channel, factor.repeats, factor.lead)
            finish_copies(self._chip)
            yield
            sync_block()


class WeightWriter:
    """Stores sums as they lie in registers, to the dense weight or to this split's part of it."""

    def __init__(self, form: Form, split: Value) -> None:
        assert form.layer is not None
        self._layer, self._type, self._taps = form.layer, form.output.type, math.prod(form.layer.taps)
        self._start = Strided.output(form).start([*[constant(0, i32)] * form.batch_axes, split])
        with about(layer_of):
            self.channels = parameter("channels", lambda problem: problem.channels)
            self.filters = parameter("filters", lambda problem: problem.filters)
            self._group_filters = Divisor.declare("group_filters", lambda problem: problem.group_filters)

    def within_group(self, filter: Value, channel: Value) -> Value:
        """One of the input's channels, counted from the first of a filter's group."""
        return channel - self._group_filters.quotient(filter) * self.channels

    def locate(self, filter: Value, channel: Int) -> Value:
        """The first tap of one of the channels of a filter's own group."""
        column = channel if self._layer.channels_fastest else channel * self._taps
        return self._start + (filter.to(i64) * (self.channels * self._taps).to(i64) + _wide(column)) * self._type.bytes

    def store(self, first_tap: Value, tap: Int, total: Value, wanted: Value) -> None:
        """Taps are numbered with the fastest axis first."""
        offset = tap * self.channels if self._layer.channels_fastest else tap
        store(first_tap + _wide(offset * self._type.bytes), total.to(self._type), wanted)


def _wide(number: Int) -> Int:
    return number.to(i64) if isinstance(number, Value) else number

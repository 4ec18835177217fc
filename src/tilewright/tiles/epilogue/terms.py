"""The terms of one output's sum, read one by one from the operands in global memory, as the caller gave them.

The zeros that pad a convolution's input are terms, as if the input had been padded beforehand. A transposed
convolution has only the products of real inputs with real weights.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.lang import Value, about, constant, f32, i32, load, parameter, select
from tilewright.problem import Ints, Problem
from tilewright.tiles.core.divide import Divisor, unravel
from tilewright.tiles.core.input_view import InputView
from tilewright.tiles.core.pixels import Pixel
from tilewright.tiles.core.spec import FallbackSpec
from tilewright.tiles.core.strided import Strided
from tilewright.tiles.core.thread_map import digits
from tilewright.tiles.core.window import per_dimension
from tilewright.tiles.epilogue.term_weights import StoredWeights, UnsummedWeights


@dataclass(frozen=True)
class Sum:
    """One output's `count` terms. `term(index)` loads the two factors of one, and gives their product in fp32."""

    count: Value
    term: Callable[[Value], Value]
    # False for an output that does not exist, or that a kernel cannot have got wrong.
    wanted: Value


def _layer(problem: Problem) -> Problem:
    assert problem.fallback is not None
    return problem.fallback.layer


def _middle(sizes: Ints) -> int:
    """The flat index of the middle of a box of this shape."""
    return sum(size // 2 * math.prod(sizes[axis + 1 :]) for axis, size in enumerate(sizes))


class _Terms:
    """What the terms of a convolution and of its weight gradient share: the input, as each tap sees it."""

    def __init__(self, fallback: FallbackSpec) -> None:
        self._fallback, self._spec, self._type = fallback, fallback.layer, fallback.layer.window.index_type
        spec = fallback.layer
        with about(_layer):
            self._input = InputView(spec.input)
            self._channels = Divisor.declare("channels", lambda layer: layer.channels, self._type)
            self._filters = parameter("filters", lambda layer: layer.filters)
            self._group_filters = Divisor.declare("group_filters", lambda layer: layer.group_filters)

    def _output_size(self) -> list[Divisor]:
        with about(_layer):
            return per_dimension("output", self._spec.rank, lambda p: p.output_size, Divisor.declare, self._type)

    def _seen(
        self, image: Value, position: list[Value], tap: list[Value], channel: Value, filter: Value, wanted: Value
    ) -> tuple[Value, Value]:
        """The input that a tap sees of one of a filter's channels, and whether it lies inside the image."""
        address, inside = self._input.seen(image, self._input.window.corner(position), tap, wanted)
        if self._spec.group:
            channel += self._group_filters.quotient(filter).to(self._type) * self._channels.value
        return load(self._spec.input.type, self._input.at_channel(address, channel), inside).to(f32), inside


class OutputTerms(_Terms):
    """A convolution's sums. Their terms run over the taps, and then over the channels."""

    def __init__(self, fallback: FallbackSpec) -> None:
        super().__init__(fallback)
        with about(_layer):
            own = fallback.unsummed
            self._weights = UnsummedWeights(self._spec, own) if own else StoredWeights(self._spec)
        # The term that is least often padding.
        self.middle = constant(_middle(self._weights.taps), self._type)

    def of(self, batch: Sequence[Value], pixel: Pixel, filter: Value) -> Sum:
        spec, fallback, weights = self._spec, self._fallback, self._weights
        position, sample = [at.to(self._type) for at in pixel.position], pixel.sample
        if len(position) < spec.rank:
            # The kernel sees a 1x1 layer as one matrix for each sample.
            position, (sample, *batch) = unravel(sample, self._output_size()[:-1]), batch
        wanted = pixel.exists & (filter < self._filters)
        if not (fallback.adds_zero_terms or fallback.doubts_infinities):
            wanted &= self._meets_padding(position)
        image = self._input.at_row(sample, batch)
        with about(_layer):
            own = weights.of(batch, filter, self._input.window.corner(position))

        def term(index: Value) -> Value:
            *tap, channel = digits(index, (*weights.taps[::-1], 1))
            seen, inside = self._seen(image, position, own.seen_by(tap), channel, filter, wanted)
            is_term = inside if fallback.structural_padding and not fallback.unsummed else wanted
            factor, is_term = own.weight(tap, channel, is_term)
            return select(is_term, seen * factor, 0.0)

        return Sum(self._channels.value * math.prod(weights.taps), term, wanted)

    def _meets_padding(self, position: Sequence[Value]) -> Value:
        window, meets = self._input.window, []
        for axis, corner in enumerate(window.corner(position)):
            last = corner + (window.taps[axis] - 1) * window.dilation[axis]
            meets.append((corner < 0) | (last >= window.input_size[axis] * self._spec.window.factors[axis]))
        return functools.reduce(operator.or_, meets)


class WeightGradientTerms(_Terms):
    """A weight gradient's sums. Their terms run over the samples, and then over the output's positions."""

    def __init__(self, fallback: FallbackSpec) -> None:
        super().__init__(fallback)
        with about(_layer):
            self._gradient = Strided("output", self._spec.output)
            self._count = parameter("pixels", lambda layer: layer.pixels, self._type)
            # The term that is least often padding.
            self.middle = parameter("middle", lambda layer: _middle(layer.output_size) * layer.samples, self._type)
            samples = Divisor.declare("samples", lambda layer: max(layer.samples, 1), self._type)
        self._sizes = [samples, *self._output_size()[:-1]]

    def of(self, weight: Value, wanted: Value) -> Sum:
        """`weight` is an index into the dense gradient."""
        spec, taps, weight = self._spec, self._spec.window.taps[::-1], weight.to(self._type)
        if spec.weight.channels_fastest:
            rest, channel = self._channels.divmod(weight)
            *tap, filter = digits(rest, (*taps, 1))
        else:
            *tap, rest = digits(weight, (*taps, 1))
            filter, channel = self._channels.divmod(rest)

        def term(index: Value) -> Value:
            sample, *position = unravel(index, self._sizes)
            image = self._input.at_row(sample)
            seen, _ = self._seen(image, position, tap, channel, filter.to(i32), wanted)
            address = self._gradient.at_channel(self._gradient.pixel((), sample, position), filter)
            return seen * load(spec.output.type, address, wanted).to(f32)

        return Sum(self._count, term, wanted)

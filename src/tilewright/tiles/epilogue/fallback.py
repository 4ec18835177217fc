"""The slow path that keeps an Inf or NaN from outputs which do not depend on it.

Some plans multiply by zeros that are no terms of the sum: the zeros of a banded or block-diagonal matrix, of a ragged
tile, or around the input of a transposed convolution's phase. Such a product is 0 or NaN, so a sum is right unless it
is NaN. A thread screens its sums, and adds up each NaN again from its own terms (tiles/epilogue/terms.py).

Other plans may give an Inf where a NaN or a number is right: those with sums in fp16, and those whose taps are sums of
the layer's own. They add up each Inf again too.

A NaN ends a sum, and the term that ended one is tried first for the next. So a tensor that is full of NaN costs one
term for each output.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from tilewright.lang import (
    Int,
    LocalArray,
    Value,
    Variable,
    f32,
    loop,
    minimum,
    multiply_add,
    select,
    sync_warp,
    when,
)
from tilewright.problem import Ints
from tilewright.tiles.core.fragment import Fragment
from tilewright.tiles.core.pixels import Pixels
from tilewright.tiles.core.schedule import Tile
from tilewright.tiles.core.spec import IEEE_PROMOTION_TERMS, FallbackSpec
from tilewright.tiles.epilogue.terms import OutputTerms, Sum, WeightGradientTerms

# A thread's sums, by their offsets from its first. The first axis is the filters.
Sums = Mapping[Ints, Value]
FILTERS = 0

# The screen adds in so many chains, so that no instruction waits for the one before.
_CHAINS = 4


class Reach(NamedTuple):
    """The sums that one input is multiplied into together: aligned runs of this `length` along one axis of `Sums`."""

    axis: int = FILTERS
    length: int = 1


def is_nan(value: Value) -> Value:
    return value != value


def is_in_doubt(fallback: FallbackSpec, sum: Value) -> Value:
    return is_nan(sum * 0.0 if fallback.doubts_infinities else sum)


def _any_nonfinite(values: Sequence[Value]) -> Value:
    """One instruction takes two values. Their product may overflow and raise a false alarm, which costs only time."""
    pairs, chains = list(zip(values[::2], [*values[1::2], values[0]], strict=False)), []
    for (a, b), *rest in (pairs[first::_CHAINS] for first in range(min(_CHAINS, len(pairs)))):
        chains.append(functools.reduce(lambda chain, pair: multiply_add(pair[0], pair[1], chain), rest, a * b))
    return is_nan(sum(chains[1:], chains[0]) * 0.0)


def exact_sum(own: Sum, culprit: Variable) -> Value:
    """The sum, in fp32 and in order. `culprit` is the term to try first, and is set to any that makes the sum NaN."""
    total = Variable("exact_sum", own.term(culprit))
    ended = Variable("ended", is_nan(total))
    total.set(select(ended, total, 0.0))
    for first in loop(0, own.count, IEEE_PROMOTION_TERMS, "first_term", done=ended):
        part = Variable("part", 0.0)
        for index in loop(first, minimum(first + IEEE_PROMOTION_TERMS, own.count), name="term", done=ended):
            part.set(part + own.term(index))
            culprit.set(select(is_nan(part) & ~ended, index, culprit))
            ended.set(ended | is_nan(part))
        total.set(total + part)
    return total


def _nth(offsets: Sequence[int], index: Int) -> Int:
    """`offsets[index]`, for offsets that come in evenly spaced runs, runs of such runs, and so on."""
    if len(offsets) == 1:
        return offsets[0]
    step = offsets[1] - offsets[0]
    run = next((count for count, each in enumerate(offsets) if each != offsets[0] + count * step), len(offsets))
    return index * step + offsets[0] if run == len(offsets) else index % run * step + _nth(offsets[::run], index // run)


def each_sum(sums: Sums) -> Iterator[tuple[Value, list[Int]]]:
    """A run-time loop over the sums, which gives each one's number and offsets."""
    axes = list(zip(*sums, strict=True))
    assert all(_nth(offsets, slot) == each for offsets in axes for slot, each in enumerate(offsets))
    for slot in loop(0, len(sums), name="slot"):
        yield slot, [_nth(offsets, slot) for offsets in axes]


def are_suspect(fallback: FallbackSpec, sums: Sums, reach: Reach) -> Value:
    """One sum tells for all that an input reaches, and a weight reaches all its filter's in one phase."""
    phases = fallback.layer.window.factors if fallback.layer.window.upsampling else itertools.repeat(1)
    by_input = fallback.adds_zero_terms or fallback.doubts_infinities
    by_weight = fallback.structural_padding or fallback.unsummed
    screened = [
        value
        for place, value in sums.items()
        if (by_input and place[reach.axis] % reach.length == 0)
        or (by_weight and all(map(operator.lt, place[1:], phases)))
    ]
    return _any_nonfinite(screened)


Terms = TypeVar("Terms", OutputTerms, WeightGradientTerms)


def recomputed(
    fallback: FallbackSpec, kind: type[Terms], sums: Sums, sum_at: Callable[[Terms, Sequence[Int]], Sum], reach: Reach
) -> Sums:
    """For sums in registers. They wait in local memory, so that one loop can visit them and has registers to spare."""
    results = {place: Variable("sum", value) for place, value in sums.items()}
    with when(are_suspect(fallback, results, reach)):
        terms, waiting = kind(fallback), LocalArray("waiting_sums", f32, len(sums))
        culprit = Variable("culprit", terms.middle)
        for index, value in enumerate(results.values()):
            waiting[index] = value
        for slot, offsets in each_sum(sums):
            own = sum_at(terms, offsets)
            with when(own.wanted & is_in_doubt(fallback, waiting[slot])):
                waiting[slot] = exact_sum(own, culprit)
        for index, value in enumerate(results.values()):
            value.set(waiting[index])
    sync_warp()
    return results


def exact_fragment(
    fallback: FallbackSpec | None, fragment: Fragment, pixels: Pixels, tile: Tile, reach: Reach | None = None
) -> None:
    """Recomputes, in place, a mainloop's doubtful sums. With no other `reach`, an input reaches all filters."""
    if not fallback:
        return

    def sum_at(terms: OutputTerms, offsets: Sequence[Int]) -> Sum:
        pixel, filter = (sum(each) for each in zip(fragment.origin, fragment.lane, offsets[::-1], strict=True))
        return terms.of(tile.batch, pixels.pixel(tile.pixels, pixel), tile.first_filter + filter)

    sums: Sums = {offset[::-1]: fragment[offset] for offset in fragment.registers}
    exact = recomputed(fallback, OutputTerms, sums, sum_at, reach or Reach(FILTERS, fragment.size[1]))
    for (filter, pixel), value in exact.items():
        array, index = fragment.registers[pixel, filter]
        array[index] = value


def exact_weights(fallback: FallbackSpec | None, sums: Sums, locate: Callable[..., tuple[Value, Value]]) -> Sums:
    """A weight gradient's sums, with those that are NaN recomputed. `locate(*offsets)` gives an index and a mask."""
    if not fallback:
        return sums
    return recomputed(fallback, WeightGradientTerms, sums, lambda terms, at: terms.of(*locate(*at)), Reach())


def exact_total(fallback: FallbackSpec, kind: type[Terms], total: Value, sum_of: Callable[[Terms], Sum]) -> Value:
    """The one sum that a thread of a split-K reduction has, recomputed if it is in doubt."""
    exact = Variable("exact_total", total)
    with when(is_in_doubt(fallback, total)):
        terms = kind(fallback)
        with when((own := sum_of(terms)).wanted):
            exact.set(exact_sum(own, Variable("culprit", terms.middle)))
    return exact

"""The slow path that keeps an Inf or NaN from outputs which do not depend on it.

Some plans multiply by zeros that are no terms of the sum: the zeros of a banded or block-diagonal matrix, of a ragged
tile, or around the input of a transposed convolution's phase. Such a product is 0 or NaN, so a sum is right unless it
is NaN. A thread screens its sums, and adds up each NaN again from its own terms (tiles/terms.py). Meanwhile the sums
wait in local memory, which lets one loop visit them all and leaves the registers to the slow path.

A NaN ends a sum, and the term that ended one is tried first for the next. So a tensor that is full of NaN costs one
term for each output.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

from tilewright.lang import Int, LocalArray, Value, Variable, f32, loop, minimum, multiply_add, select, sync_warp, when
from tilewright.problem import Ints
from tilewright.tiles.box_memory import moved
from tilewright.tiles.box_writers import Runs
from tilewright.tiles.boxes import Box, gaps, output_extents
from tilewright.tiles.form import IEEE_PROMOTION_TERMS, FallbackForm, Form
from tilewright.tiles.fragment import Fragment
from tilewright.tiles.pixels import Pixel, Pixels
from tilewright.tiles.schedule import Tile
from tilewright.tiles.terms import OutputTerms, Sum, WeightGradientTerms

# A thread's sums, by their offsets from its first. They fill a grid, whose first axis is the filters.
Sums = Mapping[Ints, Value]

# The screen adds in so many chains, so that no instruction waits for the one before.
_CHAINS = 4


def is_nan(value: Value) -> Value:
    return value != value


def _any_nonfinite(values: Sequence[Value]) -> Value:
    """One instruction takes two values. Their product may overflow and raise a false alarm, which costs only time."""
    pairs, chains = list(zip(values[::2], [*values[1::2], values[0]], strict=False)), []
    for (a, b), *rest in (pairs[first::_CHAINS] for first in range(min(_CHAINS, len(pairs)))):
        chains.append(functools.reduce(lambda chain, pair: multiply_add(*pair, chain), rest, a * b))
    return is_nan(sum(chains[1:], chains[0]) * 0.0)


def _added_up(own: Sum, culprit: Variable) -> Value:
    """The sum, in fp32 and in order. If it becomes NaN, `culprit` is set to the term that made it so."""
    total, ended = Variable("exact_sum", 0.0), Variable("ended", False)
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


def _visit(axes: Sequence[Sequence[int]]) -> Iterator[tuple[Int, list[Int]]]:
    """Loops over a grid, its first axis fastest. Gives each place's flat index, and its offsets."""
    if not axes:
        yield 0, []
        return
    offsets = axes[0]
    assert all(_nth(offsets, index) == each for index, each in enumerate(offsets))
    for outer, outer_offsets in _visit(axes[1:]):
        for index in loop(0, len(offsets), name="place") if len(offsets) > 1 else [0]:
            yield outer * len(offsets) + index, [_nth(offsets, index), *outer_offsets]


Terms = TypeVar("Terms", OutputTerms, WeightGradientTerms)


def _recomputed(
    fallback: FallbackForm, kind: type[Terms], sums: Sums, sum_at: Callable[[Terms, Sequence[Int]], Sum]
) -> dict[Ints, Value]:
    axes = [sorted(set(each)) for each in zip(*sums, strict=True)]
    places = [place[::-1] for place in itertools.product(*axes[::-1])]
    results = {place: Variable("sum", value) for place, value in sums.items()}
    # If the only such zeros are padding, they met a weight that has spoiled all its filter's sums, so one will tell.
    screened = places if fallback.adds_zero_terms else places[: len(axes[0])]
    with when(_any_nonfinite([results[place] for place in screened])):
        terms, waiting = kind(fallback), LocalArray("waiting_sums", f32, len(places))
        culprit = Variable("culprit", terms.middle)
        for index, place in enumerate(places):
            waiting[index] = results[place]
        for slot, offsets in _visit(axes):
            own = sum_at(terms, offsets)
            with when(own.wanted & ~is_nan(own.term(culprit))), when(is_nan(waiting[slot])):
                waiting[slot] = _added_up(own, culprit)
        for index, place in enumerate(places):
            results[place].set(waiting[index])
    sync_warp()
    return dict(results)


def exact_fragment(form: Form, fragment: Fragment, pixels: Pixels, tile: Tile) -> None:
    """Recomputes, in place, a mainloop's sums that are NaN."""
    if not form.fallback:
        return

    def sum_at(terms: OutputTerms, offsets: Sequence[Int]) -> Sum:
        pixel, filter = (sum(each) for each in zip(fragment.origin, fragment.lane, offsets[::-1], strict=True))
        return terms.of(tile.batch, pixels.pixel(tile.pixels, pixel), tile.first_filter + filter)

    sums = {offset[::-1]: fragment[offset] for offset in fragment.registers}
    for (filter, pixel), value in _recomputed(form.fallback, OutputTerms, sums, sum_at).items():
        array, index = fragment.registers[pixel, filter]
        array[index] = value


def exact_runs(form: Form, box: Box, origin: Sequence[Value], runs: Runs, along: int) -> Runs:
    """A box kernel's runs along one axis, with the sums that are NaN recomputed."""
    if not form.fallback:
        return runs

    def sum_at(terms: OutputTerms, offsets: Sequence[Int]) -> Sum:
        each_axis = zip(box.first, origin, offsets, gaps(form), strict=True)
        filter, *position = (first + (own + offset) * gap for first, own, offset, gap in each_axis)
        inside = (at < extent for at, extent in zip(position, output_extents(form)[1:], strict=True))
        return terms.of((), Pixel(position, box.sample, functools.reduce(operator.and_, inside)), filter)

    sums = {moved(offset, along, at): value for offset, run in runs.items() for at, value in enumerate(run)}
    exact = _recomputed(form.fallback, OutputTerms, sums, sum_at)
    return {offset: [exact[moved(offset, along, at)] for at in range(len(run))] for offset, run in runs.items()}


def exact_weights(form: Form, sums: Sums, locate: Callable[..., tuple[Value, Value]]) -> Sums:
    """A weight gradient's sums, with those that are NaN recomputed. `locate(*offsets)` gives an index and a mask."""
    if not form.fallback:
        return sums
    return _recomputed(form.fallback, WeightGradientTerms, sums, lambda terms, offsets: terms.of(*locate(*offsets)))


def exact_total(fallback: FallbackForm, kind: type[Terms], total: Value, sum_of: Callable[[Terms], Sum]) -> Value:
    """The one sum that a thread of a split-K reduction has, recomputed if it is NaN."""
    exact = Variable("exact_total", total)
    with when(is_nan(total)):
        terms = kind(fallback)
        own, culprit = sum_of(terms), Variable("culprit", terms.middle)
        with when(own.wanted & ~is_nan(own.term(culprit))):
            exact.set(_added_up(own, culprit))
    return exact

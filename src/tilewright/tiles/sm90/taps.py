"""The filter taps that a run of pixels has to visit."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from tilewright.lang import Int, Value, i32, loop, maximum, minimum, parameter, select
from tilewright.problem import Problem, ceil_div
from tilewright.tiles.core.divide import Divisor
from tilewright.tiles.core.pixels import Pixels
from tilewright.tiles.core.schedule import Tile
from tilewright.tiles.core.tiling import Tiling
from tilewright.tiles.core.window import Window

Tap = tuple[Value, ...]

# An H100 takes 3 us for so many products, which is what a further launch costs it.
LEAST_SKIPPED_PRODUCTS = 1_200_000_000


@dataclass(frozen=True)
class TapRanges:
    """A (start, stop) for each spatial dimension, fastest first. Iterating gives the taps, in the same order."""

    ranges: tuple[tuple[Int, Int], ...]

    def count(self) -> Int:
        total: Int = 1
        for start, stop in self.ranges:
            total *= stop - start
        return total

    def __iter__(self) -> Iterator[Tap]:
        if not self.ranges:
            yield ()
            return
        for outer in loop(*self.ranges[-1], name="tap"):
            for inner in TapRanges(self.ranges[:-1]):
                yield (*inner, outer)


def _padding_share(problem: Problem) -> float:
    """The share of the pairs of an output row and a row of taps that see only padding."""
    (size, *_), (stride, *_), (outputs, *_), total = problem.input_size, problem.stride, problem.output_size, 0
    for tap in range(problem.taps[0]):
        shift = problem.padding_before[0] - tap * problem.dilation[0]
        total += outputs - max(min(ceil_div(size + shift, stride), outputs) - max(ceil_div(shift, stride), 0), 0)
    return total / (outputs * problem.taps[0])


def _needs_padded_products(problem: Problem) -> bool:
    """Whether the padding is terms of the sums, and a weight that is Inf or NaN could make NaNs of them."""
    are_terms = bool(problem.unsummed) or not problem.structural_padding
    return bool(problem.rank) and are_terms and problem.input.dtype != "int8"


@lru_cache(maxsize=64)
def skips_terms(problem: Problem) -> bool:
    """Whether `LiveTaps` leaves out such products, so that kernels/passes/skipped_rows.py must follow the mainloop.

    It does so only where that saves more than the launch costs, and never for summed taps, which may have overflowed.
    """
    products = 0 if problem.unsummed else problem.pixels * problem.filters * problem.terms
    return _needs_padded_products(problem) and _padding_share(problem) * products >= LEAST_SKIPPED_PRODUCTS


def _skips_rows(problem: Problem) -> bool:
    return bool(problem.rank) and (skips_terms(problem) or not _needs_padded_products(problem))


@lru_cache(maxsize=256)
def mean_live_taps(problem: Problem, tile_pixels: int) -> float:
    """About how many taps a tile visits. It skips a row of them only if all its own rows can."""
    if not _skips_rows(problem):
        return math.prod(problem.taps)
    skipped = _padding_share(problem) - tile_pixels / math.prod(problem.output_size) / problem.taps[0]
    return math.prod(problem.taps) * min(max(1 - skipped, 1 / problem.taps[0]), 1)


def _live_rows(problem: Problem) -> range:
    """The rows of the padded input that must be multiplied."""
    (size, *_), ((before, after), *_) = problem.input_size, problem.padding
    return range(before, before + size) if _skips_rows(problem) else range(before + size + after)


class LiveTaps:
    """Leaves out the rows of the filter that see only zero padding from every pixel of a cluster's tiles.

    With a wide dilation that is a good part of the work: a quarter, for a dilation of 24 on 65 rows. In three
    dimensions, read slices for rows.
    """

    def __init__(self, tiling: Tiling, window: Window, pixels: Pixels) -> None:
        self._window, self._pixels = window, pixels
        self._cluster_pixels = tiling.pixels * tiling.blocks_sharing_filters
        if window.taps:
            self._dilation = Divisor.declare("row_dilation", lambda problem: problem.dilation[0])
            self._rows_before = parameter("rows_before", lambda problem: _live_rows(problem).start)
            self._last_live_row = parameter("last_live_row", lambda problem: _live_rows(problem).stop - 1)
            self._last_row = parameter("last_row", lambda problem: problem.output_size[0] - 1)

    def rows(self, tile: Tile) -> tuple[Value, Value]:
        """The (start, stop) of the rows of taps to visit. The pixels must run through each sample's rows just once."""
        window, dilation = self._window, self._dilation
        first, last = (self._pixels.pixel(tile.cluster_pixels, index) for index in (0, self._cluster_pixels - 1))
        one_sample = first.sample == last.sample
        top, bottom = select(one_sample, first.position[-1], 0), select(one_sample, last.position[-1], self._last_row)

        # Tap r of output row p reads input row p * stride - padding + r * dilation.
        stride, padding = window.stride[-1], self._rows_before
        start = dilation.quotient(maximum(padding - bottom * stride - 1, 0)) + (padding > bottom * stride).to(i32)
        stop = dilation.quotient(maximum(self._last_live_row - top * stride, 0)) + 1
        stop = minimum(stop, window.taps[-1]).named("tap_stop")
        # A tile that sees nothing but padding keeps one row, so that its sums are still set.
        return minimum(start, stop - 1).named("tap_start"), stop

    def of(self, tile: Tile) -> TapRanges:
        taps = self._window.taps
        return TapRanges((*((0, count) for count in taps[:-1]), self.rows(tile)) if taps else ())

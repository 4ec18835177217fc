"""The filter taps that a run of pixels has to visit."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.lang import Int, Value, loop, maximum, minimum, select
from tilewright.tiles.divide import Divisor
from tilewright.tiles.form import Form
from tilewright.tiles.pixels import Runs
from tilewright.tiles.schedule import Tile
from tilewright.tiles.tiling import Tiling
from tilewright.tiles.window import Window

Tap = tuple[Value, ...]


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


class LiveTaps:
    """Leaves out the rows of the filter that see only padding from every pixel of a cluster's tiles.

    With a wide dilation that is a good part of the work: a quarter, for a dilation of 24 on 65 rows.
    """

    def __init__(self, form: Form, tiling: Tiling, window: Window, runs: Runs) -> None:
        self._tiling, self._window, self._runs = tiling, window, runs
        if form.rank:
            self._dilation = Divisor.declare("row_dilation", lambda problem: problem.dilation[0])

    def of(self, tile: Tile) -> TapRanges:
        window, tiling = self._window, self._tiling
        if not window.taps:
            return TapRanges(())
        first = self._runs.pixel(tile.cluster_pixels, 0)
        last = self._runs.pixel(tile.cluster_pixels, tiling.pixels * tiling.blocks_sharing_filters - 1)
        one_sample = first.sample == last.sample
        top = select(one_sample, first.position[-1], 0)
        bottom = select(one_sample, last.position[-1], self._runs.output_size[-1].value - 1)

        # Tap r of output row p reads input row p * stride - padding + r * dilation.
        stride, padding, dilation = window.stride[-1], window.padding[-1], self._dilation
        start = dilation.quotient(maximum(padding - bottom * stride, 0) + dilation.value - 1)
        stop = dilation.quotient(maximum(window.input_size[-1] - 1 + padding - top * stride, 0)) + 1
        stop = minimum(stop, window.taps[-1]).named("tap_stop")
        # A tile that sees nothing but padding keeps one row, so that its sums are still set.
        start = minimum(start, stop - 1).named("tap_start")
        return TapRanges((*((0, taps) for taps in window.taps[:-1]), (start, stop)))

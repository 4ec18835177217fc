"""Tiles in which every tap is a fixed distance away, whatever the image's size.

The image is cut into upright bands. The rows of all bands and samples are laid end to end, each followed by its halo,
and a tile is a run of these places. The inputs that it needs are then one slightly longer run, the patch, and each tap
reads the patch from a later start. The places in the halos are multiplied too, and their results are dropped.

With a stride, taps see different phases of the input. Those that are one `period` apart share a phase and so a patch.
A dimension that shares nothing has a period as long as the filter: a patch for each tap, and no halo.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from tilewright.lang import Int, Value, Variable, loop, parameter
from tilewright.problem import Ints, Problem, ceil_div, round_up
from tilewright.tiles.core.divide import Divisor, unravel
from tilewright.tiles.core.pixels import Pixel
from tilewright.tiles.core.spec import WindowSpec
from tilewright.tiles.core.window import per_dimension
from tilewright.tiles.sm90.taps import Tap, TapRanges


@dataclass(frozen=True)
class BandGeometry:
    """The tuples are in the problem's order of dimensions."""

    periods: Ints
    # In places: from one tap of a patch to the next, and from one turn of a dimension to the next.
    tap_distances: Ints
    pitches: Ints
    width: int
    bands: int
    places: int
    halo: int
    # The unused places at the start of each row.
    lead: int


@lru_cache(maxsize=256)
def band_geometry(problem: Problem, shared_dimensions: int, bands: int, run: int) -> BandGeometry:
    """Taps share a patch along the `shared_dimensions` fastest dimensions.

    Each aligned `run` of places stands for an aligned run of the input's columns, so that one load can fill it.
    """
    width = ceil_div(problem.output_size[-1], bands)
    width, lead = round_up(width, run if bands > 1 else 1), -problem.padding_before[-1] % run
    periods, distances, pitches = [], [], []
    place_stride, halo_places = 1, 0
    for axis in range(problem.rank):
        taps, stride, dilation = (each[-1 - axis] for each in (problem.taps, problem.stride, problem.dilation))
        period = min(stride // math.gcd(stride, dilation), taps) if axis < shared_dimensions else taps
        distance = period * dilation // stride if period < taps else 0
        halo = (ceil_div(taps, period) - 1) * distance + (0 if axis else lead)
        pitch = (problem.output_size[-1 - axis] if axis else width) + halo
        if problem.padding_mode == "zeros" and stride == 1 and not problem.fold and (axis or bands == 1):
            # The zeros before the next row can stand for those after this one.
            pitch -= min(halo, *problem.padding[-1 - axis])
        periods.append(period)
        distances.append(distance * place_stride)
        pitches.append(pitch := round_up(pitch, 1 if axis else run))
        halo_places += halo * place_stride
        place_stride *= pitch
    places = place_stride * bands * problem.samples
    return BandGeometry(
        tuple(periods[::-1]), tuple(distances[::-1]), tuple(pitches[::-1]), width, bands, places, halo_places, lead
    )


class Bands:
    """The `Pixels` of an image whose bands are laid end to end: a tile is a run of places along that line."""

    def __init__(self, spec: WindowSpec, pixels: int, geometry: Callable[[Problem], BandGeometry]) -> None:
        self.pixels, self._geometry = pixels, geometry
        self._periods = per_dimension("period", spec.rank, lambda p: geometry(p).periods, parameter)
        self._taps = per_dimension("taps", spec.rank, lambda problem: problem.taps, parameter)
        self._distances = per_dimension("tap_distance", spec.rank, lambda p: geometry(p).tap_distances, parameter)
        self._digits = per_dimension("pitch", spec.rank, lambda p: geometry(p).pitches, Divisor.declare)
        self._digits.append(Divisor.declare("bands", lambda problem: geometry(problem).bands))
        self._size = per_dimension("output", spec.rank, lambda problem: problem.output_size, parameter)
        self._width = parameter("band_width", lambda problem: geometry(problem).width)
        self.lead = parameter("lead", lambda problem: geometry(problem).lead)
        self._samples = parameter("samples", lambda problem: problem.samples)
        self.patch_places = parameter("patch_places", lambda problem: pixels + geometry(problem).halo)
        self._row_taps = parameter("row_taps", lambda problem: math.prod(problem.taps[1:]))

    def count(self, problem: Problem) -> int:
        return ceil_div(self._geometry(problem).places, self.pixels)

    def _locate(self, tile: Value, index: Int) -> tuple[Pixel, Value]:
        column, *rest, band, sample = unravel(tile * self.pixels + index, self._digits)
        return Pixel([band * self._width + column, *rest], sample, sample < self._samples), column

    def place(self, tile: Value, index: Int) -> Pixel:
        """The output position that a place stands for. In a halo, that is past the band or the image."""
        place, _ = self._locate(tile, index)
        return replace(place, position=[place.position[0] - self.lead, *place.position[1:]])

    def pixel(self, tile: Value, index: Int) -> Pixel:
        place, column = self._locate(tile, index)
        exists = place.exists & (column < self._width)
        for at, size in zip(place.position, self._size, strict=True):
            exists &= at < size
        return Pixel(place.position, place.sample, exists)

    def patches(self, rows: tuple[Value, Value] | None) -> tuple[TapRanges, Int]:
        """The patches, each named by its first tap, and the count of all their taps.

        Where each row of the filter has its own patches, `rows` may narrow them to a (start, stop).
        """
        ranges: list[tuple[Int, Int]] = [(0, period) for period in self._periods]
        if rows is None:
            return TapRanges(tuple(ranges)), self._row_taps * self._taps[-1]
        return TapRanges((*ranges[:-1], rows)), self._row_taps * (rows[1] - rows[0])

    def taps(self, patch: Tap) -> Iterator[tuple[Tap, Int]]:
        """Loops over a patch's taps, each with the place in the patch from which it reads."""
        if not patch:
            yield (), self.lead
            return
        axis = len(patch) - 1
        start = Variable("tap_start", 0)
        for outer in loop(patch[axis], self._taps[axis], self._periods[axis], "tap"):
            for inner, inner_start in self.taps(patch[:axis]):
                yield (*inner, outer), start + inner_start
            start.set(start + self._distances[axis])

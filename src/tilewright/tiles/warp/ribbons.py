"""The pixels of the portable loop's tiles where one patch serves all taps, and the shape of that patch.

Images are cut into upright ribbons of one width, which are stacked one below the other. A tile is a run of consecutive
pixels in that stack, so small images and odd sizes waste next to nothing. Its patch is the rows of input that it sees,
from the same stack of padded ribbons. A 1-D image is one row.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from tilewright.lang import Int, Value, parameter
from tilewright.problem import VECTOR_BYTES, Ints, Problem, ceil_div
from tilewright.tiles.core.divide import Divisor, unravel
from tilewright.tiles.core.pixels import Pixel
from tilewright.tiles.core.spec import WindowSpec

_BANKS_BYTES, _SECTOR_BYTES = 128, 32
_WIDTHS = 8, 16, 32, 64, 128, 256

# Multiplying for one pixel takes about as long as loading so many places.
_PLACES_FOR_PIXEL = 8


def in_plane(values: Ints, missing: int) -> tuple[int, int]:
    """Those along a row and down a column, of values for each spatial axis."""
    across, down, *_ = *values[::-1], missing
    return across, down


def column_offset_bytes(column: Any, stride: int, place_bytes: int) -> Any:
    """A chunk of padding follows each pixel's places, so that ldmatrix finds neighbouring pixels in different banks."""
    return column * place_bytes + column // stride * VECTOR_BYTES


def _spanned(run: int, size: int) -> int:
    """The most pieces of this size that one of many runs, laid end to end, has a part in."""
    return (size - math.gcd(run, size) + run - 1) // size + 1


@dataclass(frozen=True)
class RibbonShape:
    """Ribbons of this `width`, in tiles of so many `pixels`. A place is one input pixel's channels of one step."""

    problem: Problem
    pixels: int
    place_bytes: int
    width: int

    @property
    def count(self) -> int:
        """How many ribbons an image has."""
        return ceil_div(self.problem.output_size[-1], self.width)

    @property
    def height(self) -> int:
        return in_plane(self.problem.output_size, 1)[1]

    @property
    def sample_pixels(self) -> int:
        return math.prod(self.problem.output_size[:-1]) * self.count * self.width

    @property
    def tiles(self) -> int:
        return ceil_div(self.problem.samples * self.sample_pixels, self.pixels)

    @cached_property
    def padded_size(self) -> tuple[int, int]:
        """The columns and the rows of input that a ribbon sees."""
        each_axis = zip(
            (self.width, self.height), in_plane(self.problem.stride, 1), in_plane(self.problem.reach, 0), strict=True
        )
        columns, rows = ((size - 1) * stride + reach + 1 for size, stride, reach in each_axis)
        return columns, rows

    @cached_property
    def rows(self) -> int:
        """The most that a patch has."""
        stride, seen = in_plane(self.problem.stride, 1)[1], in_plane(self.problem.reach, 0)[1] + 1
        rows, ribbons = _spanned(self.pixels, self.width), _spanned(self.pixels, self.width * self.height)
        return (rows - 1) * stride + (ribbons - 1) * max(seen - stride, 0) + seen

    @cached_property
    def pitch_bytes(self) -> int:
        """From row to row. If it can, a row's first pixel takes the banks that follow the last one's before it."""
        across, down = in_plane(self.problem.stride, 1)
        least, wanted = (
            column_offset_bytes(at, across, self.place_bytes) for at in (self.padded_size[0], self.width * across)
        )
        pitches = range(least, least + _BANKS_BYTES, VECTOR_BYTES) if self.width % 8 else ()
        return next((each for each in pitches if (each * down - wanted) % _BANKS_BYTES == 0), least)

    @property
    def places(self) -> int:
        """How many there must be room for, if each has a chunk of padding."""
        return max(
            self.rows * self.padded_size[0], ceil_div(self.rows * self.pitch_bytes, self.place_bytes + VECTOR_BYTES)
        )

    def cost(self) -> int:
        """A channels-first row also brings in the rest of a sector at either end."""
        input = self.problem.input
        beside = 3 * _SECTOR_BYTES // 2 // input.itemsize if input.strides[-1] == 1 else 0
        return self.tiles * (_PLACES_FOR_PIXEL * self.pixels + self.places + self.rows * beside)


@lru_cache(maxsize=256)
def ribbon_shape(problem: Problem, pixels: int, place_bytes: int) -> RibbonShape:
    size = problem.output_size[-1]
    widths = {width for most in _WIDTHS for width in (min(most, size), ceil_div(size, ceil_div(size, most)))}
    return min((RibbonShape(problem, pixels, place_bytes, width) for width in sorted(widths)), key=RibbonShape.cost)


class Ribbons:
    """Runs of pixels in the stack of ribbons. A volume's slices run fastest, since they share their inputs."""

    def __init__(self, spec: WindowSpec, pixels: int, place_bytes: int) -> None:
        self.pixels, self._place_bytes, self._rank = pixels, place_bytes, spec.rank
        self._width = Divisor.declare("ribbon_width", lambda problem: self.shape(problem).width)
        self._height = Divisor.declare("ribbon_height", lambda problem: self.shape(problem).height)
        self._slices = [Divisor.declare("slices", lambda problem: problem.output_size[0])] if spec.rank == 3 else []
        self._count = Divisor.declare("ribbons", lambda problem: self.shape(problem).count)
        self._columns = parameter("output_w", lambda problem: problem.output_size[-1])
        self._samples = parameter("samples", lambda problem: problem.samples)

    def shape(self, problem: Problem) -> RibbonShape:
        return ribbon_shape(problem, self.pixels, self._place_bytes)

    def count(self, problem: Problem) -> int:
        return self.shape(problem).tiles

    def place(self, tile: Value, index: Int) -> list[Value]:
        """A pixel's column and row in its ribbon, and that ribbon."""
        return unravel(tile * self.pixels + index, [self._width, self._height])

    def origin(self, ribbon: Value) -> tuple[Value, list[Value], Value, Value]:
        """A ribbon's first column, any slice, its sample, and whether that exists."""
        *slices, across, sample = unravel(ribbon, [*self._slices, self._count])
        return across * self._width.value, slices, sample, sample < self._samples

    def pixel(self, tile: Value, index: Int) -> Pixel:
        column, row, ribbon = self.place(tile, index)
        first, slices, sample, exists = self.origin(ribbon)
        return Pixel([first + column, row, *slices][: self._rank], sample, exists & (first + column < self._columns))

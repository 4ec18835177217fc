"""Ways to cut the output's pixels into tiles."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from tilewright.lang import Int, Value, maximum, minimum, parameter, select
from tilewright.problem import Ints, Problem, Tensor, ceil_div
from tilewright.targets.nvidia import wgmma
from tilewright.targets.nvidia.tensor_map import TensorMap
from tilewright.tiles.core.divide import Divisor, unravel
from tilewright.tiles.core.spec import WindowSpec
from tilewright.tiles.core.tensor_maps import box_map
from tilewright.tiles.core.window import per_dimension

STRIP_WIDTH = wgmma.GROUP_ROWS


@dataclass(frozen=True)
class Pixel:
    """An output position, the fastest dimension first. A tile's ragged edge has pixels that do not exist."""

    position: list[Value]
    sample: Value
    exists: Value


class Pixels(Protocol):
    def count(self, problem: Problem) -> int:
        """How many tiles cover the pixels."""

    def pixel(self, tile: Value, index: Int) -> Pixel: ...


def _column_length(left: Value, pixels: int, column: Value) -> Value:
    """In a tile of consecutive pixels, if so many are `left` from its first on."""
    return (maximum(minimum(left, pixels) - column, 0) + (STRIP_WIDTH - 1)) // STRIP_WIDTH


class LinearPixels:
    """Consecutive pixels, running on from row to row and from sample to sample. Only the last tile is ragged."""

    def __init__(self, spec: WindowSpec, pixels: int) -> None:
        self.pixels, self._type = pixels, spec.index_type
        self.output_size = per_dimension("output", spec.rank, lambda p: p.output_size, Divisor.declare, self._type)
        self._samples = parameter("samples", lambda problem: problem.samples, self._type)

    def count(self, problem: Problem) -> int:
        return ceil_div(problem.pixels, self.pixels)

    def pixel(self, tile: Value, index: Int) -> Pixel:
        first = tile.to(self._type) * self.pixels
        *position, sample = unravel(
            first + (index.to(self._type) if isinstance(index, Value) else index), self.output_size
        )
        return Pixel(position, sample, sample < self._samples)

    def output_map(self, tensor: Tensor, filters: int, pixels: int) -> TensorMap:
        """A map for moving part of a tile of the output or the residual, whose pixels must be evenly spaced."""
        matrix = tensor.as_matrix()
        assert matrix is not None
        return box_map(matrix, filters, pixels)

    def map_coordinates(self, tile: Value) -> Callable[[int], list[Value]]:
        """Where each of a tile's pixels is in that map."""
        return lambda index: [tile * self.pixels + index]

    def column_length(self, tile: Value, column: Value) -> Value:
        """How many of a tile's pixels `column`, `column` + 8 and so on exist."""
        left = math.prod((each.value for each in self.output_size), start=self._samples) - tile * self.pixels
        return _column_length(left, self.pixels, column)


def strip_grid(problem: Problem, pixels: int) -> Ints:
    """How many strips there are in each of one sample's dimensions."""
    if problem.rank == 1:
        return (ceil_div(problem.output_size[0], pixels),)
    *slices, height, width = problem.output_size
    return *slices, ceil_div(height, pixels // STRIP_WIDTH), ceil_div(width, STRIP_WIDTH)


def strip_count(problem: Problem, pixels: int) -> int:
    return problem.samples * math.prod(strip_grid(problem, pixels))


class Strips:
    """Rectangles of one image, 8 pixels wide, because wgmma reads its rows in evenly spaced groups of 8."""

    def __init__(self, spec: WindowSpec, pixels: int) -> None:
        self.pixels, self.height = pixels, pixels // STRIP_WIDTH
        self._grid = per_dimension("strips", spec.rank, lambda problem: strip_grid(problem, pixels), Divisor.declare)
        self._size = per_dimension("output", 2, lambda problem: problem.output_size, parameter)
        self._samples = parameter("samples", lambda problem: problem.samples)

    def count(self, problem: Problem) -> int:
        return strip_count(problem, self.pixels)

    def origin(self, tile: Value) -> list[Value]:
        """The first pixel's position, and then its sample."""
        # Slices run fastest, so that the strips which read the same inputs are in flight together.
        *slices, across, down, sample = unravel(tile, self._grid[2:] + self._grid[:2])
        return [(across * STRIP_WIDTH).named("column"), (down * self.height).named("row"), *slices, sample]

    def pixel(self, tile: Value, index: Int) -> Pixel:
        column, row, *slices, sample = self.origin(tile)
        column, row = column + index % STRIP_WIDTH, row + index // STRIP_WIDTH
        exists = (column < self._size[0]) & (row < self._size[1]) & (sample < self._samples)
        return Pixel([column, row, *slices], sample, exists)

    def output_map(self, tensor: Tensor, filters: int, pixels: int) -> TensorMap:
        return box_map(tensor, filters, STRIP_WIDTH, pixels // STRIP_WIDTH)

    def map_coordinates(self, tile: Value) -> Callable[[int], list[Value]]:
        column, row, *rest = self.origin(tile)
        return lambda index: [column, row + index // STRIP_WIDTH, *rest]

    def column_length(self, tile: Value, column: Value) -> Value:
        top = self.pixel(tile, column)
        return select(top.exists, minimum(self._size[1] - top.position[1], self.height), 0)


class Segments:
    """The strips of a 1-D layer: runs of one sample's pixels."""

    def __init__(self, pixels: int) -> None:
        self.pixels, self._grid = pixels, Divisor.declare("segments", lambda problem: strip_grid(problem, pixels)[0])
        self._length = parameter("length", lambda problem: problem.output_size[0])
        self._samples = parameter("samples", lambda problem: problem.samples)

    def count(self, problem: Problem) -> int:
        return strip_count(problem, self.pixels)

    def origin(self, tile: Value) -> list[Value]:
        """The first pixel's position, and then its sample."""
        sample, segment = self._grid.divmod(tile)
        return [(segment * self.pixels).named("column"), sample]

    def pixel(self, tile: Value, index: Int) -> Pixel:
        first, sample = self.origin(tile)
        return Pixel([first + index], sample, (first + index < self._length) & (sample < self._samples))

    def output_map(self, tensor: Tensor, filters: int, pixels: int) -> TensorMap:
        return box_map(tensor, filters, pixels)

    def map_coordinates(self, tile: Value) -> Callable[[int], list[Value]]:
        first, sample = self.origin(tile)
        return lambda index: [first + index, sample]

    def column_length(self, tile: Value, column: Value) -> Value:
        first, sample = self.origin(tile)
        return _column_length(select(sample < self._samples, self._length - first, 0), self.pixels, column)


# The tiles that TMA can store.
BoxedPixels = LinearPixels | Strips | Segments

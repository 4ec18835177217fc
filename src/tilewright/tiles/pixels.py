"""Ways to cut the output's pixels into tiles."""

from __future__ import annotations

from typing import Protocol

from tilewright.lang import Value
from tilewright.problem import Problem, ceil_div
from tilewright.targets.nvidia import wgmma
from tilewright.targets.nvidia.tensor_map import TensorMap
from tilewright.tiles.divide import Divisor, unravel
from tilewright.tiles.tensor_maps import geometry


class Pixels(Protocol):
    def count(self, problem: Problem) -> int:
        """How many tiles cover the pixels."""

    def locate(self, tile: Value) -> list[Value]:
        """The coordinates of a tile's first pixel in the output's tensor map."""

    def moved(self, origin: list[Value], pixels: int) -> list[Value]:
        """The coordinates of a later pixel of the same tile."""

    def output_map(self, problem: Problem, filters: int, pixels: int) -> TensorMap:
        """A map for storing part of a tile."""


class Runs:
    """Consecutive pixels, running on from row to row and from sample to sample. Only the last tile is ragged."""

    def __init__(self, pixels: int) -> None:
        self.pixels = pixels

    def count(self, problem: Problem) -> int:
        return ceil_div(problem.pixels, self.pixels)

    def locate(self, tile: Value) -> list[Value]:
        return [tile * self.pixels]

    def moved(self, origin: list[Value], pixels: int) -> list[Value]:
        return [origin[0] + pixels]

    def output_map(self, problem: Problem, filters: int, pixels: int) -> TensorMap:
        matrix = problem.output.as_matrix()
        assert matrix is not None
        return TensorMap(*geometry(matrix), box=(filters, pixels))


STRIP_WIDTH = wgmma.GROUP_ROWS


def strip_grid(problem: Problem, pixels: int) -> tuple[int, int]:
    """How many strips go down and across one image."""
    height, width = problem.output_size
    return ceil_div(height, pixels // STRIP_WIDTH), ceil_div(width, STRIP_WIDTH)


class Strips:
    """Rectangles of one image, 8 pixels wide, because wgmma reads its rows in evenly spaced groups of 8."""

    def __init__(self, pixels: int) -> None:
        self.pixels, self.height = pixels, pixels // STRIP_WIDTH
        self._across = Divisor.declare("strips_across", lambda problem: strip_grid(problem, pixels)[1])
        self._down = Divisor.declare("strips_down", lambda problem: strip_grid(problem, pixels)[0])

    def count(self, problem: Problem) -> int:
        down, across = strip_grid(problem, self.pixels)
        return problem.samples * down * across

    def locate(self, tile: Value) -> list[Value]:
        across, down, sample = unravel(tile, [self._across, self._down])
        return [(across * STRIP_WIDTH).named("column"), (down * self.height).named("row"), sample.named("sample")]

    def moved(self, origin: list[Value], pixels: int) -> list[Value]:
        column, row, sample = origin
        return [column, row + pixels // STRIP_WIDTH, sample]

    def output_map(self, problem: Problem, filters: int, pixels: int) -> TensorMap:
        return TensorMap(*geometry(problem.output), box=(filters, STRIP_WIDTH, pixels // STRIP_WIDTH, 1))

"""Deals tiles out to blocks.

Tiles are numbered in bands of filters, and within a band the filters run fastest. The tiles in flight at one time then
cover a squarish part of the output, and so share most of their operands in L2. Batches and splits run slowest.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tilewright.lang import Int, Value, block_count, block_index, grid, i32, loop, minimum, parameter, select
from tilewright.problem import Problem, ceil_div
from tilewright.tiles.core.divide import Divisor, unravel
from tilewright.tiles.core.pixels import Pixels
from tilewright.tiles.core.spec import KernelSpec
from tilewright.tiles.core.tiling import Tiling

# The side of the square that one wave of large tiles covers on a chip of 132 SMs.
BAND_FILTERS = 2048

# Up to so many tiles of filters, a grid that is a multiple of them leaves few SMs idle.
MAX_STEADY_TILES = 16


@dataclass(frozen=True)
class Tile:
    first_filter: Value
    # Where the tile's group ends in the output, and begins in the input.
    filter_stop: Value
    first_channel: Int
    pixels: Value
    # The first tile of pixels that any block of this cluster has, and this block's place in the cluster.
    cluster_pixels: Value
    rank: Int
    # The place in the batch, and then the split if there are any.
    batch: list[Value]
    # The part of the sums that this tile is to take.
    first_step: Int
    steps: Value

    def each_step(self, name: str, size: int = 1) -> Iterator[Value]:
        return loop(self.first_step * size, (self.steps + self.first_step) * size, size, name)


def _group_tiles(problem: Problem, tiling: Tiling) -> int:
    """The last group also has the output's padding."""
    return ceil_div(problem.group_filters + problem.output.shape[1] - problem.filters, tiling.filters)


def steady_filter_tiles(problem: Problem, tiling: Tiling, sms: int) -> int | None:
    """How many tiles of filters there are, if each persistent block will keep to one of them."""
    count = problem.groups * _group_tiles(problem, tiling)
    most = 1 if problem.groups == 1 else min(MAX_STEADY_TILES, BAND_FILTERS // tiling.filters, sms)
    return count if count <= most and problem.batches == 1 and tiling.cluster == 1 else None


def _cluster_tiles(problem: Problem, tiling: Tiling, pixel_tiles: int) -> tuple[int, int]:
    """How many clusters' worth of tiles there are along the filters and along the pixels.

    An odd count leaves one block of a pair with a tile beyond the output. It loads zeros and stores nothing.
    """
    along_filters = ceil_div(problem.groups * _group_tiles(problem, tiling), tiling.blocks_sharing_pixels)
    return along_filters, ceil_div(pixel_tiles, tiling.blocks_sharing_filters)


def tile_count(problem: Problem, tiling: Tiling, pixel_tiles: int) -> int:
    return math.prod(_cluster_tiles(problem, tiling, pixel_tiles)) * tiling.cluster * problem.batches


def persistent_blocks(problem: Problem, tiling: Tiling, pixel_tiles: int, sms: int) -> int:
    multiple = steady_filter_tiles(problem, tiling, sms) or tiling.cluster
    return min(tile_count(problem, tiling, pixel_tiles), sms // multiple * multiple)


def pixel_period(problem: Problem, tiling: Tiling, pixel_tiles: int, sms: int, turns: int) -> int:
    """After so many tiles of pixels, the same filters come to the same consumer, of those that take so many `turns`."""
    along_filters, _ = _cluster_tiles(problem, tiling, pixel_tiles)
    if along_filters * tiling.filters * tiling.blocks_sharing_pixels > BAND_FILTERS:
        return pixel_tiles
    consumers = persistent_blocks(problem, tiling, pixel_tiles, sms) // tiling.cluster * turns
    return consumers // math.gcd(consumers, along_filters) * tiling.blocks_sharing_filters


class Schedule:
    """`steps` counts the steps of a whole sum, in whatever unit the kernel lets it be split."""

    def __init__(self, spec: KernelSpec, tiling: Tiling, pixels: Pixels, steps: Callable[[Problem], int]) -> None:
        self._tiling, self._pixels, self._split, self._group = tiling, pixels, spec.split, spec.group
        band = BAND_FILTERS // (tiling.filters * tiling.blocks_sharing_pixels)

        def counts(problem: Problem) -> tuple[int, int]:
            return _cluster_tiles(problem, tiling, pixels.count(problem))

        def batch_size(axis: int) -> Divisor:
            return Divisor.declare("batch", lambda problem: problem.output.batch[axis][0])

        self._count: Callable[[Problem], int] = lambda problem: tile_count(problem, tiling, pixels.count(problem))
        self._total = parameter("tiles", lambda problem: self._count(problem) // tiling.cluster)
        self._band_tiles = Divisor.declare("band_tiles", lambda p: min(band, counts(p)[0]) * counts(p)[1])
        self._width = Divisor.declare("band_width", lambda p: min(band, counts(p)[0]))
        self._last_width = Divisor.declare("last_band_width", lambda p: (counts(p)[0] - 1) % band + 1)
        self._last_band = parameter("last_band", lambda p: (counts(p)[0] - 1) // band)
        self._steps = parameter("steps", lambda problem: steps(problem) // problem.splits)
        self._output_channels = parameter("output_channels", lambda problem: problem.output.shape[1])
        if spec.group:
            self._group_tiles = Divisor.declare("group_tiles", lambda problem: _group_tiles(problem, tiling))
            self._last_group = parameter("last_group", lambda problem: problem.groups - 1)
            self._group_channels = parameter("group_channels", lambda problem: problem.channels)
            self._group_filters = parameter("group_filters", lambda problem: problem.group_filters)
        self._batches = []
        if axes := spec.input.batch_axes + spec.split:
            self._batches = [
                Divisor.declare("batch_tiles", lambda p: math.prod(counts(p))),
                *map(batch_size, range(axes - 1)),
            ]
        if spec.split:
            self._longer_splits = parameter("longer_splits", lambda problem: steps(problem) % problem.splits)

    def launch_persistent(self, threads: int, sms: int) -> None:
        """At most one block for each SM. Iterating over the schedule then gives a block's tiles."""
        tiling = self._tiling
        grid(
            lambda problem: persistent_blocks(problem, tiling, self._pixels.count(problem), sms),
            threads,
            tiling.cluster,
        )

    def launch_each(self, threads: int) -> None:
        """One block for each tile, which is `first`."""
        grid(self._count, threads, self._tiling.cluster)

    def __iter__(self) -> Iterator[Tile]:
        cluster = self._tiling.cluster
        for number in loop(block_index() // cluster, self._total, block_count() // cluster, "tile"):
            yield self._tile(number)

    def first(self) -> Tile:
        return self._tile(block_index() // self._tiling.cluster)

    def _tile(self, number: Value) -> Tile:
        tiling = self._tiling
        number, *batch = unravel(number, self._batches)
        band, within = self._band_tiles.divmod(number)
        along_pixels, along_filters = self._width.unless(band == self._last_band, self._last_width).divmod(within)
        rank = block_index() % tiling.cluster if tiling.cluster > 1 else 0
        filters = (band * self._width.value + along_filters) * tiling.blocks_sharing_pixels
        filters += rank if tiling.blocks_sharing_pixels > 1 else 0
        cluster_pixels = along_pixels * tiling.blocks_sharing_filters
        pixels = (cluster_pixels + (rank if tiling.blocks_sharing_filters > 1 else 0)).named("pixel_tile")

        first_step: Int = 0
        steps = self._steps
        if self._split:
            first_step = batch[-1] * steps + minimum(batch[-1], self._longer_splits)
            steps += (batch[-1] < self._longer_splits).to(i32)
        return Tile(*self._channels(filters), pixels, cluster_pixels, rank, batch, first_step, steps)

    def _channels(self, filter_tile: Value) -> tuple[Value, Value, Int]:
        if not self._group:
            return (filter_tile * self._tiling.filters).named("first_filter"), self._output_channels, 0
        group, within = self._group_tiles.divmod(filter_tile)
        start = group * self._group_filters
        stop = select(group == self._last_group, self._output_channels, start + self._group_filters)
        return (start + within * self._tiling.filters).named("first_filter"), stop, group * self._group_channels

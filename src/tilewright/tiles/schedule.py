"""Deals tiles out to persistent blocks.

Tiles are numbered in bands of filters, and within a band the filters run fastest. The tiles in flight at one time then
cover a squarish part of the output, and so share most of their operands in L2.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.lang import Int, Value, block_count, block_index, grid, loop, parameter
from tilewright.problem import Problem, ceil_div
from tilewright.targets import Chip
from tilewright.tiles.divide import Divisor
from tilewright.tiles.form import Tiling
from tilewright.tiles.pixels import Pixels

# The side of the square that one wave of large tiles covers on a chip of 132 SMs.
BAND_FILTERS = 2048


@dataclass(frozen=True)
class Tile:
    first_filter: Value
    pixels: Value
    # The first tile of pixels that any block of this cluster has, and this block's place in the cluster.
    cluster_pixels: Value
    rank: Int


def cluster_tiles(problem: Problem, tiling: Tiling, pixel_tiles: int) -> tuple[int, int]:
    """How many clusters' worth of tiles there are along the filters and along the pixels.

    An odd count leaves one block of a pair with a tile beyond the output. It loads zeros and stores nothing.
    """
    along_filters = ceil_div(problem.filters, tiling.filters * tiling.blocks_sharing_pixels)
    return along_filters, ceil_div(pixel_tiles, tiling.blocks_sharing_filters)


class Schedule:
    """Sets the launch to at most one block for each SM. Iterating gives this block's tiles."""

    def __init__(self, tiling: Tiling, pixels: Pixels, threads: int, chip: Chip) -> None:
        self._tiling = tiling
        band = BAND_FILTERS // (tiling.filters * tiling.blocks_sharing_pixels)

        def counts(problem: Problem) -> tuple[int, int]:
            return cluster_tiles(problem, tiling, pixels.count(problem))

        def total(problem: Problem) -> int:
            along_filters, along_pixels = counts(problem)
            return along_filters * along_pixels

        self._total = parameter("tiles", total)
        self._band_tiles = Divisor.declare("band_tiles", lambda p: min(band, counts(p)[0]) * counts(p)[1])
        self._width = Divisor.declare("band_width", lambda p: min(band, counts(p)[0]))
        self._last_width = Divisor.declare("last_band_width", lambda p: (counts(p)[0] - 1) % band + 1)
        self._last_band = parameter("last_band", lambda p: (counts(p)[0] - 1) // band)
        grid(lambda p: min(total(p), chip.sms // tiling.cluster) * tiling.cluster, threads, tiling.cluster)

    def __iter__(self) -> Iterator[Tile]:
        cluster = self._tiling.cluster
        for number in loop(block_index() // cluster, self._total, block_count() // cluster, "tile"):
            yield self._tile(number)

    def first(self) -> Tile:
        return self._tile(block_index() // self._tiling.cluster)

    def _tile(self, number: Value) -> Tile:
        tiling = self._tiling
        band, within = self._band_tiles.divmod(number)
        along_pixels, along_filters = self._width.unless(band == self._last_band, self._last_width).divmod(within)
        rank = block_index() % tiling.cluster if tiling.cluster > 1 else 0
        filters = (band * self._width.value + along_filters) * tiling.blocks_sharing_pixels
        filters += rank if tiling.multicast == "pixels" else 0
        cluster_pixels = along_pixels * tiling.blocks_sharing_filters
        pixels = cluster_pixels + (rank if tiling.multicast == "filters" else 0)
        return Tile((filters * tiling.filters).named("first_filter"), pixels.named("pixel_tile"), cluster_pixels, rank)

"""The patch kernel's host side: the configs that fit a problem, and the work that each does."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from tilewright.kernels.direct import common as direct
from tilewright.kernels.direct.cost import BoxWork
from tilewright.kernels.wgrad import common
from tilewright.problem import Problem, WeightGradient, ceil_div, layer_of, round_up
from tilewright.targets import Chip
from tilewright.targets.nvidia.mma import SQUARE
from tilewright.tiles.core.box_memory import CHANNELS, COLUMNS
from tilewright.tiles.core.spec import PROMOTION_TERMS, KernelSpec, spec_of
from tilewright.tiles.direct.box_loaders import input_lead
from tilewright.tiles.direct.box_sums import Factor, gradient_spec, gradient_view
from tilewright.tiles.direct.boxes import BoxTiling, sweeps, three_sweeps

# The pixels in one product.
DEPTH = 16
MOST_WARPS, MOST_SUMS = 16, 144

# A warp's channels and filters. With 8 channels, each product takes two taps.
_WARP_TILES = ((8, 8), (8, 16), (8, 24), (8, 32), (16, 8), (16, 16), (16, 32), (32, 32), (32, 64), (64, 64))
_BLOCK_SIDES = (8, 16, 24, 32, 48, 64, 96, 128)


@dataclass(frozen=True)
class Config(BoxTiling):
    """A block has `channels` by `filters` of each of so many `cells`."""

    channels: int
    cells: int
    warp_channels: int
    warp_filters: int
    lead: int


def cell_of(layer: Problem) -> tuple[int, int]:
    """The channels and the filters of the fewest groups that fill whole squares with both."""
    groups = 1 if layer.groups == 1 else SQUARE // math.gcd(SQUARE, layer.channels, layer.group_filters)
    return groups * layer.channels, groups * layer.group_filters


def weight_tiles(layer: Problem, config: Config) -> tuple[int, int, int]:
    """Along a cell's channels, along its filters, and along the cells."""
    channels, filters = cell_of(layer)
    along_cells = ceil_div(layer.filters, filters * config.cells)
    return ceil_div(channels, config.channels), ceil_div(filters, config.filters), along_cells


def _sums(spec: KernelSpec, warp_channels: int, warp_filters: int) -> int:
    *rows, taps = spec.window.taps
    columns = ceil_div(taps, 2) if warp_channels == SQUARE else taps * warp_channels // DEPTH
    return 4 * math.prod(rows) * columns * warp_filters // SQUARE


@direct.remembered
class Geometry(common.Geometry):
    """The patches, the threads and the registers that follow from a config."""

    def __init__(self, layer: KernelSpec, config: Config, chip: Chip, sums_bias: bool) -> None:
        self.warps = config.channels // config.warp_channels, config.filters // config.warp_filters, config.cells
        self.threads, extents = math.prod(self.warps) * chip.lanes, config.sizes(layer.window)[1:]
        # No tap moves the gradients, so their planes can stay as they are.
        along, across = (COLUMNS, CHANNELS) if layer.output.along == "rows" else (CHANNELS, COLUMNS)
        channels, filters = ((config.cells * side, *extents) for side in (config.channels, config.filters))
        factor, parted = partial(Factor, threads=self.threads), sweeps(layer.window)[0].spacing % 2 == 0
        self.factors = [
            factor(layer.input, layer_of, channels, lead=config.lead, along=CHANNELS, staggered=COLUMNS, parted=parted),
            factor(gradient_spec(layer), gradient_view, filters, along=along, staggered=across),
        ]
        # A product's two runs of 8 pixels lie side by side, or in a narrow box one above the other.
        self.stacked = config.columns == SQUARE
        self.rows = config.rows // 2 if self.stacked else config.rows
        self.sums = _sums(layer, config.warp_channels, config.warp_filters)
        live_rows = min(round_up(layer.window.taps[-2] + 1, 2), self.rows) if layer.rank > 1 else 1
        held = self.sums + live_rows * config.warp_filters // 4
        bias_sums = config.warp_filters // 2 if sums_bias else 0
        self.fit(config, max(held, self.sums + 24) + bias_sums + 56, chip)
        self._config = config

    def weight_tiles(self, layer: Problem) -> int:
        return math.prod(weight_tiles(layer, self._config))


def _block_tiles(layer: Problem, spec: KernelSpec) -> Iterator[tuple[int, ...]]:
    """The channels, filters and cells of a block, and a warp's channels and filters."""
    cell, cells = cell_of(layer), ceil_div(layer.filters, cell_of(layer)[1])
    tiles = []
    for sides in itertools.product(*(direct.least_wasteful(_BLOCK_SIDES, extent) for extent in cell)):
        for count in direct.least_wasteful((1, 2, 3, 4, 6, 8), cells) if sides == cell else [1]:
            fitting = [
                warp
                for warp in _WARP_TILES
                if sides[0] % warp[0] == sides[1] % warp[1] == 0
                and _sums(spec, *warp) <= MOST_SUMS
                and count * math.prod(sides) <= MOST_WARPS * math.prod(warp)
            ]
            tiles += [(*sides, count, *warp) for warp in fitting if _has_enough_warps(layer, (*sides, count), warp)]
    # Each weight tile loads its own patches, so those that load far more than the best are not worth listing.
    loads = {tile: 1 / tile[0] + 1 / tile[1] for tile in tiles}
    return (tile for tile in tiles if loads[tile] <= 1.6 * min(loads.values()))


def _has_enough_warps(layer: Problem, block: tuple[int, ...], warp: tuple[int, int]) -> bool:
    return math.prod(block) >= 3 * math.prod(warp) or (warp == _WARP_TILES[0] and layer.filters < 32)


def _boxes(layer: Problem) -> Iterator[tuple[int, int]]:
    width, height, *_ = *direct.extents(layer), 1
    if height == 1:
        yield from ((columns, 1) for columns in direct.least_wasteful((16, 64, 128), width, slack=1.3))
        return
    for columns in direct.least_wasteful((8, 16, 32), width):
        rows = (4, 8, 16) if columns == SQUARE else (2, 4, 8, 14)
        yield from ((columns, each) for each in direct.least_wasteful(rows, height)[-2:])


def configs(problem: WeightGradient, chip: Chip) -> Iterator[Config]:
    layer, spec = common.check_supported(problem)
    direct.check_product_types(spec, chip)
    possible = common.can_promote(problem, PROMOTION_TERMS)
    tiles = _block_tiles(layer, spec) if possible else ()
    for (channels, filters, *rest), (columns, rows) in itertools.product(tiles, _boxes(layer)):
        config = Config(filters, columns, rows, channels, rest[0], rest[1], rest[2], input_lead(layer, columns))
        if Geometry(spec, config, chip, problem.sums_bias).blocks_per_sm:
            yield config


def work(problem: WeightGradient, config: Config, chip: Chip) -> BoxWork:
    spec = spec_of(problem.layer)
    geometry, strips = Geometry(spec, config, chip, problem.sums_bias), ceil_div(config.columns, DEPTH)
    down = three_sweeps(spec.window)[1]
    tap_rows, input_rows = down.taps, down.span(geometry.rows)
    octets = config.warp_filters // SQUARE
    fetches = input_rows * geometry.sums / 4 / tap_rows / octets + ceil_div(geometry.rows, 2) * octets
    products = strips * geometry.rows * (geometry.sums / 4 + (octets if problem.sums_bias else 0)) / 2
    return geometry.work(problem, chip, arithmetic=0, reads=4 * strips * fetches, products=products)

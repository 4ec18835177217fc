"""The gather kernel's host side: the configs that fit a problem, and the work that each does."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from tilewright.kernels.core.algorithm import Unsuitable
from tilewright.kernels.passes import repack
from tilewright.kernels.sm90 import common
from tilewright.kernels.sm90.cost import GatherWork
from tilewright.problem import Ints, Problem, ceil_div, round_up
from tilewright.targets import Chip
from tilewright.targets.nvidia.swizzle import SPANS_BYTES
from tilewright.targets.nvidia.threads import LANES
from tilewright.tiles.core.schedule import tile_count
from tilewright.tiles.core.settings import SameBits
from tilewright.tiles.core.spec import NARROW_LIMIT, PROMOTION_TERMS, KernelSpec, WindowSpec, spec_of
from tilewright.tiles.core.tiling import HopperTiling
from tilewright.tiles.sm90.bands import BandGeometry, band_geometry
from tilewright.tiles.sm90.gatherer import can_load_pairs, loads_per_run, runs_per_thread
from tilewright.tiles.sm90.roles import RegisterBudget
from tilewright.tiles.sm90.taps import mean_live_taps

LEAST_CONSUMER_REGISTERS, MOST_CONSUMER_REGISTERS = 136, 176
GATHERING_WARPS = 7

BAND_WIDTHS = (48, 80, 144)
MAX_PATCHES = 8

# The most single elements that a gathering thread can hold.
MAX_LOADS = 64
FILTER_RING_BYTES = 64 * 1024

Fold = Literal["none", "stride", "row", "all"]


@dataclass(frozen=True)
class Config(HopperTiling):
    stages: SameBits[int]
    patches: SameBits[int]
    resident: SameBits[bool]
    patch_places: SameBits[int]
    shared_dimensions: int
    bands: SameBits[int]
    # The neighbouring places that one load fills.
    run: SameBits[int]
    fold: Fold

    def geometry(self, problem: Problem) -> BandGeometry:
        return band_geometry(problem, self.shared_dimensions, self.bands, self.run)


def register_budget(spec: KernelSpec, tiling: HopperTiling) -> RegisterBudget:
    """Two warpgroups produce. They take every register that the consumers can spare, for their loads in flight."""
    consumer_registers = max(common.consumer_registers(spec, tiling), LEAST_CONSUMER_REGISTERS)
    return RegisterBudget(2, 256 - consumer_registers, consumer_registers)


def runs_of(spec: KernelSpec, tiling: HopperTiling, run: int) -> int:
    return runs_per_thread(spec.input, tiling.depth, run, register_budget(spec, tiling).producer_registers)


@lru_cache(maxsize=64)
def _fold(problem: Problem, fold: Fold) -> Ints:
    """How many taps become one, along each axis."""
    ones, strides = (1,) * problem.rank, tuple(map(min, problem.stride, problem.taps))
    return {"none": ones, "stride": strides, "row": (*ones[1:], problem.taps[-1]), "all": problem.taps}[fold]


def _packing(problem: Problem, fold: Fold, chip: Chip) -> repack.Packing | None:
    if fold == "none":
        return common.packing(problem, None, chip)
    return repack.Packing(problem.filter_dtype, SPANS_BYTES[0] // problem.input.itemsize, _fold(problem, fold))


def _foldings(problem: Problem, chip: Chip) -> Iterator[tuple[Fold, Problem, int]]:
    """Each way to fold taps into channels that fits one step, with the problem that it leaves and its depth."""
    spec = spec_of(problem)
    unfolded = repack.packed(problem, _packing(problem, "none", chip))
    most = None if spec.input.along == "vectors" else MAX_LOADS
    yield from (("none", unfolded, depth) for depth in common.step_depths(problem, most))
    seen = {(1,) * problem.rank}
    folds: tuple[Fold, ...] = ("stride", "row", "all") if spec.input.thin_channels else ()
    for fold in folds:
        folded = repack.packed(problem, _packing(problem, fold, chip))
        spans = [span for span in SPANS_BYTES if span >= folded.weight.shape[1] * spec.itemsize]
        if (
            spans
            and spans[0] // spec.itemsize <= MAX_LOADS
            and folded.fold not in seen
            and max(folded.dilation) < NARROW_LIMIT
        ):
            seen.add(folded.fold)
            yield fold, folded, spans[0] // spec.itemsize


def _geometries(problem: Problem) -> Iterator[tuple[int, int, int]]:
    """The (shared dimensions, bands, run) worth trying. Bands help only where rows of taps share a patch."""
    shapes = [(0, 1), (1, 1)] if problem.taps[-1] > 1 else [(0, 1)]
    if problem.rank > 1 and problem.taps[-2] > 1:
        shapes += [(2, bands) for bands in sorted({ceil_div(problem.output_size[-1], width) for width in BAND_WIDTHS})]
    for dimensions, bands in shapes:
        yield dimensions, bands, 1
        if can_load_pairs(problem) and (dimensions or problem.taps[-1] == 1):
            yield dimensions, bands, 2


def _fittings(problem: Problem, spec: KernelSpec, tiling: HopperTiling, fold: Fold, chip: Chip) -> Iterator[Config]:
    stage_bytes = common.stage_bytes(spec, tiling, tiling.filters)
    steps = common.resident_steps(problem, tiling, math.prod(problem.taps), chip)
    resident = steps is not None and steps * stage_bytes <= 1.25 * FILTER_RING_BYTES
    stages = steps if steps and resident else min(max(FILTER_RING_BYTES // stage_bytes, 3), common.MAX_STAGES)
    room_bytes = common.pipeline_room_bytes(spec, tiling, chip) - stages * stage_bytes
    for dimensions, bands, run in _geometries(problem):
        geometry = band_geometry(problem, dimensions, bands, run)
        places = round_up(tiling.pixels + geometry.halo, LANES)
        # Enough patches to keep every gathering warp busy. What is not taken stays L1, for their loads.
        busy = 2 + 3 * GATHERING_WARPS * LANES * run * runs_of(spec, tiling, run) // (2 * places)
        patches = min(room_bytes // common.stage_bytes(spec, tiling, places), busy, MAX_PATCHES)
        if patches >= 2 and geometry.places + places < NARROW_LIMIT:
            yield Config(
                **vars(tiling),
                stages=stages,
                patches=patches,
                resident=resident,
                patch_places=places,
                shared_dimensions=dimensions,
                bands=bands,
                run=run,
                fold=fold,
            )


def configs(problem: Problem, chip: Chip) -> Iterator[Config]:
    common.check_supported(problem, chip)
    if not problem.rank:
        raise Unsuitable("it takes only convolutions that are not plain matrix products")
    for fold, folded, depth in _foldings(problem, chip):
        spec = spec_of(folded)
        if math.prod(folded.taps) * depth > PROMOTION_TERMS or ceil_div(folded.weight.shape[1], depth) < problem.splits:
            continue
        for tiling in common.tilings(folded, spec, depth, chip, ("none", "filters"), False, common.wide_shapes):
            if (
                tiling.group_shape[1] <= common.MAX_COLUMNS
                and common.consumer_registers(spec, tiling) <= MOST_CONSUMER_REGISTERS
            ):
                yield from _fittings(folded, spec, tiling, fold, chip)


def work(problem: Problem, config: Config, chip: Chip) -> GatherWork:
    spec, geometry, taps = spec_of(problem), config.geometry(problem), math.prod(problem.taps)
    filter_bytes = 0 if config.resident else config.filters * config.depth * problem.weight.itemsize
    lane_bytes = abs(problem.input.strides[-1]) * problem.stride[-1] * problem.input.itemsize * config.run
    band_ends = LANES * config.run / geometry.width if config.bands > 1 else 0
    visited = mean_live_taps(problem, config.pixels) if skips_rows(problem, config) else taps
    rows = config.stages * config.filters + config.patches * config.patch_places
    return GatherWork(
        config,
        tiles=tile_count(problem, config, ceil_div(geometry.places, config.pixels)),
        steps_per_tile=ceil_div(common.channel_blocks(problem, config), problem.splits) * visited,
        lookahead_steps=common.MAX_STAGES if config.resident else config.stages - 1,
        requested_bytes=filter_bytes / config.cluster,
        warps=GATHERING_WARPS,
        patches_per_step=math.prod(geometry.periods) / taps,
        patch_runs=(config.pixels + geometry.halo) / config.run,
        share_runs=runs_of(spec, config, config.run) * LANES,
        loads_per_run=loads_per_run(spec.input, config.depth),
        sectors_per_load=min(lane_bytes + 1 + band_ends, LANES),
        patches=config.patches,
        shared_bytes=rows * config.depth * spec.itemsize,
        band_alignment=math.gcd(geometry.width, geometry.pitches[-1], LANES),
    )


def rounds_taps_up(problem: Problem, config: Config) -> bool:
    """Whether a fold adds taps of zeros, to make the filter a whole number of folds."""
    return any(taps % fold for taps, fold in zip(problem.taps, _fold(problem, config.fold), strict=True))


def skips_rows(layer: Problem | WindowSpec, config: Config) -> bool:
    """Whether the rows of taps that see only padding can be left out. Each must have its own patches."""
    separate_rows = config.shared_dimensions < layer.rank and config.bands == 1 and not config.resident
    return separate_rows and layer.padding_mode == "zeros" and config.fold == "none"


def packing(problem: Problem, config: Config, chip: Chip) -> repack.Packing | None:
    return _packing(problem, config.fold, chip)

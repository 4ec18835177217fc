"""Convolution on Hopper for any strides and padding mode, channels-first included, with no transposing pass.

Tiles:    `filters` by a run of `pixels` places in the image's bands (see tiles/bands.py), dealt to persistent blocks.
Memory:   two rings. Seven warps gather patches of `depth` channels with ordinary loads, transposing as they store. TMA
          loads the filters, `depth` channels of one tap a stage. A thin input has some of its taps folded into its
          channels, so that steps are not mostly zeros.
Barriers: a patch is full when all seven warps have fenced their stores and arrived. The rest is as in halo.py.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from tilewright.kernels import hopper, repack
from tilewright.kernels.algorithm import HopperWork, Unsuitable, algorithm
from tilewright.lang import when
from tilewright.problem import Problem, ceil_div, round_up
from tilewright.targets import Chip
from tilewright.targets.nvidia.swizzle import SPANS_BYTES
from tilewright.tiles.bands import Bands, band_geometry
from tilewright.tiles.crew import Staffing, crew_for
from tilewright.tiles.form import NARROW_LIMIT, PROMOTION_TERMS, Form, form_of
from tilewright.tiles.gatherer import Gatherer
from tilewright.tiles.ring import Resident, Ring
from tilewright.tiles.schedule import Schedule, tile_count
from tilewright.tiles.tiling import HopperTiling
from tilewright.tiles.tma_loaders import filter_loader
from tilewright.tiles.warpgroup_gemm import WarpgroupGemm

STAFFING = Staffing(producer_groups=2, producer_registers=80, consumer_registers=176)
GATHERING_WARPS = 7

# With 512 threads the compiler starts from 128 registers each, and refuses a wgmma whose sums would take nearly all.
MAX_COLUMNS = 192
BAND_WIDTHS = (48, 80, 144)
FILTER_RING_BYTES = 64 * 1024

Fold = Literal["none", "stride", "row", "all"]


@dataclass(frozen=True)
class Config(HopperTiling):
    stages: int
    patches: int
    resident: bool
    patch_places: int
    shared_dimensions: int
    bands: int
    fold: Fold


def _packing(problem: Problem, fold: Fold, chip: Chip) -> repack.Packing | None:
    if fold == "none":
        return hopper.packing(problem, None, chip)
    row = (*[1] * (problem.rank - 1), problem.taps[-1])
    taps = {"stride": tuple(map(min, problem.stride, problem.taps)), "row": row, "all": problem.taps}[fold]
    return repack.Packing(problem.input.dtype, SPANS_BYTES[0] // problem.input.itemsize, taps)


def _foldings(problem: Problem, form: Form, chip: Chip) -> Iterator[tuple[Fold, Problem, int]]:
    """Each way to fold taps into channels that fits one step, with the problem that it leaves and its depth."""
    yield (
        "none",
        repack.packed(problem, _packing(problem, "none", chip)),
        hopper.step_depth(problem.channels, form.itemsize),
    )
    seen = {(1,) * problem.rank}
    folds: tuple[Fold, ...] = ("stride", "row", "all") if form.thin_channels else ()
    for fold in folds:
        folded = repack.packed(problem, _packing(problem, fold, chip))
        spans = [span for span in SPANS_BYTES if span >= folded.weight.shape[1] * form.itemsize]
        if spans and folded.fold not in seen:
            seen.add(folded.fold)
            yield fold, folded, spans[0] // form.itemsize


def _geometries(problem: Problem) -> Iterator[tuple[int, int]]:
    """The (shared dimensions, bands) worth trying. Bands help only where rows of taps share a patch."""
    yield from ((dimensions, 1) for dimensions in range(2) if dimensions == 0 or problem.taps[-1] > 1)
    if problem.rank > 1 and problem.taps[-2] > 1:
        yield from ((2, bands) for bands in sorted({ceil_div(problem.output_size[-1], w) for w in BAND_WIDTHS}))


def configs(problem: Problem, chip: Chip) -> Iterator[Config]:
    form = hopper.check_supported(problem, chip)
    if not problem.rank:
        raise Unsuitable("it takes only convolutions that are not plain matrix products")
    for fold, folded, depth in _foldings(problem, form, chip):
        taps = math.prod(folded.taps)
        if taps * depth > PROMOTION_TERMS or ceil_div(folded.weight.shape[1], depth) < problem.splits:
            continue
        tilings = [
            each
            for each in hopper.tilings(folded, form, depth, ("none", "filters"), STAFFING)
            if each.group_shape[1] <= MAX_COLUMNS
        ]
        for tiling, (dimensions, bands) in itertools.product(tilings, _geometries(folded)):
            geometry, stage_bytes = (
                band_geometry(folded, dimensions, bands),
                hopper.stage_bytes(form, tiling, tiling.filters),
            )
            places = round_up(tiling.pixels + geometry.halo, 32)
            steps = hopper.resident_steps(folded, tiling, taps)
            resident = steps is not None and steps * stage_bytes <= 1.25 * FILTER_RING_BYTES
            stages = steps if steps and resident else min(max(FILTER_RING_BYTES // stage_bytes, 3), hopper.MAX_STAGES)
            fitting = (hopper.ring_room_bytes(form, tiling, chip) - stages * stage_bytes) // hopper.stage_bytes(
                form, tiling, places
            )
            # Enough patches to keep every gathering warp busy. What shared memory is not taken stays L1, for their loads.
            patches = min(fitting, 2 + GATHERING_WARPS * 48 // places)
            if patches >= 2 and geometry.places + places < NARROW_LIMIT:
                yield Config(*vars(tiling).values(), stages, patches, resident, places, dimensions, bands, fold)  # type: ignore[call-arg]


def work(problem: Problem, config: Config, chip: Chip) -> HopperWork:
    geometry, taps = band_geometry(problem, config.shared_dimensions, config.bands), math.prod(problem.taps)
    filter_bytes = 0 if config.resident else config.filters * config.depth * problem.weight.itemsize
    loads = min(config.depth, problem.channels) * math.prod(problem.fold)
    if form_of(problem).input.along == "vectors" and not problem.fold:
        loads = loads * problem.input.itemsize // 16
    lane_bytes = abs(problem.input.strides[-1]) * problem.stride[-1] * problem.input.itemsize
    return HopperWork(
        config,
        tiles=tile_count(problem, config, ceil_div(geometry.places, config.pixels)),
        steps_per_tile=ceil_div(hopper.channel_blocks(problem, config), problem.splits) * taps,
        lookahead_steps=hopper.MAX_STAGES if config.resident else config.stages - 1,
        received_bytes=filter_bytes,
        requested_bytes=filter_bytes / config.cluster,
        gathered_places=config.patch_places * math.prod(geometry.periods) / taps,
        loads_per_place=loads,
        sectors_per_load=min(lane_bytes + 1 + (32 / geometry.width if config.bands > 1 else 0), 32),
    )


@algorithm(configs, work, lambda problem, config, chip: _packing(problem, config.fold, chip))
def gather(form: Form, config: Config, chip: Chip) -> None:
    crew = crew_for(config, STAFFING)
    bands = Bands(form, config.pixels, lambda problem: band_geometry(problem, config.shared_dimensions, config.bands))
    schedule = Schedule(form, config, bands, lambda problem: hopper.channel_blocks(problem, config))
    schedule.launch_persistent(STAFFING.threads, chip.sms)

    image = Gatherer(form, config.depth, config.patch_places, bands, crew.producer_warp, GATHERING_WARPS)
    filters = filter_loader(form, config)
    patch_ring = Ring("patches", config.patches, [image], crew.readers, writers=GATHERING_WARPS)
    filter_ring = (Resident if config.resident else Ring)("filters", config.stages, [filters], crew.readers)
    writer = hopper.writer_for(form, config, bands, crew)
    crew.start()

    with crew.producers():
        with when(crew.producer_warp < GATHERING_WARPS):
            for tile in schedule:
                for channel in tile.each_step("channel", config.depth):
                    for patch in bands.patches():
                        with patch_ring.writing() as stage:
                            image.load(stage, tile, channel, patch)

        with crew.producer(GATHERING_WARPS):
            for tile in [schedule.first()] if config.resident else schedule:
                filters_at = filters.locate(tile)
                for channel in tile.each_step("channel", config.depth):
                    for patch in bands.patches():
                        for tap, _ in bands.taps(patch):
                            with filter_ring.filling() as stage:
                                filters.load(stage, filters_at, channel, tap)
            filter_ring.drain()

    with crew.consumers():
        for tile in schedule:
            stages = {patch_ring: tile.steps * bands.patch_count, filter_ring: tile.steps * bands.tap_count}
            with crew.taking_tile(stages):
                gemm = WarpgroupGemm(form, config, crew, [patch_ring, filter_ring])
                with writer.storing(gemm.fragments, tile):
                    with crew.multiplying():
                        for _ in gemm.steps(tile.steps, terms=config.depth * math.prod(form.taps)):
                            for patch in bands.patches():
                                with gemm.reading(patch_ring) as inputs:
                                    for _, start in bands.taps(patch):
                                        with gemm.reading(filter_ring) as stage:
                                            gemm.accumulate(stage[filters], inputs[image].shifted(start))
                    gemm.finish()
        writer.finish()

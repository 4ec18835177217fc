"""Convolution with stride 1 on Hopper, from one input patch for all the taps of a filter or of a 3-D one's slice.

Tiles:    `filters` by a strip of one image, 8 pixels wide or in 1-D a run, dealt to one persistent block on each SM.
Memory:   two pipelines. A patch is `depth` channels of a strip's inputs with their halo; each tap reads it from its own
          first pixel, so a 3x3 layer loads its input about 1.3 times and not 9. A filter stage is `depth` channels of
          one tap. Filters that fit stay resident.
Barriers: each pipeline has its own producer, which fills a stage when it is empty. Consumers read it when it is full,
          and empty it one step after its last use. With a prologue, more warps transform each patch in between.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from tilewright.kernels.core.algorithm import Unsuitable, algorithm
from tilewright.kernels.proposers.fprop import Fprop
from tilewright.kernels.sm90 import common
from tilewright.kernels.sm90.cost import HopperWork
from tilewright.lang import Value, loop, when
from tilewright.problem import Problem, ceil_div
from tilewright.targets import Chip
from tilewright.targets.nvidia.tensor_map import MAX_BOX
from tilewright.tiles.core.pixels import Segments, Strips, strip_count
from tilewright.tiles.core.schedule import Schedule, Tile, tile_count
from tilewright.tiles.core.settings import SameBits
from tilewright.tiles.core.spec import PROMOTION_TERMS, KernelSpec, spec_of
from tilewright.tiles.core.tiling import HopperTiling
from tilewright.tiles.epilogue.fallback import exact_fragment
from tilewright.tiles.sm90 import patch_prologue
from tilewright.tiles.sm90.pipeline import Pipeline, ResidentPipeline, TransformPipeline
from tilewright.tiles.sm90.roles import TMA_BUDGET, RegisterBudget, roles_for
from tilewright.tiles.sm90.taps import Tap, TapRanges
from tilewright.tiles.sm90.tma_loaders import PatchLoader, Source, filter_loader, patch_layout, patch_size
from tilewright.tiles.sm90.warpgroup_gemm import WarpgroupGemm

MAX_PATCHES = 4

# What a prologue's warps lose on each patch: to its terms, or to its whole load.
PATCH_START_CYCLES, PATCH_WAIT_CYCLES = 200, 2000


@dataclass(frozen=True)
class Config(HopperTiling):
    stages: SameBits[int]
    patches: SameBits[int]
    resident: SameBits[bool]


def _budget(spec: KernelSpec) -> RegisterBudget:
    return patch_prologue.BUDGET if spec.input.prologue else TMA_BUDGET


def _fittings(problem: Problem, spec: KernelSpec, tiling: HopperTiling, chip: Chip) -> Iterator[Config]:
    patch = patch_layout(spec, tiling.pixels, tiling.depth)
    stage_bytes = common.stage_bytes(spec, tiling, tiling.filters)
    if max(patch_size(spec, tiling.pixels)) > MAX_BOX:
        return
    if spec.input.prologue and tiling.group_shape[1] > common.MAX_COLUMNS:
        return
    if common.consumer_registers(spec, tiling) > _budget(spec).consumer_registers:
        return
    # Light steps go through a patch before the next can arrive, unless there are more than two.
    least = 2 if stage_bytes * 4 > patch.aligned_bytes / 2 else 3

    def stages_in(patches: int, room: int) -> int:
        return (room - patches * patch.aligned_bytes) // stage_bytes

    # A prologue holds a patch of its own.
    for patches in (least, least + 1) if spec.input.prologue else (least,):
        for stored, stages in common.store_variants(spec, tiling, chip, partial(stages_in, patches)):
            yield Config(**vars(stored), stages=stages, patches=patches, resident=False)
    if steps := common.resident_steps(problem, tiling, math.prod(problem.taps), chip):

        def patches_in(room: int) -> int:
            return min((room - steps * stage_bytes) // patch.aligned_bytes, MAX_PATCHES)

        for stored, count in common.store_variants(spec, tiling, chip, patches_in, least=2):
            yield Config(**vars(stored), stages=steps, patches=count, resident=True)


def configs(problem: Problem, chip: Chip) -> Iterator[Config]:
    spec = common.check_supported(problem, chip)
    if set(problem.stride[-2:]) != {1}:
        raise Unsuitable("it takes only convolutions with stride 1 within an image")
    if problem.prologue and problem.splits > 1:
        raise Unsuitable("an input that is small enough for split-K takes its prologue as a pass")
    common.check_tma_reads_input(problem)
    for depth in common.step_depths(problem, most=spec.input.block):
        patch_terms = math.prod(problem.taps[-2:]) * depth
        if patch_terms <= PROMOTION_TERMS and ceil_div(problem.channels, depth) >= problem.splits:
            for tiling in common.tilings(problem, spec, depth, chip, ("none", "filters"), True):
                yield from _fittings(problem, spec, tiling, chip)


def _prologue_cycles(problem: Problem, config: Config, patch_bytes: int) -> float:
    """For one patch. With only two, its load cannot start until the one before is being read."""
    if not problem.prologue:
        return 0
    waiting = PATCH_WAIT_CYCLES if config.patches == 2 else PATCH_START_CYCLES
    return waiting + patch_prologue.patch_cycles(problem.prologue, patch_bytes)


def work(problem: Problem, config: Config, chip: Chip) -> HopperWork:
    patch_taps = math.prod(problem.taps[-2:])
    patch_bytes = (patch := patch_layout(spec_of(problem), config.pixels, config.depth)).bytes / patch_taps
    filter_bytes = 0 if config.resident else config.filters * config.depth * problem.weight.itemsize
    return HopperWork(
        config,
        tiles=tile_count(problem, config, strip_count(problem, config.pixels)),
        steps_per_tile=ceil_div(common.channel_blocks(problem, config), problem.splits) * math.prod(problem.taps),
        lookahead_steps=(config.patches - 1) * patch_taps if config.resident else config.stages - 1,
        requested_bytes=patch_bytes + filter_bytes / config.cluster,
        tma_rows=(patch_bytes + filter_bytes / config.cluster) / (config.depth * problem.input.itemsize),
        prologue_cycles=_prologue_cycles(problem, config, patch.bytes) / patch_taps,
        prologue_bytes=2 * patch_bytes if problem.prologue else 0,
    )


FPROP = Fprop(
    common.packing,
    adds_zero_terms=common.reads_next_group,
    moment_slots=common.strip_moment_slots,
    loads_prologue=patch_prologue.takes,
    has_two_stages=common.has_two_stages,
)


@algorithm(configs, work, FPROP)
def halo(spec: KernelSpec, config: Config, chip: Chip) -> None:
    roles = roles_for(config, _budget(spec))
    strips = Strips(spec.window, config.pixels) if spec.rank > 1 else Segments(config.pixels)
    schedule = Schedule(spec, config, strips, lambda problem: common.channel_blocks(problem, config))
    schedule.launch_persistent(roles.threads, chip.sms)
    *slices, rows, columns = spec.window.taps if spec.rank > 1 else (*spec.window.taps, 1)
    slice_taps = TapRanges(tuple((0, count) for count in slices))

    image, filters = PatchLoader(spec, config.depth, strips), filter_loader(spec, config)
    ring = "patches", config.patches, [image], roles.readers
    patch_pipeline = TransformPipeline(*ring, patch_prologue.WARPS) if spec.input.prologue else Pipeline(*ring)
    filter_pipeline = (ResidentPipeline if config.resident else Pipeline)(
        "filters", config.stages, [filters], roles.readers
    )
    slots = partial(common.strip_moment_slots, tiling=config, chip=chip)
    writer = common.writer_for(spec, config, strips, roles, slots)
    roles.start()

    def each_patch() -> Iterator[tuple[Tile, Source, Value, Tap]]:
        for tile in schedule:
            patch_at = image.locate(tile)
            for channel in tile.each_step("channel", config.depth):
                for slice_tap in slice_taps:
                    yield tile, patch_at, channel, slice_tap

    with roles.producers():
        with roles.producer(0):
            for tile, patch_at, channel, slice_tap in each_patch():
                with patch_pipeline.producer_acquire() as stage:
                    image.load(stage, patch_at, channel + tile.first_channel, slice_tap)

        with roles.producer(1):
            for tile in [schedule.first()] if config.resident else schedule:
                filters_at = filters.locate(tile)
                for channel in tile.each_step("channel", config.depth):
                    for tap in TapRanges(tuple((0, count) for count in spec.window.taps[::-1])):
                        with filter_pipeline.producer_acquire() as stage:
                            filters.load(stage, filters_at, channel, tap)
            filter_pipeline.drain()

        if isinstance(patch_pipeline, TransformPipeline):
            with when(roles.producer_warp >= patch_prologue.FIRST_WARP):
                prologue = patch_prologue.PatchPrologue(spec.input, roles, patch_pipeline, image)
                for _, patch_at, channel, slice_tap in each_patch():
                    prologue.apply(patch_at, channel, slice_tap)

    with roles.consumers():
        for tile in schedule:
            patches = tile.steps * slice_taps.count()
            with roles.taking_tile({patch_pipeline: patches, filter_pipeline: patches * (rows * columns)}):
                gemm = WarpgroupGemm(spec.product, config, roles, [patch_pipeline, filter_pipeline])
                with writer.storing(gemm.fragments, tile) as prefetch_residual:
                    with roles.multiplying():
                        for _ in gemm.steps(patches, config.depth * rows * columns, halfway=prefetch_residual):
                            with gemm.consumer_wait(patch_pipeline) as patch:
                                for row in loop(0, rows, name="tap_row"):
                                    for column in range(columns):
                                        view = patch[image].shifted(image.tap_offset(row, column))
                                        with gemm.consumer_wait(filter_pipeline) as stage:
                                            gemm.accumulate(stage[filters], view)
                    gemm.finish()
                    exact_fragment(spec.fallback, gemm.accumulators, strips, tile)
        writer.finish()

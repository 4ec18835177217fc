"""Convolution with three rows of taps on Hopper, by Winograd's F(2,3) down the rows: two thirds of `halo`'s products.

Tiles:    `filters` by a strip of one image, 8 pixels wide, as in `halo`. Its rows go in pairs.
Memory:   two pipelines, as in `halo`. A tile goes through all its channels twice: for the inner products of each pair,
          and then for the outer (tiles/sm90/winograd_gemm.py). A pass has transformed the filters.
Barriers: six more warps transform each patch, once it is full and before the consumers read it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from tilewright.kernels.core.algorithm import Unsuitable, algorithm
from tilewright.kernels.passes import transform_filters
from tilewright.kernels.passes.transform_filters import TAPS
from tilewright.kernels.proposers.fprop import Fprop, always
from tilewright.kernels.sm90 import common
from tilewright.kernels.sm90.cost import WinogradWork
from tilewright.lang import Value, loop, when
from tilewright.problem import Problem
from tilewright.targets import Chip
from tilewright.targets.nvidia import wgmma
from tilewright.tiles.core.pixels import STRIP_WIDTH, Strips, strip_count
from tilewright.tiles.core.schedule import Schedule, Tile, tile_count
from tilewright.tiles.core.settings import SameBits
from tilewright.tiles.core.spec import PROMOTION_TERMS, KernelSpec, spec_of
from tilewright.tiles.core.tiling import HopperTiling
from tilewright.tiles.epilogue.fallback import Reach, exact_fragment
from tilewright.tiles.sm90 import patch_transform
from tilewright.tiles.sm90.patch_prologue import FIRST_WARP, WARPS
from tilewright.tiles.sm90.patch_transform import BUDGET, PatchTransform
from tilewright.tiles.sm90.pipeline import Pipeline, TransformPipeline
from tilewright.tiles.sm90.roles import roles_for
from tilewright.tiles.sm90.taps import Tap, TapRanges
from tilewright.tiles.sm90.tma_loaders import PatchLoader, filter_loader, patch_layout
from tilewright.tiles.sm90.winograd_gemm import WinogradGemm

ROUNDS = SIDES = 2

# Shared memory sets the pace, so smaller tiles and steps gain nothing over `halo`.
DEPTH = 64
SHAPES: list[common.Shape] = [(128, pixels, "filters", False) for pixels in (192, 224, 256)]

# What the screen for NaN adds, where threads store.
_SCREEN_REGISTERS = 16


@dataclass(frozen=True)
class Config(HopperTiling):
    stages: SameBits[int]
    patches: SameBits[int]


def _untransformed(spec: KernelSpec) -> KernelSpec:
    """A patch has the rows that the layer's own taps reach, whatever has become of the filters."""
    *slices, _, columns = spec.window.taps
    return replace(spec, input=replace(spec.input, window=replace(spec.window, taps=(*slices, TAPS, columns))))


def _fittings(spec: KernelSpec, tiling: HopperTiling, chip: Chip) -> Iterator[Config]:
    patch, stage_bytes = patch_layout(spec, tiling.pixels, DEPTH), common.stage_bytes(spec, tiling, tiling.filters)
    registers = common.consumer_registers(spec, tiling) + (0 if tiling.store_passes else _SCREEN_REGISTERS)

    def stages_in(patches: int, room: int) -> int:
        return (room - patches * patch.aligned_bytes) // stage_bytes

    for patches in (2, 3) if registers <= BUDGET.consumer_registers else ():
        for stored, stages in common.store_variants(spec, tiling, chip, partial(stages_in, patches), least=4):
            yield Config(**vars(stored), stages=stages, patches=patches)


def configs(problem: Problem, chip: Chip) -> Iterator[Config]:
    if not problem.allows_winograd:
        raise Unsuitable("it needs winograd=True, 16 bits, one group, a stride of 1 and three adjacent rows of taps")
    spec = common.check_supported(problem, chip)
    if problem.splits > 1 or spec.product.long_sum:
        raise Unsuitable(f"it takes no split sums, and none of more than {PROMOTION_TERMS} terms")
    if problem.filters <= wgmma.ROWS or not patch_transform.takes(
        STRIP_WIDTH + problem.reach[-1], DEPTH * spec.itemsize
    ):
        raise Unsuitable(f"it needs more than {wgmma.ROWS} filters, which span 1, 3 or 5 columns")
    common.check_tma_reads_input(problem)
    if (spec.input.block or DEPTH) >= DEPTH:
        for tiling in common.tilings(problem, spec, DEPTH, chip, ("none", "filters"), True, lambda filters: SHAPES):
            yield from _fittings(spec, tiling, chip)


def work(problem: Problem, config: Config, chip: Chip) -> WinogradWork:
    patch_steps = SIDES * problem.taps[-1]
    patch_bytes = patch_layout(_untransformed(spec_of(problem)), config.pixels, DEPTH).bytes / patch_steps
    return WinogradWork(
        config,
        tiles=tile_count(problem, config, strip_count(problem, config.pixels)),
        steps_per_tile=common.channel_blocks(problem, config) * math.prod(problem.taps),
        lookahead_steps=config.stages - 1,
        requested_bytes=patch_bytes + config.filters * DEPTH * problem.weight.itemsize / config.cluster,
        patch_bytes=patch_bytes,
        patches=config.patches,
    )


FPROP = Fprop(
    transform_filters.packing,
    packing_step=transform_filters.step,
    adds_zero_terms=always,
    moment_slots=common.strip_moment_slots,
    has_two_stages=lambda problem: not problem.epilogue.sums_channels,
)


@algorithm(configs, work, FPROP)
def winograd(spec: KernelSpec, config: Config, chip: Chip) -> None:
    roles, strips = roles_for(config, BUDGET), Strips(spec.window, config.pixels)
    schedule = Schedule(spec, config, strips, lambda problem: common.channel_blocks(problem, config))
    schedule.launch_persistent(roles.threads, chip.sms)
    *slices, _, columns = spec.window.taps
    slice_taps = TapRanges(tuple((0, count) for count in slices))

    image, filters = PatchLoader(_untransformed(spec), config.depth, strips), filter_loader(spec, config)
    patch_pipeline = TransformPipeline("patches", config.patches, [image], roles.readers, WARPS)
    filter_pipeline = Pipeline("filters", config.stages, [filters], roles.readers)
    slots = partial(common.strip_moment_slots, tiling=config, chip=chip)
    writer = common.writer_for(spec, config, strips, roles, slots)
    roles.start()

    def each_patch(tile: Tile) -> Iterator[tuple[Value, Tap]]:
        for channel in tile.each_step("channel", config.depth):
            for slice_tap in slice_taps:
                yield channel, slice_tap

    with roles.producers():
        with roles.producer(0):
            for tile in schedule:
                patch_at = image.locate(tile)
                for _ in loop(0, ROUNDS, name="round"):
                    for channel, slice_tap in each_patch(tile):
                        with patch_pipeline.producer_acquire() as stage:
                            image.load(stage, patch_at, channel, slice_tap)

        with roles.producer(1):
            for tile in schedule:
                filters_at = filters.locate(tile)
                for round in loop(0, ROUNDS, name="round"):
                    for channel, slice_tap in each_patch(tile):
                        for side, column in TapRanges(((0, SIDES), (0, columns))):
                            with filter_pipeline.producer_acquire() as stage:
                                filters.load(stage, filters_at, channel, [column, SIDES * round + side, *slice_tap])
            filter_pipeline.drain()

        with when(roles.producer_warp >= FIRST_WARP):
            transform = PatchTransform(spec.input.type, roles, patch_pipeline, image)
            for tile in schedule:
                for apply in (transform.inner, transform.outer):
                    for _ in each_patch(tile):
                        apply()
                    transform.end_round()

    def multiply(gemm: WinogradGemm, patches: Value, first_row: int) -> None:
        """One round. Each pair has its two operands in the patch's rows from `first_row` on."""
        for _ in loop(0, patches, name="step"):
            with gemm.consumer_wait(patch_pipeline) as patch:
                for column in range(columns):
                    for side in range(SIDES):
                        view = patch[image].shifted(image.tap_offset(first_row + side, column))
                        with gemm.consumer_wait(filter_pipeline) as stage:
                            gemm.accumulate(side, stage[filters], view)

    with roles.consumers():
        for tile in schedule:
            patches = tile.steps * slice_taps.count()
            with roles.taking_tile(
                {patch_pipeline: ROUNDS * patches, filter_pipeline: patches * (ROUNDS * SIDES * columns)}
            ):
                gemm = WinogradGemm(spec.product, config.pixels, roles, [patch_pipeline, filter_pipeline])
                with writer.storing(gemm.fragments, tile) as prefetch_residual:
                    with roles.multiplying():
                        multiply(gemm, patches, first_row=1)
                        if prefetch_residual:
                            prefetch_residual()
                        gemm.mix()
                        multiply(gemm, patches, first_row=0)
                    gemm.finish()
                    exact_fragment(spec.fallback, gemm.accumulators, strips, tile, Reach())
        writer.finish()

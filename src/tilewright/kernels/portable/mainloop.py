"""Implicit GEMM for any chip and any problem, on whichever warp-level instruction the chip has for the type.

Tiles:    `filters` by a run of `pixels` consecutive output pixels, one for each block. Each warp sums a rectangle.
Memory:   a ring of buffers, each with `depth` terms of both operands. While one is multiplied, later steps' operands
          are on their way to the others: through registers, or past them where the chip and the layout allow. With
          `patch_places`, the ring has only the filters, and one patch of input serves all taps. The epilogue then
          reuses the memory.
Barriers: one for the whole block in each step, which both publishes the new buffer and frees the old.

In `portable` every warp both loads and multiplies. In `specialised` those are the jobs of different warps.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from tilewright.kernels.core.algorithm import Unsuitable, algorithm
from tilewright.kernels.portable.block import Block, moment_slots
from tilewright.kernels.portable.configs import configs, gains_from_copy, packing, work
from tilewright.kernels.portable.resources import prefetches
from tilewright.kernels.portable.settings import Config, has_fp16_sums
from tilewright.kernels.proposers.copied import Copied
from tilewright.kernels.proposers.fprop import Fprop
from tilewright.kernels.proposers.wgrad import Wgrad
from tilewright.lang import (
    Variable,
    loop,
    otherwise,
    select,
    sync_block,
    when,
)
from tilewright.problem import Problem, as_gemm
from tilewright.targets import Chip
from tilewright.targets.capabilities import follow_previous_kernel
from tilewright.targets.nvidia.async_copy import commit_copies, wait_for_groups
from tilewright.tiles.core.spec import KernelSpec
from tilewright.tiles.epilogue.fallback import Reach, exact_fragment
from tilewright.tiles.warp.warp_gemm import PrefetchingWarpGemm, WarpGemm

FPROP = Fprop(packing, may_overflow=has_fp16_sums, moment_slots=moment_slots)


@algorithm(configs, work, Copied(FPROP, gains_from_copy), Wgrad(as_gemm))
def portable(spec: KernelSpec, config: Config, chip: Chip) -> None:
    block = Block(spec, config, chip, config.warps)
    gemm, writer = block.summing(PrefetchingWarpGemm if prefetches(spec, config, chip) else WarpGemm, block.warp)
    filters, pixels = block.feeds(gemm)
    stages, has_cp_async = block.memory.stages, block.memory.has_cp_async

    def finish_loading() -> None:
        pixels.finish()
        filters.finish()
        if has_cp_async:
            commit_copies()

    def publish(pending_steps: int) -> None:
        if has_cp_async:
            wait_for_groups(pending_steps)
        sync_block()

    follow_previous_kernel(chip)
    with writer.storing(gemm.fragments, block.tile):
        for stage in range(stages - 1):
            filters.preload(stage)
            pixels.preload(stage)
            finish_loading()
        current, freed = Variable("current", block.buffer(0)), Variable("freed", last := block.buffer(stages - 1))
        for load in gemm.steps(block.tile.steps):
            for _ in pixels.steps(load):
                publish(pending_steps=stages - 2)
                starts = [partial(feed.start, freed) for feed in (pixels, filters)]
                gemm.accumulate(filters.tile(current), pixels.tile(current), meanwhile=starts)
                finish_loading()
                freed.set(current)
                current.set(select(current == last, block.buffer(0), current + block.memory.stage_bytes))
        publish(pending_steps=0)
        # Any fp16 sum may overflow by itself, so no other tells for it.
        reach = Reach() if has_fp16_sums(config) else None
        exact_fragment(spec.fallback, gemm.fragments[0], block.runs, block.tile, reach)


def _specialised_configs(problem: Problem, chip: Chip) -> Iterator[Config]:
    if chip.vendor != "vortex":
        raise Unsuitable("it is for Vortex, whose operands and sums leave no register for a load to wait in")
    return configs(problem, chip)


@algorithm(_specialised_configs, work, FPROP, Wgrad(as_gemm))
def specialised(spec: KernelSpec, config: Config, chip: Chip) -> None:
    block = Block(spec, config, chip, 2 * config.warps)
    with when(block.warp < config.warps):
        filters, pixels = block.ring_feeds()
        for step in loop(0, block.tile.steps, name="step"):
            buffer = block.buffer(step & 1)
            pixels.start(buffer)
            filters.start(buffer)
            pixels.finish()
            filters.finish()
            sync_block()
        sync_block()
    with otherwise():
        gemm, writer = block.summing(WarpGemm, block.warp - config.warps)
        with writer.storing(gemm.fragments, block.tile):
            for step in gemm.steps(block.tile.steps):
                sync_block()
                filter_tile, pixel_tile = block.tiles_in(block.buffer(step & 1))
                gemm.accumulate(filter_tile, pixel_tile, meanwhile=())
            sync_block()
            exact_fragment(spec.fallback, gemm.fragments[0], block.runs, block.tile)

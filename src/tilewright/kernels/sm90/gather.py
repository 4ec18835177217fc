"""Convolution on Hopper for any strides and padding mode, channels-first included, with no transposing pass.

Tiles:    `filters` by a run of `pixels` places in the image's bands (tiles/sm90/bands.py), dealt to persistent blocks.
Memory:   two pipelines. Seven warps gather patches of `depth` channels with ordinary loads, transposing as they store.
          TMA loads the filters, `depth` channels of one tap a stage. A thin input has some of its taps folded into
          its channels, so that steps are not mostly zeros.
Barriers: a patch is full when all seven warps have fenced their stores and arrived. The rest is as in halo.py.
"""

from __future__ import annotations

import math

from tilewright.kernels.core.algorithm import algorithm
from tilewright.kernels.proposers.fprop import Fprop
from tilewright.kernels.sm90 import common
from tilewright.kernels.sm90.gather_configs import (
    GATHERING_WARPS,
    Config,
    configs,
    packing,
    register_budget,
    rounds_taps_up,
    runs_of,
    skips_rows,
    work,
)
from tilewright.lang import Int, when
from tilewright.problem import Problem
from tilewright.targets import Chip
from tilewright.tiles.core.schedule import Schedule, Tile
from tilewright.tiles.core.smem_layouts import KMajor
from tilewright.tiles.core.spec import KernelSpec
from tilewright.tiles.core.window import Window
from tilewright.tiles.epilogue.fallback import exact_fragment
from tilewright.tiles.sm90.bands import Bands
from tilewright.tiles.sm90.gatherer import Gatherer
from tilewright.tiles.sm90.pipeline import Pipeline, ResidentPipeline
from tilewright.tiles.sm90.roles import roles_for
from tilewright.tiles.sm90.taps import LiveTaps, TapRanges, skips_terms
from tilewright.tiles.sm90.tma_loaders import filter_loader
from tilewright.tiles.sm90.warpgroup_gemm import WarpgroupGemm


def _skips_terms(problem: Problem, config: Config) -> bool:
    return skips_rows(problem, config) and skips_terms(problem)


@algorithm(configs, work, Fprop(packing, adds_zero_terms=rounds_taps_up, skips_terms=_skips_terms))
def gather(spec: KernelSpec, config: Config, chip: Chip) -> None:
    budget = register_budget(spec, config)
    roles = roles_for(config, budget)
    bands = Bands(spec.window, config.pixels, config.geometry)
    schedule = Schedule(spec, config, bands, lambda problem: common.channel_blocks(problem, config))
    schedule.launch_persistent(budget.threads, chip.sms)

    layout = KMajor(config.patch_places, config.depth, spec.itemsize)
    runs = config.run, runs_of(spec, config, config.run)
    image = Gatherer(spec.input, spec.product.is_tf32, layout, bands, *runs, roles.producer_warp, GATHERING_WARPS)
    filters = filter_loader(spec, config)
    patch_pipeline = Pipeline("patches", config.patches, [image], roles.readers, writers=GATHERING_WARPS)
    filter_pipeline = (ResidentPipeline if config.resident else Pipeline)(
        "filters", config.stages, [filters], roles.readers
    )
    writer = common.writer_for(spec, config, bands, roles)
    live_taps = LiveTaps(config, Window(spec.window), bands)
    step_terms = config.depth * math.prod(spec.window.taps)
    roles.start()

    def patches_of(tile: Tile) -> tuple[TapRanges, Int]:
        return bands.patches(live_taps.rows(tile) if skips_rows(spec.window, config) else None)

    with roles.producers():
        with when(roles.producer_warp < GATHERING_WARPS):
            for tile in schedule:
                patches, _ = patches_of(tile)
                for channel in tile.each_step("channel", config.depth):
                    for patch in patches:
                        with patch_pipeline.writer_acquire() as stage:
                            image.load(stage, tile, channel, patch)

        with roles.producer(GATHERING_WARPS):
            for tile in [schedule.first()] if config.resident else schedule:
                filters_at, (patches, _) = filters.locate(tile), patches_of(tile)
                for channel in tile.each_step("channel", config.depth):
                    for patch in patches:
                        for tap, _ in bands.taps(patch):
                            with filter_pipeline.producer_acquire() as stage:
                                filters.load(stage, filters_at, channel, tap)
            filter_pipeline.drain()

    with roles.consumers():
        for tile in schedule:
            patches, taps = patches_of(tile)
            with roles.taking_tile({patch_pipeline: tile.steps * patches.count(), filter_pipeline: tile.steps * taps}):
                gemm = WarpgroupGemm(spec.product, config, roles, [patch_pipeline, filter_pipeline])
                with writer.storing(gemm.fragments, tile) as prefetch_residual:
                    with roles.multiplying():
                        for _ in gemm.steps(tile.steps, step_terms, halfway=prefetch_residual):
                            for patch in patches:
                                with gemm.consumer_wait(patch_pipeline) as inputs:
                                    for _, start in bands.taps(patch):
                                        with gemm.consumer_wait(filter_pipeline) as stage:
                                            gemm.accumulate(stage[filters], inputs[image].shifted(start))
                    gemm.finish()
                    exact_fragment(spec.fallback, gemm.accumulators, bands, tile)
        writer.finish()

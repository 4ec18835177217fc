"""Convolution on Hopper for any strides and padding mode, channels-first included, with no transposing pass.

Tiles:    `filters` by a run of `pixels` places in the image's bands (tiles/sm90/bands.py), dealt to persistent blocks.
Memory:   two rings. Seven warps gather patches of `depth` channels with ordinary loads, transposing as they store. TMA
          loads the filters, `depth` channels of one tap a stage. A thin input has some of its taps folded into its
          channels, so that steps are not mostly zeros.
Barriers: a patch is full when all seven warps have fenced their stores and arrived. The rest is as in halo.py.
"""

from __future__ import annotations

import math

from tilewright.kernels.algorithm import algorithm
from tilewright.kernels.sm90 import common
from tilewright.kernels.sm90.gather_configs import (
    GATHERING_WARPS,
    Config,
    configs,
    packing,
    rounds_taps_up,
    runs_of,
    skips_rows,
    staffing_of,
    work,
)
from tilewright.lang import Int, when
from tilewright.targets import Chip
from tilewright.tiles.core.form import Form
from tilewright.tiles.core.schedule import Schedule, Tile
from tilewright.tiles.core.smem_layouts import DepthMajor
from tilewright.tiles.core.window import Window
from tilewright.tiles.epilogue.fallback import exact_fragment
from tilewright.tiles.sm90.bands import Bands
from tilewright.tiles.sm90.gatherer import Gatherer
from tilewright.tiles.sm90.pipeline import Resident, Ring
from tilewright.tiles.sm90.roles import crew_for
from tilewright.tiles.sm90.taps import LiveTaps, TapRanges
from tilewright.tiles.sm90.tma_loaders import filter_loader
from tilewright.tiles.sm90.warpgroup_gemm import WarpgroupGemm


@algorithm(configs, work, packing, adds_zero_terms=rounds_taps_up, skips_padding=skips_rows)
def gather(form: Form, config: Config, chip: Chip) -> None:
    staffing = staffing_of(form, config)
    crew = crew_for(config, staffing)
    bands = Bands(form, config.pixels, config.geometry)
    schedule = Schedule(form, config, bands, lambda problem: common.channel_blocks(problem, config))
    schedule.launch_persistent(staffing.threads, chip.sms)

    layout = DepthMajor(config.patch_places, config.depth, form.itemsize)
    image = Gatherer(
        form, layout, bands, config.run, runs_of(form, config, config.run), crew.producer_warp, GATHERING_WARPS
    )
    filters = filter_loader(form, config)
    patch_ring = Ring("patches", config.patches, [image], crew.readers, writers=GATHERING_WARPS)
    filter_ring = (Resident if config.resident else Ring)("filters", config.stages, [filters], crew.readers)
    writer = common.writer_for(form, config, bands, crew)
    live_taps = LiveTaps(form, config, Window(form), bands)
    crew.start()

    def patches_of(tile: Tile) -> tuple[TapRanges, Int]:
        return bands.patches(live_taps.rows(tile) if skips_rows(form, config) else None)

    with crew.producers():
        with when(crew.producer_warp < GATHERING_WARPS):
            for tile in schedule:
                patches, _ = patches_of(tile)
                for channel in tile.each_step("channel", config.depth):
                    for patch in patches:
                        with patch_ring.writing() as stage:
                            image.load(stage, tile, channel, patch)

        with crew.producer(GATHERING_WARPS):
            for tile in [schedule.first()] if config.resident else schedule:
                filters_at, (patches, _) = filters.locate(tile), patches_of(tile)
                for channel in tile.each_step("channel", config.depth):
                    for patch in patches:
                        for tap, _ in bands.taps(patch):
                            with filter_ring.filling() as stage:
                                filters.load(stage, filters_at, channel, tap)
            filter_ring.drain()

    with crew.consumers():
        for tile in schedule:
            patches, taps = patches_of(tile)
            with crew.taking_tile({patch_ring: tile.steps * patches.count(), filter_ring: tile.steps * taps}):
                gemm = WarpgroupGemm(form, config, crew, [patch_ring, filter_ring])
                with writer.storing(gemm.fragments, tile):
                    with crew.multiplying():
                        for _ in gemm.steps(tile.steps, terms=config.depth * math.prod(form.taps)):
                            for patch in patches:
                                with gemm.reading(patch_ring) as inputs:
                                    for _, start in bands.taps(patch):
                                        with gemm.reading(filter_ring) as stage:
                                            gemm.accumulate(stage[filters], inputs[image].shifted(start))
                    gemm.finish()
                    exact_fragment(form, gemm.accumulators, bands, tile)
        writer.finish()

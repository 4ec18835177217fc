"""Implicit GEMM on Hopper, for any filter, stride and dilation. A matrix product is the case with no taps.

Tiles:    `filters` by a run of `pixels` consecutive output pixels, dealt to one persistent block on each SM.
Memory:   one ring. A stage holds `depth` channels of one tap, for the tile's filters and for its pixels. TMA gathers
          the pixels in its im2col mode, so each input is loaded once for each tap.
Barriers: the producer fills a stage when it is empty. Consumers read it when it is full, and empty it one step later.
          The producer runs on into the next tile while they store this one.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilewright.kernels import hopper
from tilewright.kernels.algorithm import Work, algorithm
from tilewright.lang import loop, parameter
from tilewright.problem import Problem, ceil_div
from tilewright.targets import Chip
from tilewright.targets.nvidia.tensor_map import IM2COL_BITS, MAX_TRAVERSAL_STRIDE
from tilewright.tiles.crew import THREADS, crew_for
from tilewright.tiles.epilogue import Epilogue, TmaWriter
from tilewright.tiles.form import Form, Tiling
from tilewright.tiles.layouts import RowMajor
from tilewright.tiles.loaders import filter_loader, im2col_corners, run_loader
from tilewright.tiles.pixels import Runs
from tilewright.tiles.ring import Ring
from tilewright.tiles.schedule import Schedule, cluster_tiles
from tilewright.tiles.taps import LiveTaps
from tilewright.tiles.warpgroup_gemm import WarpgroupGemm
from tilewright.tiles.window import Window


@dataclass(frozen=True)
class Config(Tiling):
    stages: int


def _check_window(problem: Problem) -> None:
    bits = IM2COL_BITS[problem.rank]
    lower, upper = im2col_corners(problem)
    if max(problem.stride) > MAX_TRAVERSAL_STRIDE:
        raise NotImplementedError(f"strides over {MAX_TRAVERSAL_STRIDE} have no GPU kernel yet: got {problem.stride}")
    if (
        any(corner not in range(-(1 << bits - 1), 1 << bits - 1) for corner in lower + upper)
        or max(problem.reach) >> bits
    ):
        raise NotImplementedError(
            f"a window that TMA cannot express has no GPU kernel yet: padding {problem.padding} with "
            f"{problem.taps} taps and dilation {problem.dilation} reaches more than {1 << bits - 1} past an edge"
        )


def configs(problem: Problem, chip: Chip) -> Iterator[Config]:
    hopper.check_supported(problem, chip)
    if problem.rank:
        _check_window(problem)
    form = Form.of(problem)
    for tiling in hopper.tilings(problem, form, ("none", "filters", "pixels")):
        if form.input_transposed and tiling.pixels % RowMajor.PANEL_ROWS:
            continue
        stage_bytes = (tiling.filters + tiling.pixels) * tiling.depth * form.type.bytes
        stage_bytes += -stage_bytes % 1024
        last = 2
        for passes in (1, 2, 4):
            split = replace(tiling, store_passes=passes)
            stages = min(hopper.ring_room_bytes(form, split, chip) // stage_bytes, hopper.MAX_STAGES)
            if stages > last and last < 6:
                last = stages
                yield Config(**vars(split), stages=stages)


def work(problem: Problem, config: Config) -> Work:
    row_bytes = config.depth * problem.input.itemsize
    requested_rows = config.filters / config.blocks_sharing_filters + config.pixels / config.blocks_sharing_pixels
    return Work(
        config,
        tiles=math.prod(cluster_tiles(problem, config, Runs(config.pixels).count(problem))) * config.cluster,
        steps_per_tile=ceil_div(problem.channels, config.depth) * math.prod(problem.taps),
        lookahead_steps=config.stages - 1,
        received_bytes=(config.filters + config.pixels) * row_bytes,
        requested_bytes=requested_rows * row_bytes,
    )


@algorithm(configs, work, hopper.tma_reads)
def im2col(form: Form, config: Config, chip: Chip) -> None:
    crew = crew_for(config)
    runs = Runs(config.pixels)
    schedule = Schedule(config, runs, THREADS, chip)
    window = Window(form.rank)
    live_taps = LiveTaps(form, config, window)
    channel_blocks = parameter("channel_blocks", lambda problem: ceil_div(problem.channels, config.depth))

    filters, pixels = filter_loader(form, config), run_loader(form, config, window)
    ring = Ring("operands", config.stages, [filters, pixels], crew.readers)
    epilogue, writer = Epilogue(form), TmaWriter(form, config, runs, crew)
    crew.start()

    with crew.producers(), crew.producer(0):
        for tile in schedule:
            filters_at, pixels_at, taps = filters.locate(tile), pixels.locate(tile), live_taps.of(tile)
            for channel in loop(0, channel_blocks * config.depth, config.depth, "channel"):
                for tap in taps:
                    with ring.filling() as stage:
                        filters.load(stage, filters_at, channel, tap)
                        pixels.load(stage, pixels_at, channel, tap)
        ring.drain()

    with crew.consumers():
        for tile in schedule:
            steps = channel_blocks * live_taps.of(tile).count()
            with crew.taking_tile({ring: steps}):
                gemm = WarpgroupGemm(form, config, crew, [ring])
                outputs = epilogue.outputs(gemm.fragment, tile)
                with crew.multiplying():
                    for _ in gemm.steps(steps, terms=config.depth):
                        with gemm.reading(ring) as stage:
                            gemm.accumulate(stage[filters], stage[pixels])
                gemm.finish()
                writer.write(outputs, tile)
        writer.wait()

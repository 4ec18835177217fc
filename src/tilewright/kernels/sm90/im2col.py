"""Implicit GEMM on Hopper, for any filter, stride and dilation. A matrix product is the case with no taps.

Tiles:    `filters` by a run of `pixels` consecutive output pixels, dealt to one persistent block on each SM.
Memory:   one pipeline. A stage holds `depth` channels of one tap, for the tile's filters and for its pixels. TMA
          gathers the pixels in its im2col mode, so each input is loaded once for each tap.
Barriers: the producer fills a stage when it is empty. Consumers read it when it is full, and empty it one step later.
          The producer runs on into the next tile while they store this one.

A weight gradient is a product of two transposed matrices, one of which TMA gathers from the layer's input. The
producers' other warps may read the stages too, and sum the bias's gradient.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from tilewright.kernels.core.algorithm import Unsuitable, algorithm
from tilewright.kernels.proposers.fprop import Fprop
from tilewright.kernels.proposers.phased import Phased
from tilewright.kernels.proposers.wgrad import Wgrad, WgradBySample, WgradInChunks
from tilewright.kernels.sm90 import common
from tilewright.kernels.sm90.cost import HopperWork
from tilewright.lang import when
from tilewright.problem import Problem, WgradGemm, as_gemm, ceil_div, rewrites
from tilewright.targets import Chip
from tilewright.targets.nvidia import wgmma
from tilewright.targets.nvidia.swizzle import SPANS_BYTES
from tilewright.targets.nvidia.tensor_map import IM2COL_BITS, MAX_TRAVERSAL_STRIDE
from tilewright.tiles.core.pixels import LinearPixels
from tilewright.tiles.core.schedule import Schedule, tile_count
from tilewright.tiles.core.settings import SameBits
from tilewright.tiles.core.spec import KernelSpec, spec_of
from tilewright.tiles.core.tensor_maps import can_describe
from tilewright.tiles.core.tiling import HopperTiling
from tilewright.tiles.core.window import Window
from tilewright.tiles.epilogue.fallback import exact_fragment
from tilewright.tiles.epilogue.moments import Slots, linear_set_tiles
from tilewright.tiles.sm90.bias_summer import SUMMING_BUDGET, SUMMING_WARPS, BiasSummer, sharers
from tilewright.tiles.sm90.pipeline import Pipeline
from tilewright.tiles.sm90.roles import TMA_BUDGET, roles_for
from tilewright.tiles.sm90.taps import LiveTaps, mean_live_taps, skips_terms
from tilewright.tiles.sm90.tma_loaders import filter_loader, im2col_corners, run_loader
from tilewright.tiles.sm90.warpgroup_gemm import WarpgroupGemm


@dataclass(frozen=True)
class Config(HopperTiling):
    stages: SameBits[int]


def _check_window(problem: Problem) -> None:
    bits, (lower, upper) = IM2COL_BITS[problem.rank], im2col_corners(problem)
    limit = 1 << bits - 1
    if problem.input.block:
        raise Unsuitable("TMA's walk over the pixels cannot pass over blocks of channels")
    if max(problem.stride) > MAX_TRAVERSAL_STRIDE:
        raise Unsuitable(f"TMA takes strides up to {MAX_TRAVERSAL_STRIDE}, not {problem.stride}")
    if not all(-limit <= corner < limit for corner in lower + upper) or max(problem.reach) >> bits:
        raise Unsuitable(f"TMA cannot start or end a window more than {limit} from the input's edge")


def _check_gradient(layer: Problem, panel_rows: int) -> None:
    spec = spec_of(layer)
    common.check_tma_reads_input(layer)
    _check_window(layer)
    if spec.itemsize != 2 or not spec.weight.channels_fastest or not layer.output.as_matrix():
        raise Unsuitable("its weight gradients need 16-bit channels-last tensors, and no gaps in the output's gradient")
    if panel_rows * spec.itemsize < SPANS_BYTES[0]:
        raise Unsuitable(f"its weight gradients need a multiple of 16 channels, not {layer.channels}")


def configs(problem: Problem, chip: Chip) -> Iterator[Config]:
    panel_rows = common.check_supported(problem, chip).weight.panel_rows
    if isinstance(problem, WgradGemm) and panel_rows:
        _check_gradient(problem.layer, panel_rows)
    problem = rewrites.pointwise_as_batch(problem)
    common.check_tma_reads_input(problem)
    if problem.rank:
        _check_window(problem)
    spec = spec_of(problem)
    for depth in common.step_depths(problem, most=spec.input.block):
        if ceil_div(problem.channels, depth) >= problem.splits:
            yield from _fittings(problem, spec, depth, chip)


def _stages_in(spec: KernelSpec, tiling: HopperTiling, room_bytes: int) -> int:
    return room_bytes // sum(common.stage_bytes(spec, tiling, rows) for rows in (tiling.filters, tiling.pixels))


def _fittings(problem: Problem, spec: KernelSpec, depth: int, chip: Chip) -> Iterator[Config]:
    offered = common.wide_shapes if spec.layer or not spec.input.suits_tma else common.shapes
    panel = wgmma.ROWS // 2 if spec.layer else wgmma.ROWS
    # TMA moves a run of pixels only if they are evenly spaced.
    evenly_spaced = all(tensor.as_matrix() for tensor in problem.output_images)
    for tiling in common.tilings(problem, spec, depth, chip, ("none", "filters", "pixels"), evenly_spaced, offered):
        if not spec.input.suits_tma and tiling.pixels % panel:
            continue
        for stored, stages in common.store_variants(spec, tiling, chip, partial(_stages_in, spec, tiling)):
            yield Config(**vars(stored), stages=stages)


def _short_rows(problem: Problem, config: Config) -> int:
    if panel_rows := spec_of(problem).weight.panel_rows:
        return config.filters // panel_rows * config.depth // config.blocks_sharing_filters
    return config.pixels if problem.rank and config.depth * problem.input.itemsize < 128 else 0


def work(problem: Problem, config: Config, chip: Chip) -> HopperWork:
    row_bytes = config.depth * problem.input.itemsize
    taps = mean_live_taps(problem, config.pixels)
    requested_rows = config.filters / config.blocks_sharing_filters + config.pixels / config.blocks_sharing_pixels
    return HopperWork(
        config,
        tiles=tile_count(problem, config, ceil_div(problem.pixels, config.pixels)),
        steps_per_tile=ceil_div(common.channel_blocks(problem, config), problem.splits) * taps,
        lookahead_steps=config.stages - 1,
        requested_bytes=requested_rows * row_bytes,
        tma_rows=requested_rows,
        short_rows=_short_rows(problem, config),
    )


def _moment_slots(problem: Problem, config: Config, chip: Chip) -> Slots | None:
    tiles = ceil_div(problem.pixels, config.pixels)
    return common.moment_slots(problem, config, chip, tiles, linear_set_tiles(problem, problem.pixels, config.pixels))


FPROP = Fprop(
    common.packing,
    rewrites.pointwise_as_batch,
    common.reads_next_group,
    lambda main, _: skips_terms(main),
    _moment_slots,
    has_two_stages=common.has_two_stages,
)


def _bias_parts(problem: Problem, config: Config) -> int:
    """The gradient must arrive with its filters adjacent, and the consumers must have registers to spare."""
    spec = spec_of(problem)
    fits = common.consumer_registers(spec, config) <= SUMMING_BUDGET.consumer_registers
    return sharers(problem, config) if fits and not spec.input.suits_tma else 0


WGRADS = Wgrad(as_gemm, bias_parts=_bias_parts), WgradBySample(FPROP), WgradInChunks(Wgrad(as_gemm))


@algorithm(configs, work, FPROP, Phased(FPROP, can_describe), *WGRADS)
def im2col(spec: KernelSpec, config: Config, chip: Chip) -> None:
    roles = roles_for(config, SUMMING_BUDGET if spec.sums_bias else TMA_BUDGET)
    runs, window = LinearPixels(spec.window, config.pixels), Window(spec.window)
    schedule = Schedule(spec, config, runs, lambda problem: common.channel_blocks(problem, config))
    schedule.launch_persistent(roles.threads, chip.sms)
    live_taps = LiveTaps(config, window, runs)

    filters, pixels = filter_loader(spec, config), run_loader(spec, config, window, runs)
    summing_warps = SUMMING_WARPS if spec.sums_bias else 0
    pipeline = Pipeline("operands", config.stages, [filters, pixels], roles.readers + summing_warps)
    writer = common.writer_for(spec, config, runs, roles, partial(_moment_slots, config=config, chip=chip))
    roles.start()

    with roles.producers():
        with roles.producer(0):
            for tile in schedule:
                filters_at, pixels_at, taps = filters.locate(tile), pixels.locate(tile), live_taps.of(tile)
                for channel in tile.each_step("channel", config.depth):
                    for tap in taps:
                        with pipeline.producer_acquire() as stage:
                            filters.load(stage, filters_at, channel, tap)
                            pixels.load(stage, pixels_at, channel + tile.first_channel, tap)
            pipeline.drain()
        if spec.sums_bias:
            with when(roles.producer_warp > 0):
                summer = BiasSummer(spec, config, roles, pipeline, pixels)
                for tile in schedule:
                    summer.sum(tile)

    with roles.consumers():
        for tile in schedule:
            steps = tile.steps * live_taps.of(tile).count()
            with roles.taking_tile({pipeline: steps}):
                gemm = WarpgroupGemm(spec.product, config, roles, [pipeline])
                with writer.storing(gemm.fragments, tile) as prefetch_residual:
                    with roles.multiplying():
                        for _ in gemm.steps(steps, config.depth, halfway=prefetch_residual):
                            with gemm.consumer_wait(pipeline) as stage:
                                gemm.accumulate(stage[filters], stage[pixels])
                    gemm.finish()
                    exact_fragment(spec.fallback, gemm.accumulators, runs, tile)
        writer.finish()

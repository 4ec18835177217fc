"""What the Hopper kernels have in common: the problems that they take, the tilings on offer, and the epilogue."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, Literal

from tilewright.kernels.core.algorithm import Unsuitable
from tilewright.kernels.passes.repack import Packing
from tilewright.lang import i32, shared
from tilewright.problem import VECTOR_BYTES, Problem, Tensor, ceil_div, round_up
from tilewright.targets import Chip
from tilewright.targets.nvidia import wgmma
from tilewright.targets.nvidia.dialect import SHARED_ALIGNMENT_BYTES
from tilewright.targets.nvidia.swizzle import SPANS_BYTES
from tilewright.targets.nvidia.threads import LANES, WARPGROUP_WARPS
from tilewright.tiles.core.pixels import BoxedPixels, Pixels, strip_count
from tilewright.tiles.core.schedule import pixel_period, steady_filter_tiles
from tilewright.tiles.core.spec import KernelSpec, spec_of
from tilewright.tiles.core.tensor_maps import can_describe
from tilewright.tiles.core.tiling import HopperTiling
from tilewright.tiles.epilogue import stmatrix_store
from tilewright.tiles.epilogue.moments import MomentParts, Slots, set_count, slots_for
from tilewright.tiles.epilogue.warp_writer import FilterRowWriter, WarpBuffer, WarpWriter
from tilewright.tiles.sm90 import tma_writer
from tilewright.tiles.sm90.roles import CONSUMER_GROUPS, TMA_BUDGET, CooperativeRoles
from tilewright.tiles.sm90.tma_writer import PlaneTmaWriter, TmaWriter
from tilewright.tiles.sm90.warpgroup_gemm import sum_registers

Multicast = Literal["none", "filters", "pixels"]

# Filters, pixels, the operand on wgmma's rows, and whether to ping-pong.
Shape = tuple[int, int, Literal["filters", "pixels"], bool]

MAX_STAGES = 16
ENOUGH_STAGES = 6

# With 512 threads the compiler starts from 128 registers each, and refuses a wgmma whose sums would take nearly all.
MAX_COLUMNS = 192

# Tile sizes for the operand on wgmma's rows (with whether to ping-pong), and for the other.
_FILTER_ROWS = ((64, True), (128, True), (128, False))
_PIXEL_COLUMNS = (32, 64, 96, 112, 128, 144, 160, 176, 192, 208, 224, 256)
_PIXEL_ROWS, _FILTER_COLUMNS = (64, 128, 192, 256), (8, 16, 32, 48, 64, 80, 96, 128)
_WIDE_COLUMNS = (64, 96, 128, 160, 192)


def check_supported(problem: Problem, chip: Chip) -> KernelSpec:
    spec = spec_of(problem)
    if chip.target != "sm90":
        raise Unsuitable(f"it needs Hopper (sm90), and {chip.name} is {chip.target}")
    if spec.product.types is None:
        raise Unsuitable("it cannot multiply IEEE fp32")
    if problem.input.size == 0 or spec.window.index_type != i32:
        raise Unsuitable("it takes neither empty inputs nor extents and pixel counts near 2^31")
    if problem.input.batch and packing(problem, None, chip):
        raise Unsuitable(f"TMA cannot read the batch {problem.weight.name}, with strides {problem.weight.strides}")
    return spec


def check_tma_reads_input(problem: Problem) -> None:
    input = problem.input
    if problem.padding_mode != "zeros":
        raise Unsuitable(f"TMA pads only with zeros, not by {problem.padding_mode!r}")
    readable = can_describe(input) if problem.rank else tma_reads(input, input.dtype)
    if not readable or can_describe(input) != spec_of(problem).input.suits_tma:
        raise Unsuitable(
            f"TMA needs adjacent channels in rows and groups that start on 16-byte boundaries, but {input.name} has "
            f"shape {input.shape}, strides {input.strides} and an address aligned to {input.alignment_bytes} bytes"
        )


@lru_cache(maxsize=64)
def tma_reads(tensor: Tensor, dtype: str) -> bool:
    """Whether TMA can load a tensor for wgmma as it lies. A 16-bit one may also be transposed, though that is not worth
    it for filters with taps that would leave a panel part empty."""
    whole = len(tensor.shape) == 2 or tensor.shape[0] % wgmma.ROWS == 0
    transposable = whole and tensor.itemsize == 2 and not tensor.block
    return tensor.dtype == dtype and (can_describe(tensor) or (transposable and can_describe(tensor.transposed())))


def packing(problem: Problem, config: Any, chip: Chip) -> Packing | None:
    weight, dtype = problem.weight, problem.filter_dtype
    # A transposed tile would have to start at a multiple of 16 bytes, which a group's filters may not.
    readable = tma_reads(weight, dtype) and (problem.groups == 1 or can_describe(weight))
    return None if readable else Packing(dtype, VECTOR_BYTES // problem.input.itemsize)


def channel_blocks(problem: Problem, tiling: HopperTiling) -> int:
    return ceil_div(problem.weight.shape[1], tiling.depth)


def reads_next_group(problem: Problem, tiling: HopperTiling) -> bool:
    """Whether TMA fills a group's last step with the next group's channels, which then meet zeros."""
    return problem.groups > 1 and problem.channels % tiling.depth != 0


def step_depths(problem: Problem, most: int | None = None) -> list[int]:
    """The deepest step that pads the channels by no more than a fifth over the least padding, and then a long step
    that pads them less, if there is one. Steps have at most `most` channels."""
    size = problem.input.itemsize
    depths = [span // size for span in SPANS_BYTES if span // size <= (most or span)]
    padded = {depth: round_up(problem.channels, depth) for depth in depths}
    deepest = max(depth for depth in depths if padded[depth] <= 1.2 * min(padded.values()))
    tighter = deepest * size == SPANS_BYTES[-1] and padded[deepest // 2] < 0.9 * padded[deepest]
    return [deepest, deepest // 2] if tighter else [deepest]


def _least_wasteful(sizes: Sequence[int], filters: int) -> int:
    return min(sizes, key=lambda size: ceil_div(filters, size) * (size + 16))


def shapes(filters: int) -> Iterator[Shape]:
    for (rows, pingpong), columns in itertools.product(_FILTER_ROWS, _PIXEL_COLUMNS):
        yield rows, columns, "filters", pingpong
    # With the pixels on the rows, only the width that wastes least is worth offering.
    if filters <= 2 * _FILTER_COLUMNS[-1]:
        yield from ((_least_wasteful(_FILTER_COLUMNS, filters), rows, "pixels", True) for rows in _PIXEL_ROWS)


def wide_shapes(filters: int) -> Iterator[Shape]:
    """Also the tiles that use each pixel for more filters. They pay where the pixels are dear to load, and for fp8,
    which needs both warpgroups on each tile."""
    yield from shapes(filters)
    yield from ((256, columns, "filters", False) for columns in _PIXEL_COLUMNS)
    yield from ((_least_wasteful(_WIDE_COLUMNS, filters), rows, "pixels", False) for rows in (128, 256))


def _whole_pixel_shapes(filters: int) -> Iterator[Shape]:
    """Those in which a warp has all the filters of its pixels. Only ping-pong hides so long an epilogue."""
    for rows in _PIXEL_ROWS if filters <= _PIXEL_COLUMNS[-1] else ():
        yield round_up(filters, 32 if filters > 16 else 8), rows, "pixels", True


def has_two_stages(problem: Problem) -> bool:
    """Whether the epilogue can take them. A tile lies within one group."""
    return problem.groups == 1 or not problem.epilogue.sums_channels


def consumer_registers(spec: KernelSpec, tiling: HopperTiling) -> int:
    """The sums, and what addresses, cursors and the epilogue take. Threads that store need more than TMA does."""
    by_threads = 8 if tiling.on_rows == "filters" else 8 * spec.output.type.bytes
    by_threads += 8 if spec.output.residual else 0
    by_threads += 16 if spec.input.prologue else 0
    fixed = 48 if spec.output.gives_moments else 40
    fixed += 8 if spec.output.has_two_stages else 0
    fixed += 40 * tiling.group_shape[0] // wgmma.ROWS if spec.output.norm else 0
    return round_up(sum_registers(spec.product, tiling), 8) + fixed + (0 if tiling.store_passes else by_threads)


def tilings(
    problem: Problem,
    spec: KernelSpec,
    depth: int,
    chip: Chip,
    multicasts: tuple[Multicast, ...],
    tma_may_store: bool,
    offered: Callable[[int], Iterable[Shape]] = shapes,
) -> Iterator[HopperTiling]:
    """Each tiling that fits the registers and is not far larger than the problem, stored by TMA if it can be."""
    transposed_filters = not can_describe(problem.weight) and tma_reads(problem.weight, problem.filter_dtype)
    # Neighbouring tiles of filters may belong to different groups, and so have no pixels in common.
    multicasts = tuple(each for each in multicasts if each != "pixels" or not spec.group) if chip.sms > 1 else ("none",)
    offered = _whole_pixel_shapes if spec.output.sums_channels else wide_shapes if spec.product.is_fp8 else offered
    tma_may_store = tma_may_store and tma_writer.takes(spec.output)
    for (filters, pixels, on_rows, pingpong), multicast in itertools.product(
        offered(problem.group_filters), multicasts
    ):
        by_tma = tma_may_store and on_rows == "filters" and (not spec.group or spec.group[1] % filters == 0)
        tiling = HopperTiling(filters, pixels, depth, on_rows, pingpong, multicast, store_passes=int(by_tma))
        needed = round_up(problem.group_filters, min(filters, wgmma.ROWS))
        oversized = filters * tiling.blocks_sharing_pixels >= 2 * needed
        # A block's share of an operand must be whole groups of rows, or whole panels if it is transposed.
        whole = wgmma.ROWS if transposed_filters else wgmma.GROUP_ROWS * tiling.blocks_sharing_filters
        if not oversized and filters % whole == 0 and consumer_registers(spec, tiling) <= TMA_BUDGET.consumer_registers:
            yield tiling


def _warp_buffer(spec: KernelSpec, tiling: HopperTiling) -> WarpBuffer:
    size = (wgmma.WARP_ROWS, tiling.group_shape[1])
    return WarpBuffer(spec.output, *(size if tiling.on_rows == "pixels" else size[::-1]))


def pipeline_room_bytes(spec: KernelSpec, tiling: HopperTiling, chip: Chip) -> int:
    """The shared memory that the epilogue leaves for stages."""
    if tiling.store_passes:
        buffer_bytes = tma_writer.staging_bytes(spec.output, tiling)
    else:
        buffer_bytes = CONSUMER_GROUPS * WARPGROUP_WARPS * _warp_buffer(spec, tiling).bytes
    # Each of up to three sets of barriers lies between two aligned buffers.
    return chip.shared_bytes - 3 * SHARED_ALIGNMENT_BYTES - buffer_bytes


def store_variants(
    spec: KernelSpec, tiling: HopperTiling, chip: Chip, stages_in: Callable[[int], int], least: int = 3
) -> Iterator[tuple[HopperTiling, int]]:
    """The tiling with each useful count of `store_passes`, and its count of stages: `stages_in(free bytes)`.

    More passes need a smaller buffer for the epilogue, and are useful only if that makes room for another stage.
    """
    for passes in (1, 2, 4) if tiling.store_passes else (0,):
        stored = replace(tiling, store_passes=passes)
        if passes and tma_writer.piece_pixels(spec.output, stored) % stmatrix_store.SIDE:
            return
        stages = min(stages_in(pipeline_room_bytes(spec, stored, chip)), MAX_STAGES)
        if stages >= least:
            yield stored, stages
            if (least := stages + 1) > ENOUGH_STAGES:
                return


def stage_bytes(spec: KernelSpec, tiling: HopperTiling, rows: int) -> int:
    return round_up(rows * tiling.depth * spec.itemsize, SHARED_ALIGNMENT_BYTES)


def resident_steps(problem: Problem, tiling: HopperTiling, taps: int, chip: Chip) -> int | None:
    """How many stages would hold all the filters, if each block's tiles all use the same ones."""
    steps = channel_blocks(problem, tiling) * taps
    # More stages' barriers would not fit between two buffers.
    return steps if steady_filter_tiles(problem, tiling, chip.sms) and steps <= 64 else None


def _pixel_shares(tiling: HopperTiling) -> int:
    """Between how many warps a tile's pixels are split."""
    return 1 if tiling.on_rows == "filters" else WARPGROUP_WARPS * (1 if tiling.pingpong else CONSUMER_GROUPS)


def moment_slots(problem: Problem, tiling: HopperTiling, chip: Chip, tiles: int, set_tiles: int | None) -> Slots | None:
    """For a kernel with so many `tiles` of pixels."""
    if problem.epilogue.norm and not tiling.store_passes:
        return None
    period = pixel_period(problem, tiling, tiles, chip.sms, CONSUMER_GROUPS if tiling.pingpong else 1)
    return None if spec_of(problem).output.has_planes else slots_for(problem, set_tiles, period, _pixel_shares(tiling))


def strip_moment_slots(problem: Problem, tiling: HopperTiling, chip: Chip) -> Slots | None:
    tiles = strip_count(problem, tiling.pixels)
    return moment_slots(problem, tiling, chip, tiles, tiles // set_count(problem))


def writer_for(
    spec: KernelSpec,
    tiling: HopperTiling,
    pixels: Pixels,
    roles: CooperativeRoles,
    slots: Callable[[Problem], Slots | None] = lambda problem: None,
) -> TmaWriter | WarpWriter:
    parts = MomentParts(slots, roles.warp % _pixel_shares(tiling)) if spec.output.gives_moments else None
    if tiling.store_passes:
        assert isinstance(pixels, BoxedPixels)
        return (PlaneTmaWriter if spec.output.has_planes else TmaWriter)(spec.output, tiling, pixels, roles, parts)
    layout = _warp_buffer(spec, tiling)
    buffer = shared("staging", CONSUMER_GROUPS * WARPGROUP_WARPS * layout.bytes) + roles.warp * layout.bytes
    writer = FilterRowWriter if tiling.on_rows == "filters" else WarpWriter
    return writer(layout, pixels, buffer, roles.lane, LANES, parts)

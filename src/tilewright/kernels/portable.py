"""Implicit GEMM for any chip and any problem, on whichever warp-level instruction the chip has for the type.

Tiles:    `filters` by a run of `pixels` consecutive output pixels, one for each block. Each warp sums a rectangle.
Memory:   two swizzled buffers, each with `depth` terms of both operands. While one is multiplied, the next step's
          operands are on their way to the other: through registers, or past them where the chip and the layout allow.
          The way out then reuses the buffers.
Barriers: one for the whole block in each step, which both publishes the new buffer and frees the old.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from tilewright.kernels.algorithm import PortableWork, algorithm
from tilewright.kernels.repack import MAX_GROWTH_BYTES, Packing, packed
from tilewright.lang import Value, shared, sync_block, thread_index, u32, u32x4, warp_index
from tilewright.problem import VECTOR_BYTES, Problem, ceil_div, channels_last, merged
from tilewright.targets import Chip
from tilewright.targets.capabilities import follow_previous_kernel, warp_instruction
from tilewright.targets.warp_instruction import WarpInstruction
from tilewright.tiles.form import FP8_PROMOTION_TERMS, IEEE_PROMOTION_TERMS, PROMOTION_TERMS, Access, Form, form_of
from tilewright.tiles.operands import Filters, Image, has_tap_masks, sum_sizes
from tilewright.tiles.pixel_loaders import GradientLoader, SeenLoader
from tilewright.tiles.pixels import Runs
from tilewright.tiles.schedule import Schedule, tile_count
from tilewright.tiles.staged_loader import ChunkLoader, DirectLoader, loader_for
from tilewright.tiles.strided import chunk_channels, load_unit
from tilewright.tiles.tiling import Tiling
from tilewright.tiles.warp_gemm import LaggingWarpGemm, WarpGemm
from tilewright.tiles.warp_writer import WarpBuffer, WarpWriter

# (filters, pixels) for a block and for a warp.
_SHAPES = (
    ((128, 256), (64, 64)),
    ((128, 128), (64, 64)),
    ((64, 256), (64, 64)),
    ((128, 192), (64, 48)),
    ((128, 160), (32, 80)),
    ((128, 96), (64, 48)),
    ((128, 128), (64, 32)),
    ((64, 128), (64, 32)),
    ((64, 64), (32, 32)),
    ((32, 128), (32, 32)),
    ((16, 128), (16, 32)),
)
_ROW_BYTES = (64, 128)

# Of a thread's 255 registers, what sums and loads in flight may take. Addresses and operands need the rest.
_REGISTER_BUDGET = 176


@dataclass(frozen=True)
class Config(Tiling):
    warp_filters: int
    warp_pixels: int

    @property
    def warps(self) -> int:
        return self.filters // self.warp_filters * (self.pixels // self.warp_pixels)


def _instruction(form: Form, chip: Chip) -> WarpInstruction:
    return warp_instruction(chip, form.product_types)


def _promotion_terms(form: Form, chip: Chip) -> int | None:
    if _instruction(form, chip) == warp_instruction(chip, None):
        return IEEE_PROMOTION_TERMS if form.long_ieee_sum else None
    return FP8_PROMOTION_TERMS if form.is_fp8 else PROMOTION_TERMS if form.long_sum else None


def _sum_registers(form: Form, config: Config, chip: Chip) -> int:
    return config.warp_filters * config.warp_pixels // chip.lanes * (2 if _promotion_terms(form, chip) else 1)


def _steps(problem: Problem, config: Config, chip: Chip) -> int:
    type = _instruction(form_of(problem), chip).a_type
    return ceil_div(math.prod(sum_sizes(problem, type)), config.depth // chunk_channels(type))


def _shared_bytes(form: Form, config: Config, chip: Chip) -> int:
    buffers = 2 * (config.filters + config.pixels) * config.depth * _instruction(form, chip).a_type.bytes
    return max(buffers, config.warps * WarpBuffer(form, config.warp_pixels, config.warp_filters).bytes)


def packing(problem: Problem, config: Config | None, chip: Chip) -> Packing | None:
    """A convolution's filters load best as one matrix, with whole chunks for each tap."""
    weight, form = problem.weight, form_of(problem)
    terms = merged(weight.axes[dimension] for dimension in channels_last(len(weight.shape))[:-1])
    is_matrix = terms is not None and form.weight.along == "vectors" and not problem.flipped
    if not problem.rank or not weight.size or is_matrix:
        return None
    wanted = Packing(weight.dtype, chunk_channels(_instruction(form, chip).a_type))
    return wanted if wanted.of(weight).bytes <= weight.bytes + MAX_GROWTH_BYTES else None


def _loader_registers(form: Form, access: Access, rows: int, config: Config, chip: Chip) -> float:
    """What is in flight, and each row's address and mask. In a weight gradient a row also holds its tap."""
    instruction = _instruction(form, chip)
    chunk, unit = chunk_channels(instruction.a_type), load_unit(access, instruction.a_type)
    in_flight = 0 if loader_for(access, instruction, chip) is DirectLoader else 4 if unit in (u32, u32x4) else chunk
    each = chunk + 5 + form.layer.rank if form.layer else in_flight + 3
    return rows * config.depth / chunk / (config.warps * chip.lanes) * each


def configs(problem: Problem, chip: Chip) -> Iterator[Config]:
    form = form_of(packed(problem, packing(problem, None, chip)))
    instruction = _instruction(form, chip)
    for ((filters, pixels), warp), row_bytes in itertools.product(_SHAPES, _ROW_BYTES):
        config = Config(filters, pixels, row_bytes // instruction.a_type.bytes, *warp)
        sides = (form.weight, filters), (form.input, pixels)
        registers = _sum_registers(form, config, chip) + sum(
            _loader_registers(form, *side, config, chip) for side in sides
        )
        # A lane of plain FMA holds a chunk of each of its rows and columns. Rows without masks hold positions.
        registers += 72 if instruction.registers == 1 else 0
        registers += 0 if has_tap_masks(form) else 24
        # After sm89, the compiler widens the operands of an fp8 mma.sync in registers.
        registers += 48 if form.is_fp8 and chip.generation > 89 else 0
        rows_at_once = config.warps * chip.lanes * VECTOR_BYTES // row_bytes
        if (
            registers <= _REGISTER_BUDGET
            and _shared_bytes(form, config, chip) <= chip.shared_bytes
            and all(rows < rows_at_once or rows % rows_at_once == 0 for _, rows in sides)
            and filters < 2 * max(problem.group_filters, 16)
            and (problem.splits == 1 or _steps(problem, config, chip) >= 2 * problem.splits)
        ):
            yield config


def work(problem: Problem, config: Config, chip: Chip) -> PortableWork:
    form, steps = form_of(problem), ceil_div(_steps(problem, config, chip), problem.splits)
    tiles = tile_count(problem, config, ceil_div(problem.pixels, config.pixels))
    resident = chip.registers // (config.warps * chip.lanes * (_sum_registers(form, config, chip) + 110))
    return PortableWork(config, tiles, steps, _instruction(form, chip), config.warps, max(resident, 1))


def _loaders(form: Form, instruction: WarpInstruction, runs: Runs, chip: Chip) -> list[Callable[..., ChunkLoader]]:
    """Of the filters and of the pixels."""
    if form.layer:
        return [partial(SeenLoader, form), partial(GradientLoader, form)]
    operands = Filters(form, instruction.b_type), Image(form, instruction.a_type, runs)
    return [partial(loader_for(operand.tensor.access, instruction, chip), operand) for operand in operands]


@algorithm(configs, work, packing)
def portable(form: Form, config: Config, chip: Chip) -> None:
    instruction, threads = _instruction(form, chip), config.warps * chip.lanes
    row_bytes = config.depth * instruction.a_type.bytes
    runs = Runs(form, config.pixels)
    schedule = Schedule(form, config, runs, lambda problem: _steps(problem, config, chip))
    schedule.launch_each(threads)

    buffers = shared("buffers", _shared_bytes(form, config, chip), alignment_bytes=1024)
    buffer_bytes, pixels_offset = (config.filters + config.pixels) * row_bytes, config.filters * row_bytes
    warp, lane, tile = warp_index().named("warp"), (thread_index() % chip.lanes).named("lane"), schedule.first()
    filters, pixels = (
        loader(instruction, rows, row_bytes, threads, tile)
        for loader, rows in zip(_loaders(form, instruction, runs, chip), (config.filters, config.pixels), strict=True)
    )

    def starts(buffer: Value) -> list[Callable[[], None]]:
        return [partial(pixels.start, buffer + pixels_offset), partial(filters.start, buffer)]

    def finish_loading() -> None:
        pixels.finish()
        filters.finish()
        sync_block()

    across, terms = config.filters // config.warp_filters, _promotion_terms(form, chip)
    size = config.warp_pixels, config.warp_filters
    origin = warp // across * config.warp_pixels, warp % across * config.warp_filters
    direct = isinstance(filters, DirectLoader) and isinstance(pixels, DirectLoader)
    gemm = (LaggingWarpGemm if direct else WarpGemm)(
        instruction, size, origin, lane, row_bytes, terms and terms // config.depth
    )
    staging = WarpBuffer(form, *size)
    writer = WarpWriter(staging, runs, buffers + warp * staging.bytes, lane, chip.lanes)
    follow_previous_kernel(chip)

    with writer.storing(gemm.fragments, tile):
        for start in starts(buffers):
            start()
        finish_loading()
        for step in gemm.steps(tile.steps):
            current, following = buffers + (step & 1) * buffer_bytes, buffers + (step & 1 ^ 1) * buffer_bytes
            gemm.accumulate(current, current + pixels_offset, meanwhile=starts(following))
            finish_loading()

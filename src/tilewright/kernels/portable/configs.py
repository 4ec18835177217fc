"""The portable mainloop's host side: the configs that fit a problem, and the work that each does."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.kernels.passes.repack import MAX_GROWTH_BYTES, Packing, packed
from tilewright.kernels.portable.cost import PortableWork
from tilewright.lang import f32, u32, u32x4
from tilewright.problem import VECTOR_BYTES, Problem, ceil_div, channels_last, merged
from tilewright.targets import Chip
from tilewright.targets.capabilities import FP16_SUMS, warp_instruction, warp_instructions
from tilewright.targets.warp_instruction import WarpInstruction
from tilewright.tiles.core.access import Access
from tilewright.tiles.core.schedule import tile_count
from tilewright.tiles.core.settings import SameBits
from tilewright.tiles.core.spec import (
    FP8_PROMOTION_TERMS,
    IEEE_PROMOTION_TERMS,
    PROMOTION_TERMS,
    KernelSpec,
    spec_of,
)
from tilewright.tiles.core.strided import chunk_channels, load_unit
from tilewright.tiles.core.tiling import Tiling
from tilewright.tiles.epilogue.warp_writer import WarpBuffer
from tilewright.tiles.warp.operands import has_tap_masks, sum_sizes
from tilewright.tiles.warp.rows import rows_for
from tilewright.tiles.warp.staged_loader import CpAsyncLoader, loader_for

# (filters, pixels) for a block and for a warp.
_NVIDIA_SHAPES = (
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
_AMD_SHAPES = (
    ((128, 128), (64, 64)),
    ((128, 64), (64, 32)),
    ((64, 128), (32, 64)),
    ((64, 64), (32, 32)),
    ((32, 128), (32, 32)),
    ((16, 128), (16, 32)),
)
# In tiles of wmma. A warp has two sets of registers for sums, and any further tiles wait on its stack.
_VORTEX_SHAPES = (((4, 4), (1, 2)), ((4, 2), (2, 1)), ((4, 4), (2, 2)), ((2, 4), (1, 2)), ((1, 4), (1, 2)))

# Each instruction rounds an fp16 sum by up to 2^-11. So many of them stay within the bound of 1e-2, on any data.
_FP16_ROUNDINGS = 32

# Of a thread's 255 registers, what sums and loads in flight may take. Addresses and operands need the rest.
_REGISTER_BUDGET = 176


@dataclass(frozen=True)
class Config(Tiling):
    warp_filters: SameBits[int]
    warp_pixels: SameBits[int]

    @property
    def warps(self) -> int:
        return self.filters // self.warp_filters * (self.pixels // self.warp_pixels)

    def instruction_for(self, spec: KernelSpec, chip: Chip) -> WarpInstruction:
        return _instruction(spec, chip)


@dataclass(frozen=True)
class ChoosingConfig(Config):
    """For chips that have several instructions for a type."""

    instruction: str

    def instruction_for(self, spec: KernelSpec, chip: Chip) -> WarpInstruction:
        return warp_instructions(chip, spec.product.types)[self.instruction]


def _instruction(spec: KernelSpec, chip: Chip) -> WarpInstruction:
    """The default, whose types are those of all the others."""
    return warp_instruction(chip, spec.product.types)


def has_fp16_sums(config: Config) -> bool:
    return isinstance(config, ChoosingConfig) and config.instruction == FP16_SUMS


def promotion_terms(spec: KernelSpec, config: Config, chip: Chip) -> int | None:
    instruction = _instruction(spec, chip)
    if has_fp16_sums(config):
        return _FP16_ROUNDINGS * (16 if chip.generation >= 80 else 8)
    if instruction.a_type == f32 and not instruction.prepare:
        return IEEE_PROMOTION_TERMS if spec.product.long_ieee_sum else None
    return FP8_PROMOTION_TERMS if spec.product.is_fp8 else PROMOTION_TERMS if spec.product.long_sum else None


def _sum_registers(spec: KernelSpec, config: Config, chip: Chip) -> int:
    totals = config.warp_filters * config.warp_pixels // chip.lanes
    return totals + (totals // 2 if has_fp16_sums(config) else totals if promotion_terms(spec, config, chip) else 0)


def step_count(problem: Problem, config: Config, chip: Chip) -> int:
    type = _instruction(spec_of(problem), chip).a_type
    return ceil_div(math.prod(sum_sizes(problem, type)), config.depth // chunk_channels(type))


def shared_bytes(spec: KernelSpec, config: Config, chip: Chip) -> int:
    instruction = config.instruction_for(spec, chip)
    rows = rows_for(instruction, config.depth * instruction.a_type.bytes)
    buffers = 2 * (config.filters + config.pixels) * rows.pitch_bytes
    return max(buffers, config.warps * WarpBuffer(spec.output, config.warp_pixels, config.warp_filters).bytes)


def packing(problem: Problem, config: Config | None, chip: Chip) -> Packing | None:
    """A convolution's filters load best as one matrix, with whole chunks for each tap."""
    weight, spec = problem.weight, spec_of(problem)
    terms = merged(weight.axes[dimension] for dimension in channels_last(len(weight.shape))[:-1])
    is_matrix = terms is not None and spec.weight.along == "vectors" and not problem.flipped
    if not problem.rank or not weight.size or is_matrix:
        return None
    wanted = Packing(weight.dtype, chunk_channels(_instruction(spec, chip).a_type))
    return wanted if wanted.of(problem).bytes <= weight.bytes + MAX_GROWTH_BYTES else None


def _loader_registers(spec: KernelSpec, access: Access, rows: int, config: Config, chip: Chip) -> float:
    """What is in flight, and each row's address and mask. In a weight gradient a row also holds its tap."""
    instruction = _instruction(spec, chip)
    chunk, unit = chunk_channels(instruction.a_type), load_unit(access, instruction.a_type)
    in_flight = 0 if loader_for(access, instruction, chip) is CpAsyncLoader else 4 if unit in (u32, u32x4) else chunk
    each = chunk + 5 + spec.layer.rank if spec.layer else in_flight + 3
    return rows * config.depth / chunk / (config.warps * chip.lanes) * each


def _tilings(spec: KernelSpec, chip: Chip) -> Iterator[Config]:
    default = _instruction(spec, chip)
    shapes = {"nvidia": _NVIDIA_SHAPES, "amd": _AMD_SHAPES, "vortex": _VORTEX_SHAPES}[chip.vendor]
    unit, row_sizes = (default.rows, (32, 64)) if chip.vendor == "vortex" else (1, (64, 128))
    for (block, warp), row_bytes in itertools.product(shapes, row_sizes):
        filters, pixels, warp_filters, warp_pixels = (unit * side for side in (*block, *warp))
        sizes = filters, pixels, row_bytes // default.a_type.bytes, warp_filters, warp_pixels
        if chip.vendor == "nvidia":
            yield Config(*sizes)
            if spec.product.fp16_sums and not spec.layer:
                yield ChoosingConfig(*sizes, FP16_SUMS)
            continue
        for name, instruction in warp_instructions(chip, spec.product.types).items():
            if warp_pixels % instruction.rows == warp_filters % instruction.columns == 0:
                yield ChoosingConfig(*sizes, name)


def configs(problem: Problem, chip: Chip) -> Iterator[Config]:
    spec = spec_of(packed(problem, packing(problem, None, chip)))
    for config in _tilings(spec, chip):
        filters, pixels, instruction = config.filters, config.pixels, config.instruction_for(spec, chip)
        sides: list[tuple[Access, int]] = [(spec.weight, filters), (spec.input, pixels)]
        registers = _sum_registers(spec, config, chip) + sum(
            _loader_registers(spec, *side, config, chip) for side in sides
        )
        # A lane of plain FMA holds a chunk of each of its rows and columns. Rows without masks hold positions.
        registers += 72 if instruction.registers == 1 else 0
        registers += 0 if has_tap_masks(spec.window) else 24
        # After sm89, the compiler widens the operands of an fp8 mma.sync in registers.
        registers += 48 if spec.product.is_fp8 and chip.generation > 89 else 0
        rows_at_once = config.warps * chip.lanes * VECTOR_BYTES // (config.depth * instruction.a_type.bytes)
        if (
            registers <= _REGISTER_BUDGET
            and shared_bytes(spec, config, chip) <= chip.shared_bytes
            and all(rows < rows_at_once or rows % rows_at_once == 0 for _, rows in sides)
            and filters < 2 * max(problem.group_filters, 16)
            and (problem.splits == 1 or step_count(problem, config, chip) >= 2 * problem.splits)
        ):
            yield config


def work(problem: Problem, config: Config, chip: Chip) -> PortableWork:
    spec, steps = spec_of(problem), ceil_div(step_count(problem, config, chip), problem.splits)
    tiles = tile_count(problem, config, ceil_div(problem.pixels, config.pixels))
    blocks = max(chip.registers // (config.warps * chip.lanes * (_sum_registers(spec, config, chip) + 110)), 1)
    l2_bytes = tiles * steps * (config.filters + config.pixels) * config.depth * spec.itemsize
    return PortableWork(config, tiles, steps, config.instruction_for(spec, chip), config.warps, blocks, l2_bytes)

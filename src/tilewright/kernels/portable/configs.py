"""The portable mainloop's host side: the configs that fit a problem, and the work that each does."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from tilewright.kernels.passes.repack import MAX_GROWTH_BYTES, Packing, packed
from tilewright.kernels.portable import resources
from tilewright.kernels.portable.cost import PortableWork
from tilewright.kernels.portable.settings import ChoosingConfig, Config, default_instruction, promotion_period
from tilewright.lang import i32
from tilewright.problem import VECTOR_BYTES, Problem, ceil_div, channels_last, merged, round_up
from tilewright.targets import Chip
from tilewright.targets.capabilities import FP16_SUMS, warp_instructions
from tilewright.tiles.core.schedule import tile_count
from tilewright.tiles.core.spec import NARROW_LIMIT, KernelSpec, spec_of
from tilewright.tiles.core.strided import chunk_channels
from tilewright.tiles.warp.operands import sum_sizes
from tilewright.tiles.warp.patch_table import MOST_SLICES, patch_taps
from tilewright.tiles.warp.ribbons import RibbonShape, ribbon_shape

# (filters, pixels) for a block and for a warp.
_NVIDIA_SHAPES = (
    ((128, 256), (64, 64)),
    ((128, 128), (64, 64)),
    ((64, 256), (64, 64)),
    ((160, 256), (80, 64)),
    ((160, 128), (80, 64)),
    ((128, 192), (64, 48)),
    ((64, 192), (64, 48)),
    ((128, 160), (32, 80)),
    ((128, 96), (64, 48)),
    ((128, 128), (64, 32)),
    ((64, 128), (64, 32)),
    ((64, 64), (32, 32)),
    ((32, 128), (32, 32)),
    ((16, 128), (16, 32)),
)
_MOST_FILTERS = max(filters for (filters, _), _ in _NVIDIA_SHAPES)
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

# A patch's room is a multiple of so many places, so that images of similar sizes share a kernel.
_PLACES_MULTIPLE = 32

# A patch must spare at least a quarter of the loads.
_MOST_PATCH_SHARE = 0.75


def _ribbons(problem: Problem, config: Config, chip: Chip) -> RibbonShape:
    return ribbon_shape(problem, config.pixels, config.row_bytes(spec_of(problem), chip))


def tiled_pixels(problem: Problem, config: Config, chip: Chip) -> int:
    """With those that a ragged ribbon lacks."""
    return problem.samples * _ribbons(problem, config, chip).sample_pixels if config.patch_places else problem.pixels


def load_count(problem: Problem, config: Config, chip: Chip) -> int:
    """How often a whole sum loads its pixels: once in each step, or once for each patch."""
    if config.patch_places:
        return ceil_div(problem.channels, config.depth) * math.prod(problem.taps[:-2])
    type = default_instruction(spec_of(problem), chip).a_type
    return ceil_div(math.prod(sum_sizes(problem, type)), config.depth // chunk_channels(type))


def packing(problem: Problem, config: Config | None, chip: Chip) -> Packing | None:
    """A convolution's filters load best as one matrix, with whole chunks for each tap."""
    weight, spec = problem.weight, spec_of(problem)
    terms = merged(weight.axes[dimension] for dimension in channels_last(len(weight.shape))[:-1])
    is_matrix = terms is not None and spec.weight.along == "vectors" and not problem.flipped
    if not problem.rank or not weight.size or is_matrix:
        return None
    wanted = Packing(weight.dtype, chunk_channels(default_instruction(spec, chip).a_type))
    return wanted if wanted.of(problem).bytes <= weight.bytes + MAX_GROWTH_BYTES else None


def gains_from_copy(problem: Problem, chip: Chip) -> bool:
    """Whether several tiles of filters would each transpose an input that, channels-last, could go by cp.async."""
    return chip.generation >= 80 and problem.group_filters > _MOST_FILTERS and spec_of(problem).input.along == "rows"


def _tilings(spec: KernelSpec, chip: Chip) -> Iterator[Config]:
    default = default_instruction(spec, chip)
    shapes = {"nvidia": _NVIDIA_SHAPES, "amd": _AMD_SHAPES, "vortex": _VORTEX_SHAPES}[chip.vendor]
    unit, row_sizes = (default.rows, (32, 64)) if chip.vendor == "vortex" else (1, (64, 128))
    for (block, warp), row_bytes in itertools.product(shapes, row_sizes):
        filters, pixels, warp_filters, warp_pixels = (unit * side for side in (*block, *warp))
        sizes = filters, pixels, row_bytes // default.a_type.bytes, warp_filters, warp_pixels, 0
        if chip.vendor == "nvidia":
            yield Config(*sizes)
            if spec.product.fp16_sums and not spec.layer:
                yield ChoosingConfig(*sizes, FP16_SUMS)
            continue
        for name, instruction in warp_instructions(chip, spec.product.types).items():
            if warp_pixels % instruction.rows == warp_filters % instruction.columns == 0:
                yield ChoosingConfig(*sizes, name)


def _takes_patches(problem: Problem, spec: KernelSpec, chip: Chip) -> bool:
    """The filters must be a matrix, as `packing` leaves them, and a volume's slices evenly spaced."""
    if chip.vendor != "nvidia" or spec.layer or patch_taps(spec.window) == 1 or not problem.input.size:
        return False
    has_slices = problem.rank < 3 or (problem.padding_mode == "zeros" and problem.taps[0] <= MOST_SLICES)
    padded_rows = problem.samples * math.prod(map(sum, zip(problem.input_size, map(sum, problem.padding), strict=True)))
    is_narrow = spec.window.index_type == i32 and 2 * padded_rows < NARROW_LIMIT
    chunk = chunk_channels(default_instruction(spec, chip).a_type)
    has_chunks = problem.channels % chunk == 0 and (spec.input.along == "vectors" or not spec.input.block)
    return has_slices and is_narrow and has_chunks and spec.weight.along == "vectors" and not spec.weight.flipped


def _with_patches(problem: Problem, spec: KernelSpec, config: Config, chip: Chip) -> Iterator[Config]:
    if problem.channels > config.depth // 2:
        places = round_up(_ribbons(problem, config, chip).places, _PLACES_MULTIPLE)
        if places <= _MOST_PATCH_SHARE * config.pixels * patch_taps(spec.window):
            yield replace(config, patch_places=places)


def _fits(problem: Problem, spec: KernelSpec, config: Config, chip: Chip) -> bool:
    rows_at_once = config.warps * chip.lanes * VECTOR_BYTES // config.row_bytes(spec, chip)
    in_ring = [config.filters] if config.patch_places else [config.filters, config.pixels]
    return (
        all(rows < rows_at_once or rows % rows_at_once == 0 for rows in in_ring)
        and (problem.splits == 1 or load_count(problem, config, chip) >= 2 * problem.splits)
        and promotion_period(spec, config, chip) != 0
        and resources.memory_for(spec, config, chip).bytes <= chip.shared_bytes
        and resources.registers(spec, config, chip) <= resources.REGISTER_BUDGET
    )


def configs(problem: Problem, chip: Chip) -> Iterator[Config]:
    spec = spec_of(problem := packed(problem, packing(problem, None, chip)))
    takes_patches = _takes_patches(problem, spec, chip)
    for tiling in (each for each in _tilings(spec, chip) if each.filters < 2 * max(problem.group_filters, 16)):
        alike = tiling, *(_with_patches(problem, spec, tiling, chip) if takes_patches else ())
        yield from (config for config in alike if _fits(problem, spec, config, chip))


def work(problem: Problem, config: Config, chip: Chip) -> PortableWork:
    spec, loads = spec_of(problem), ceil_div(load_count(problem, config, chip), problem.splits)
    tiles = tile_count(problem, config, ceil_div(tiled_pixels(problem, config, chip), config.pixels))
    taps, patch_pixels = 1, 0
    if config.patch_places:
        ribbons = _ribbons(problem, config, chip)
        taps, patch_pixels = patch_taps(spec.window), ribbons.rows * ribbons.padded_size[0]
    loaded_pixels = (patch_pixels or config.pixels) / taps
    return PortableWork(
        config,
        tiles,
        steps_per_tile=loads * taps,
        instruction=config.instruction_for(spec, chip),
        warps=config.warps,
        blocks_per_sm=resources.blocks_per_sm(spec, config, chip),
        l2_bytes=tiles * loads * taps * (config.filters + loaded_pixels) * config.depth * spec.itemsize,
        loaded_pixels=loaded_pixels,
        buffers=resources.memory_for(spec, config, chip).stages,
        first_pixels=patch_pixels,
    )

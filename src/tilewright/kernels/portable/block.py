"""The parts of one block of the portable mainloop, put together for a config."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tilewright.kernels.portable.configs import load_count, tiled_pixels
from tilewright.kernels.portable.resources import memory_for
from tilewright.kernels.portable.settings import Config, promotion_period
from tilewright.lang import (
    Int,
    Value,
    shared,
    thread_index,
    warp_index,
)
from tilewright.problem import Problem
from tilewright.targets import Chip
from tilewright.tiles.core.pixels import LinearPixels
from tilewright.tiles.core.schedule import Schedule
from tilewright.tiles.core.spec import KernelSpec
from tilewright.tiles.epilogue.moments import MomentParts, Slots, linear_set_tiles, slots_for
from tilewright.tiles.epilogue.warp_writer import WarpBuffer, WarpWriter
from tilewright.tiles.warp.feeds import Feed, RingFeed
from tilewright.tiles.warp.operands import Filters, Image, Operand, PatchFilters
from tilewright.tiles.warp.patch_loader import CpAsyncPatchLoader, StagedPatchLoader
from tilewright.tiles.warp.patch_table import patch_taps
from tilewright.tiles.warp.pixel_loaders import GradientLoader, WgradIm2colLoader
from tilewright.tiles.warp.ribbons import Ribbons
from tilewright.tiles.warp.rows import rows_for
from tilewright.tiles.warp.staged_loader import ChunkLoader, loader_for, takes_cp_async
from tilewright.tiles.warp.warp_gemm import Chunks, WarpGemm, WordWarpGemm


def moment_slots(problem: Problem, config: Config, chip: Chip) -> Slots | None:
    """A block takes only one tile, so none share a part."""
    if problem.epilogue.norm:
        return None
    pixels = tiled_pixels(problem, config, chip)
    set_tiles = linear_set_tiles(problem, pixels, config.pixels)
    return slots_for(problem, set_tiles, pixels, config.pixels // config.warp_pixels)


class Block:
    """A block's tile and buffers, and the parts that work on them. It is launched with so many `warps`."""

    def __init__(self, spec: KernelSpec, config: Config, chip: Chip, warps: int) -> None:
        self._spec, self._config, self._chip, self.memory = spec, config, chip, memory_for(spec, config, chip)
        self._instruction = config.instruction_for(spec, chip)
        self._row_bytes = config.row_bytes(spec, chip)
        ribbons = Ribbons(spec.window, config.pixels, self._row_bytes) if config.patch_places else None
        self._ribbons, self.runs = ribbons, ribbons or LinearPixels(spec.window, config.pixels)
        schedule = Schedule(spec, config, self.runs, lambda problem: load_count(problem, config, chip))
        schedule.launch_each(warps * chip.lanes)
        self._buffers = shared("buffers", self.memory.bytes, alignment_bytes=1024)
        self.warp, self._lane = warp_index().named("warp"), (thread_index() % chip.lanes).named("lane")
        self.tile = schedule.first()

    def buffer(self, stage: Int) -> Value:
        return self._buffers + stage * self.memory.stage_bytes

    def tiles_in(self, buffer: Value) -> list[Chunks]:
        """Of the filters and of the pixels, in a ring that has both."""
        rows = rows_for(self._instruction, self._row_bytes)
        return [partial(rows.chunk, tile) for tile in (buffer, buffer + self.memory.filters_bytes)]

    def _loader(self, kind: Callable[..., ChunkLoader], rows: int) -> ChunkLoader:
        return kind(self._instruction, rows, self._row_bytes, self._config.warps * self._chip.lanes, self.tile)

    def _loader_of(self, operand: Operand, rows: int) -> ChunkLoader:
        return self._loader(partial(loader_for(operand.tensor.access, self._instruction, self._chip), operand), rows)

    def ring_feeds(self) -> list[Feed]:
        """Of the filters and of the pixels, for the block's first `config.warps` warps."""
        spec, config, instruction = self._spec, self._config, self._instruction
        if spec.layer:
            filters = self._loader(partial(WgradIm2colLoader, spec), config.filters)
            pixels = self._loader(partial(GradientLoader, spec), config.pixels)
        else:
            filters = self._loader_of(Filters(spec.weight, instruction.b_type, spec.window.index_type), config.filters)
            pixels = self._loader_of(Image(spec.input, instruction.a_type, self.runs), config.pixels)
        return [RingFeed(filters, self.buffer, 0), RingFeed(pixels, self.buffer, self.memory.filters_bytes)]

    def feeds(self, gemm: WarpGemm) -> list[Feed]:
        spec, instruction, patches = self._spec, self._instruction, self.memory.patches
        if not (patches and self._ribbons):
            return self.ring_feeds()
        filters = self._loader_of(
            PatchFilters(spec.weight, instruction.b_type, patch_taps(spec.window)), self._config.filters
        )
        kind = CpAsyncPatchLoader if takes_cp_async(spec.input, instruction, self._chip) else StagedPatchLoader
        place = patches, self.buffer(self.memory.stages), self._ribbons, self.tile
        return [RingFeed(filters, self.buffer, 0), kind(spec.input, instruction, *place, gemm.fetched_pixels())]

    def summing(self, kind: type[WarpGemm], warp: Value) -> tuple[WarpGemm, WarpWriter]:
        """For one of the `config.warps` warps that multiply."""
        config, period = self._config, promotion_period(self._spec, self._config, self._chip)
        across, size = config.filters // config.warp_filters, (config.warp_pixels, config.warp_filters)
        origin = warp // across * config.warp_pixels, warp % across * config.warp_filters
        kind = WordWarpGemm if self._instruction.takes_words else kind
        gemm = kind(self._instruction, size, origin, self._lane, self._row_bytes, period)
        staging = WarpBuffer(self._spec.output, *size)
        slots, buffer = partial(moment_slots, config=config, chip=self._chip), self._buffers + warp * staging.bytes
        parts = MomentParts(slots, warp // across) if self._spec.output.gives_moments else None
        return gemm, WarpWriter(staging, self.runs, buffer, self._lane, self._chip.lanes, parts)

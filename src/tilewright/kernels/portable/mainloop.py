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

from collections.abc import Callable, Iterator
from functools import partial

from tilewright.kernels.core.algorithm import Unsuitable, algorithm
from tilewright.kernels.portable.configs import configs, load_count, packing, tiled_pixels, work
from tilewright.kernels.portable.resources import memory_for, prefetches
from tilewright.kernels.portable.settings import Config, has_fp16_sums, promotion_period
from tilewright.kernels.proposers.fprop import Fprop
from tilewright.kernels.proposers.wgrad import Wgrad
from tilewright.lang import (
    Int,
    Value,
    Variable,
    loop,
    otherwise,
    select,
    shared,
    sync_block,
    thread_index,
    warp_index,
    when,
)
from tilewright.problem import Problem, as_gemm, ceil_div
from tilewright.targets import Chip
from tilewright.targets.capabilities import follow_previous_kernel
from tilewright.targets.nvidia.async_copy import commit_copies, wait_for_groups
from tilewright.tiles.core.pixels import LinearPixels
from tilewright.tiles.core.schedule import Schedule
from tilewright.tiles.core.spec import KernelSpec
from tilewright.tiles.epilogue.fallback import Reach, exact_fragment
from tilewright.tiles.epilogue.moments import MomentParts, Slots, set_count, slots_for
from tilewright.tiles.epilogue.warp_writer import WarpBuffer, WarpWriter
from tilewright.tiles.warp.feeds import Feed, RingFeed
from tilewright.tiles.warp.operands import Filters, Image, Operand, PatchFilters
from tilewright.tiles.warp.patch_loader import CpAsyncPatchLoader, StagedPatchLoader, patch_taps
from tilewright.tiles.warp.pixel_loaders import GradientLoader, WgradIm2colLoader
from tilewright.tiles.warp.ribbons import Ribbons
from tilewright.tiles.warp.rows import rows_for
from tilewright.tiles.warp.staged_loader import ChunkLoader, is_copied, loader_for
from tilewright.tiles.warp.warp_gemm import Chunks, PrefetchingWarpGemm, WarpGemm, WordWarpGemm


def _moment_slots(problem: Problem, config: Config, chip: Chip) -> Slots | None:
    """A block takes only one tile, so none share a part."""
    if problem.epilogue.norm:
        return None
    sets, pixels = set_count(problem), tiled_pixels(problem, config, chip)
    set_tiles = ceil_div(pixels // sets, config.pixels) if sets == 1 or pixels // sets % config.pixels == 0 else None
    return slots_for(problem, set_tiles, pixels, config.pixels // config.warp_pixels)


class Block:
    """A block's tile and buffers, and the parts that work on them. It is launched with so many `warps`."""

    def __init__(self, spec: KernelSpec, config: Config, chip: Chip, warps: int) -> None:
        self._spec, self._config, self._chip, self.memory = spec, config, chip, memory_for(spec, config, chip)
        self._instruction = config.instruction_for(spec, chip)
        self._row_bytes = config.depth * self._instruction.a_type.bytes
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
        kind = CpAsyncPatchLoader if is_copied(spec.input, instruction, self._chip) else StagedPatchLoader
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
        slots, buffer = partial(_moment_slots, config=config, chip=self._chip), self._buffers + warp * staging.bytes
        parts = MomentParts(slots, warp // across) if self._spec.output.gives_moments else None
        return gemm, WarpWriter(staging, self.runs, buffer, self._lane, self._chip.lanes, parts)


FPROP = Fprop(packing, may_overflow=has_fp16_sums, moment_slots=_moment_slots)


@algorithm(configs, work, FPROP, Wgrad(as_gemm))
def portable(spec: KernelSpec, config: Config, chip: Chip) -> None:
    block = Block(spec, config, chip, config.warps)
    gemm, writer = block.summing(PrefetchingWarpGemm if prefetches(spec, config, chip) else WarpGemm, block.warp)
    filters, pixels = block.feeds(gemm)
    stages, copies = block.memory.stages, block.memory.has_copies

    def finish_loading() -> None:
        pixels.finish()
        filters.finish()
        if copies:
            commit_copies()

    def publish(pending_steps: int) -> None:
        if copies:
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

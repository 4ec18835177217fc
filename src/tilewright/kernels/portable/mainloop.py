"""Implicit GEMM for any chip and any problem, on whichever warp-level instruction the chip has for the type.

Tiles:    `filters` by a run of `pixels` consecutive output pixels, one for each block. Each warp sums a rectangle.
Memory:   two buffers, each with `depth` terms of both operands. While one is multiplied, the next step's
          operands are on their way to the other: through registers, or past them where the chip and the layout allow.
          The epilogue then reuses the buffers.
Barriers: one for the whole block in each step, which both publishes the new buffer and frees the old.

In `portable` every warp both loads and multiplies. In `specialised` those are the jobs of different warps.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from tilewright.kernels.core.algorithm import Unsuitable, algorithm
from tilewright.kernels.portable.configs import (
    Config,
    configs,
    has_fp16_sums,
    packing,
    promotion_terms,
    shared_bytes,
    step_count,
    work,
)
from tilewright.kernels.proposers.fprop import Fprop
from tilewright.kernels.proposers.wgrad import Wgrad
from tilewright.lang import Int, Value, loop, otherwise, shared, sync_block, thread_index, warp_index, when
from tilewright.problem import Problem, as_gemm
from tilewright.targets import Chip
from tilewright.targets.capabilities import follow_previous_kernel
from tilewright.tiles.core.pixels import LinearPixels
from tilewright.tiles.core.schedule import Schedule
from tilewright.tiles.core.spec import KernelSpec
from tilewright.tiles.epilogue.fallback import Reach, exact_fragment
from tilewright.tiles.epilogue.moments import MomentParts, Slots, linear_set_tiles, slots_for
from tilewright.tiles.epilogue.warp_writer import WarpBuffer, WarpWriter
from tilewright.tiles.warp.operands import Filters, Image
from tilewright.tiles.warp.pixel_loaders import GradientLoader, WgradIm2colLoader
from tilewright.tiles.warp.rows import rows_for
from tilewright.tiles.warp.staged_loader import ChunkLoader, CpAsyncLoader, loader_for
from tilewright.tiles.warp.warp_gemm import Chunks, PrefetchingWarpGemm, WarpGemm, WordWarpGemm


def _moment_slots(problem: Problem, config: Config, chip: Chip) -> Slots | None:
    """A block takes only one tile, so none share a part."""
    if problem.epilogue.norm:
        return None
    return slots_for(
        problem, linear_set_tiles(problem, config.pixels), problem.pixels, config.pixels // config.warp_pixels
    )


class Block:
    """A block's tile and buffers, and the parts that work on them. It is launched with so many `warps`."""

    def __init__(self, spec: KernelSpec, config: Config, chip: Chip, warps: int) -> None:
        self._spec, self._config, self._chip = spec, config, chip
        self._instruction, self.runs = config.instruction_for(spec, chip), LinearPixels(spec.window, config.pixels)
        self._row_bytes = config.depth * self._instruction.a_type.bytes
        self._rows = rows_for(self._instruction, self._row_bytes)
        schedule = Schedule(spec, config, self.runs, lambda problem: step_count(problem, config, chip))
        schedule.launch_each(warps * chip.lanes)
        self._buffers = shared("buffers", shared_bytes(spec, config, chip), alignment_bytes=1024)
        self.warp, self._lane = warp_index().named("warp"), (thread_index() % chip.lanes).named("lane")
        self.tile = schedule.first()

    def buffer(self, which: Int) -> Value:
        return self._buffers + which * ((self._config.filters + self._config.pixels) * self._rows.pitch_bytes)

    def pixels_in(self, buffer: Value) -> Value:
        """The filters come first."""
        return buffer + self._config.filters * self._rows.pitch_bytes

    def tiles_in(self, buffer: Value) -> tuple[Chunks, Chunks]:
        filters, pixels = (partial(self._rows.chunk, tile) for tile in (buffer, self.pixels_in(buffer)))
        return filters, pixels

    def loaders(self) -> list[ChunkLoader]:
        """Of the filters and of the pixels, for the block's first `config.warps` warps."""
        spec, config, instruction = self._spec, self._config, self._instruction
        kinds: list[Callable[..., ChunkLoader]] = [partial(WgradIm2colLoader, spec), partial(GradientLoader, spec)]
        if not spec.layer:
            filters = Filters(spec.weight, instruction.b_type, spec.window.index_type)
            operands = filters, Image(spec.input, instruction.a_type, self.runs)
            kinds = [partial(loader_for(each.tensor.access, instruction, self._chip), each) for each in operands]
        return [
            kind(instruction, rows, self._row_bytes, config.warps * self._chip.lanes, self.tile)
            for kind, rows in zip(kinds, (config.filters, config.pixels), strict=True)
        ]

    def summing(self, kind: type[WarpGemm], warp: Value) -> tuple[WarpGemm, WarpWriter]:
        """For one of the `config.warps` warps that multiply."""
        config, terms = self._config, promotion_terms(self._spec, self._config, self._chip)
        across, size = config.filters // config.warp_filters, (config.warp_pixels, config.warp_filters)
        origin = warp // across * config.warp_pixels, warp % across * config.warp_filters
        kind = WordWarpGemm if self._instruction.takes_words else kind
        gemm = kind(self._instruction, size, origin, self._lane, self._row_bytes, terms and terms // config.depth)
        staging = WarpBuffer(self._spec.output, *size)
        slots, buffer = partial(_moment_slots, config=config, chip=self._chip), self._buffers + warp * staging.bytes
        parts = MomentParts(slots, warp // across) if self._spec.output.gives_moments else None
        return gemm, WarpWriter(staging, self.runs, buffer, self._lane, self._chip.lanes, parts)


FPROP = Fprop(packing, may_overflow=has_fp16_sums, moment_slots=_moment_slots)


@algorithm(configs, work, FPROP, Wgrad(as_gemm))
def portable(spec: KernelSpec, config: Config, chip: Chip) -> None:
    block = Block(spec, config, chip, config.warps)
    filters, pixels = block.loaders()

    def starts(buffer: Value) -> list[Callable[[], None]]:
        return [partial(pixels.start, block.pixels_in(buffer)), partial(filters.start, buffer)]

    def finish_loading() -> None:
        pixels.finish()
        filters.finish()
        sync_block()

    direct = isinstance(filters, CpAsyncLoader) and isinstance(pixels, CpAsyncLoader)
    gemm, writer = block.summing(PrefetchingWarpGemm if direct else WarpGemm, block.warp)
    follow_previous_kernel(chip)

    with writer.storing(gemm.fragments, block.tile):
        for start in starts(block.buffer(0)):
            start()
        finish_loading()
        for step in gemm.steps(block.tile.steps):
            current, following = block.buffer(step & 1), block.buffer(step & 1 ^ 1)
            gemm.accumulate(*block.tiles_in(current), meanwhile=starts(following))
            finish_loading()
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
        filters, pixels = block.loaders()
        for step in loop(0, block.tile.steps, name="step"):
            buffer = block.buffer(step & 1)
            pixels.start(block.pixels_in(buffer))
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
                gemm.accumulate(*block.tiles_in(block.buffer(step & 1)), meanwhile=())
            sync_block()
            exact_fragment(spec.fallback, gemm.fragments[0], block.runs, block.tile)

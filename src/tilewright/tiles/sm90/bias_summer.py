"""Sums a bias's gradient from the stages of a weight gradient's pipeline, with the producers' idle warps.

A stage holds the output's gradient at `depth` pixels. A thread keeps to one chunk of eight filters, and the threads
that share a chunk take its pixels in turns. Each leaves a part of its own, so no thread waits for another:

    thread     0  1  2  3    4  5  6  7   ...  92 93 94 95      (a tile of 32 filters)
    chunk      0  1  2  3    0  1  2  3         0  1  2  3
    pixels     0, 24, 48     1, 25, 49          23, 47

All the tiles in a row of the weight load the same gradient. A few of them share out its pixels too, since wgmma leaves
little of shared memory's time, and a stage that is summed for long would hold up the products.
"""

from __future__ import annotations

from tilewright.lang import Value, Variable, about, f32, load, loop, parameter, sync_warp, u32x4, unpack, when
from tilewright.problem import Problem, ceil_div, layer_of
from tilewright.targets.nvidia.swizzle import CHUNK_BYTES, swizzled
from tilewright.targets.nvidia.threads import LANES, WARPGROUP_WARPS
from tilewright.tiles.core.schedule import Tile
from tilewright.tiles.core.smem_layouts import MnMajor
from tilewright.tiles.core.spec import KernelSpec
from tilewright.tiles.core.tiling import Tiling
from tilewright.tiles.epilogue.bias_parts import BiasParts
from tilewright.tiles.sm90.pipeline import Loader, Pipeline
from tilewright.tiles.sm90.roles import CooperativeRoles, RegisterBudget

# All of the producers' warps but the first, which starts the copies.
SUMMING_WARPS = WARPGROUP_WARPS - 1

CHUNK_FILTERS, LOADS_IN_FLIGHT = 8, 3

# The producers get more registers than they need for TMA alone.
SUMMING_BUDGET = RegisterBudget(producer_groups=1, producer_registers=72, consumer_registers=216)


def _block_sharers(tiling: Tiling) -> int:
    return SUMMING_WARPS * LANES // (tiling.pixels // CHUNK_FILTERS)


def sharers(gemm: Problem, tiling: Tiling) -> int:
    """How many threads share a chunk in all of a row's tiles, which is how many parts each split leaves."""
    tiles = min(ceil_div(gemm.filters, tiling.filters), ceil_div(tiling.depth, _block_sharers(tiling)))
    return tiles * _block_sharers(tiling)


class BiasSummer:
    """One of the `pipeline`'s readers, to which `loader` brings the gradient."""

    def __init__(
        self, spec: KernelSpec, tiling: Tiling, roles: CooperativeRoles, pipeline: Pipeline, loader: Loader
    ) -> None:
        assert isinstance(loader.layout, MnMajor)
        self._spec, self._pipeline, self._loader, self._layout = spec, pipeline, loader, loader.layout
        thread, chunks = (roles.producer_warp - 1) * LANES + roles.lane, self._layout.rows // CHUNK_FILTERS
        self._filter, self._turn_in_block = thread % chunks * CHUNK_FILTERS, thread // chunks
        self._tiling, self._sharers = tiling, parameter("sharers", lambda gemm: sharers(gemm, tiling))

    def sum(self, tile: Tile) -> None:
        """Releases the tile's stages, whether or not it is one of those that share the sums."""
        pipeline, in_block = self._pipeline, _block_sharers(self._tiling)
        turn = tile.first_filter // self._tiling.filters * in_block + self._turn_in_block
        takes_part = (self._turn_in_block < in_block) & (turn < self._sharers)
        totals = [Variable("bias_sum", 0.0) for _ in range(CHUNK_FILTERS)]
        for _ in loop(0, tile.steps, name="step"):
            with pipeline.consumer_wait() as stage:
                with when(takes_part):
                    self._add(stage[self._loader].address, turn, totals)
                sync_warp()
                pipeline.release(pipeline.index)
        self._store(tile, turn, totals, takes_part)

    def _add(self, start: Value, turn: Value, totals: list[Variable]) -> None:
        layout, type, within = self._layout, self._spec.input.type, self._filter % self._layout.panel_rows
        start += layout.row_offset_bytes(self._filter - within) + within // CHUNK_FILTERS * CHUNK_BYTES
        line_bytes, step = layout.depth_offset_bytes(1), self._sharers
        for first in loop(turn, layout.depth, step * LOADS_IN_FLIGHT, "pixel"):
            pixels = (first + each * step for each in range(LOADS_IN_FLIGHT))
            chunks = [load(u32x4, swizzled(start + at * line_bytes, line_bytes), at < layout.depth) for at in pixels]
            for total, *values in zip(totals, *(unpack(chunk, type) for chunk in chunks), strict=True):
                total.set(total + sum((each.to(f32) for each in values[1:]), values[0].to(f32)))

    def _store(self, tile: Tile, turn: Value, totals: list[Variable], takes_part: Value) -> None:
        with about(layer_of):
            parts, group_filters = BiasParts(), parameter("group_filters", lambda layer: layer.group_filters)
        first = tile.pixels * self._layout.rows + self._filter
        group_start = tile.batch[0] * group_filters if self._spec.input.batch_axes else 0
        part = turn + (tile.batch[-1] * self._sharers if self._spec.split else 0)
        for index, total in enumerate(totals):
            parts.store(part, first + group_start + index, total, takes_part & (first + index < group_filters))

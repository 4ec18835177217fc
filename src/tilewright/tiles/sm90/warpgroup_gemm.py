"""One warpgroup's share of one tile, summed by wgmma.

Usually the filters take wgmma's 64-row side and the pixels its other side, which may be any multiple of 8, so that
tiles can be sized to fill the last wave of blocks. Filter counts that are far from a multiple of 64 do the opposite.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from tilewright.lang import Int, Registers, Value, Variable, f32, loop, when
from tilewright.targets.nvidia import mma, wgmma
from tilewright.tiles.core.fragment import Fragment
from tilewright.tiles.core.promotion import clear, promote, promoted_steps
from tilewright.tiles.core.smem_layouts import SharedTile
from tilewright.tiles.core.spec import PROMOTION_TERMS, ProductSpec
from tilewright.tiles.core.tiling import HopperTiling
from tilewright.tiles.sm90.pipeline import Pipeline, Stage
from tilewright.tiles.sm90.roles import CooperativeRoles


def _keeps_totals(spec: ProductSpec) -> bool:
    return spec.long_sum or spec.is_fp8


def sum_registers(spec: ProductSpec, tiling: HopperTiling) -> int:
    rows, columns = tiling.group_shape
    return rows // wgmma.ROWS * columns // 2 * (2 if _keeps_totals(spec) else 1)


class WarpgroupGemm:
    """One tile's accumulators, and the wgmma calls that add pipeline stages to them and release those stages."""

    def __init__(
        self, spec: ProductSpec, tiling: HopperTiling, roles: CooperativeRoles, pipelines: Sequence[Pipeline]
    ) -> None:
        assert spec.types is not None
        self._types = spec.types if tiling.on_rows == "pixels" else spec.types[::-1]
        self._spec, self._tiling, self._roles = spec, tiling, roles
        rows, self._columns = tiling.group_shape
        blocks, length = range(rows // wgmma.ROWS), self._columns // 2
        self._sums = [Registers("sums", spec.sum_type, length) for _ in blocks]
        self._totals = [Registers("totals", f32, length) for _ in blocks] if _keeps_totals(spec) else self._sums
        self._started = Variable("started", False)
        self._held = {pipeline: Variable("held_stage", -1) for pipeline in pipelines}

        self.fragments = [self._fragment(block, [totals]) for block, totals in enumerate(self._totals)]

    def _fragment(self, first_block: int, blocks: Sequence[Registers]) -> Fragment:
        """This warp's share of some blocks of 64 rows."""
        roles, registers = self._roles, {}
        for (block, totals), index in itertools.product(enumerate(blocks), range(self._columns // 2)):
            down, across = mma.register_offset(index)
            registers[block * wgmma.ROWS + down, across] = totals, index
        row = roles.first_row + roles.warp_in_group * wgmma.WARP_ROWS + first_block * wgmma.ROWS
        size = (len(blocks) - 1) * wgmma.ROWS + wgmma.WARP_ROWS, self._columns
        fragment = Fragment(size, (row, 0), mma.lane_origin(roles.lane), registers)
        return fragment if self._tiling.on_rows == "pixels" else fragment.transposed()

    @property
    def accumulators(self) -> Fragment:
        """All of `fragments` as one."""
        return self._fragment(0, self._totals)

    def steps(self, count: Int, terms: int, halfway: Callable[[], None] | None) -> Iterator[Value]:
        """The mainloop: `count` steps that each add `terms` terms to every sum. The middle one calls `halfway`."""
        if self._spec.long_sum:
            restart = partial(self._started.set, False)
            steps = promoted_steps(count, PROMOTION_TERMS // terms, self._sums, self._totals, restart, self._drain)
        else:
            clear(self._totals if self._spec.is_fp8 else [])
            steps = loop(0, count, name="step")
        for step in steps:
            if halfway:
                with when(step == count // 2):
                    halfway()
            yield step

    @contextmanager
    def consumer_wait(self, pipeline: Pipeline) -> Iterator[Stage]:
        """A pipeline's next stage. It is released when the products that read it are done, one `accumulate` later."""
        with pipeline.consumer_wait() as stage:
            yield stage
            self._held[pipeline].set(pipeline.index)

    def accumulate(self, filters: SharedTile, pixels: SharedTile) -> None:
        a, b = (filters, pixels) if self._tiling.on_rows == "filters" else (pixels, filters)
        a = replace(a, address=a.address + self._roles.first_row // wgmma.ROWS * a.layout.block_bytes)
        multiply = wgmma.Wgmma(*self._types, self._columns, a.layout.transposed, b.layout.transposed)
        a_start, b_start = a.descriptor().named("a_descriptor"), b.descriptor().named("b_descriptor")
        wgmma.wgmma_fence()
        for channel in range(0, self._tiling.depth, multiply.depth):
            b_step = wgmma.advanced(b_start, b.layout.depth_offset_bytes(channel))
            for block, sums in enumerate(self._sums):
                a_step = wgmma.advanced(a_start, block * a.layout.block_bytes + a.layout.depth_offset_bytes(channel))
                multiply(sums, a_step, b_step, self._started if channel == 0 else True)
        wgmma.wgmma_commit()
        if self._spec.is_fp8:
            # Hopper adds fp8 products with only 14 bits or so. Meanwhile the other warpgroup has the tensor cores.
            self._drain()
            promote(self._sums, self._totals)
            wgmma.wgmma_wait(0, *self._totals)
            return
        self._started.set(True)
        # The products just started keep the tensor cores busy while the ones before are waited for.
        wgmma.wgmma_wait(1)
        self._release()

    def finish(self) -> None:
        """After this, `fragments` holds the sums."""
        if not self._spec.long_sum:
            self._drain()

    def _drain(self) -> None:
        wgmma.wgmma_wait(0, *self._sums)
        self._release()

    def _release(self) -> None:
        for pipeline, held in self._held.items():
            pipeline.release(held)
            held.set(-1)

"""One warpgroup's accumulators, and the wgmma calls that add a pipeline's stages to them and release those stages."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tilewright.lang import Registers, Type, Variable
from tilewright.targets.nvidia import mma, wgmma
from tilewright.tiles.core.fragment import Fragment
from tilewright.tiles.core.smem_layouts import SharedTile
from tilewright.tiles.sm90.pipeline import Pipeline, Stage
from tilewright.tiles.sm90.roles import CooperativeRoles


class WarpgroupSums:
    """The warpgroup's share of `a @ b.T` has this `shape`. Its rows come in blocks of 64, with registers for each."""

    def __init__(
        self,
        roles: CooperativeRoles,
        types: tuple[Type, Type],
        sum_type: Type,
        shape: tuple[int, int],
        pipelines: Sequence[Pipeline],
    ) -> None:
        self._roles, self._types, (self._rows, self._columns) = roles, types, shape
        self._sums = self._registers("sums", sum_type)
        self._totals = self._declare_totals()
        self._started = Variable("started", False)
        self._held = {pipeline: Variable("held_stage", -1) for pipeline in pipelines}

    def _registers(self, name: str, type: Type) -> list[Registers]:
        return [Registers(name, type, self._columns // 2) for _ in range(self._rows // wgmma.ROWS)]

    def _declare_totals(self) -> list[Registers]:
        """The registers that hold the result in the end."""
        return self._sums

    def _fragment(self, first_block: int, blocks: Sequence[Registers]) -> Fragment:
        """This warp's share of some blocks of 64 rows."""
        roles, registers = self._roles, {}
        for (block, totals), index in itertools.product(enumerate(blocks), range(self._columns // 2)):
            down, across = mma.register_offset(index)
            registers[block * wgmma.ROWS + down, across] = totals, index
        row = roles.first_row(self._rows) + roles.warp_in_group * wgmma.WARP_ROWS + first_block * wgmma.ROWS
        size = (len(blocks) - 1) * wgmma.ROWS + wgmma.WARP_ROWS, self._columns
        return Fragment(size, (row, 0), mma.lane_origin(roles.lane), registers)

    @property
    def accumulators(self) -> Fragment:
        """This warp's share of all the blocks."""
        return self._fragment(0, self._totals)

    @contextmanager
    def consumer_wait(self, pipeline: Pipeline) -> Iterator[Stage]:
        """A pipeline's next stage. It is released when the products that read it are done, one step later."""
        with pipeline.consumer_wait() as stage:
            yield stage
            self._held[pipeline].set(pipeline.index)

    def _multiply(self, a: SharedTile, b: SharedTile, blocks: Sequence[Registers], started: Variable) -> None:
        """Starts the products of one step, as one group. They replace the `blocks` of sums until `started` is set."""
        a = replace(a, address=a.address + self._roles.first_row(self._rows) // wgmma.ROWS * a.layout.block_bytes)
        multiply = wgmma.Wgmma(*self._types, self._columns, a.layout.transposed, b.layout.transposed)
        a_start, b_start = a.descriptor().named("a_descriptor"), b.descriptor().named("b_descriptor")
        wgmma.wgmma_fence()
        for channel in range(0, a.layout.depth, multiply.depth):
            b_step = wgmma.advanced(b_start, b.layout.depth_offset_bytes(channel))
            for block, sums in enumerate(blocks):
                a_step = wgmma.advanced(a_start, block * a.layout.block_bytes + a.layout.depth_offset_bytes(channel))
                multiply(sums, a_step, b_step, started if channel == 0 else True)
        wgmma.wgmma_commit()

    def _overlap(self, started: Variable) -> None:
        """The products just started keep the tensor cores busy while the ones before are waited for."""
        started.set(True)
        wgmma.wgmma_wait(1)
        self._release()

    def _drain(self) -> None:
        wgmma.wgmma_wait(0, *self._sums)
        self._release()

    def _release(self) -> None:
        for pipeline, held in self._held.items():
            pipeline.release(held)
            held.set(-1)

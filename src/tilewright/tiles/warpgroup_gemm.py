"""One warpgroup's share of one tile, summed by wgmma.

Filters take wgmma's 64-row side and pixels its other side, which may be any multiple of 8. Tiles can then be sized so
that the last wave of blocks is full.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tilewright.lang import Int, Registers, Value, Variable, f32, loop, minimum
from tilewright.targets.nvidia import wgmma
from tilewright.tiles.crew import Crew
from tilewright.tiles.form import PROMOTION_TERMS, Form, Tiling
from tilewright.tiles.fragment import Fragment
from tilewright.tiles.layouts import SharedTile
from tilewright.tiles.ring import Ring, Stage

# Of a consumer's 232 registers, the rest go to addresses, cursors and the epilogue.
MAX_SUM_REGISTERS = 192


def sum_registers(form: Form, tiling: Tiling) -> int:
    return tiling.group_filters // wgmma.ROWS * tiling.pixels // 2 * (2 if form.long_sum else 1)


class WarpgroupGemm:
    def __init__(self, form: Form, tiling: Tiling, crew: Crew, rings: Sequence[Ring]) -> None:
        self._form, self._tiling, self._crew = form, tiling, crew
        blocks, length = range(tiling.group_filters // wgmma.ROWS), tiling.pixels // 2
        self._sums = [Registers("sums", f32, length) for _ in blocks]
        self._totals = [Registers("totals", f32, length) for _ in blocks] if form.long_sum else self._sums
        self._started = Variable("started", False)
        self._held = {ring: Variable("held_stage", -1) for ring in rings}

        row, column = wgmma.lane_origin(crew.lane)
        registers = {}
        for block, totals in enumerate(self._totals):
            for index in range(length):
                down, across = wgmma.register_offset(index)
                registers[across, block * wgmma.ROWS + down] = totals, index
        self.fragment = Fragment(column, crew.first_filter + crew.warp_in_group * wgmma.WARP_ROWS + row, registers)

    def steps(self, count: Int, terms: int) -> Iterator[Value]:
        """The main loop: `count` steps, each of which adds `terms` terms to every sum."""
        if not self._form.long_sum:
            yield from loop(0, count, name="step")
            return
        for totals in self._totals:
            for index in range(len(totals)):
                totals[index] = 0.0
        period = PROMOTION_TERMS // terms
        for first in loop(0, count, period, "first_step"):
            yield from loop(first, minimum(first + period, count), name="step")
            self._drain()
            for totals, sums in zip(self._totals, self._sums, strict=True):
                for index in range(len(sums)):
                    totals[index] += sums[index]
            self._started.set(False)

    @contextmanager
    def reading(self, ring: Ring) -> Iterator[Stage]:
        """A ring's next stage. It is handed back when the products that read it are done, one `accumulate` later."""
        with ring.reading() as stage:
            yield stage
            self._held[ring].set(ring.index)

    def accumulate(self, filters: SharedTile, pixels: SharedTile) -> None:
        a, b = filters.layout, pixels.layout
        multiply = wgmma.Wgmma(self._form.type, self._tiling.pixels, a.transposed, b.transposed)
        a_start = a.descriptor(filters.shifted(self._crew.first_filter).address).named("filters_descriptor")
        b_start = b.descriptor(pixels.address).named("pixels_descriptor")
        wgmma.wgmma_fence()
        for channel in range(0, self._tiling.depth, multiply.depth):
            b_step = wgmma.advanced(b_start, b.depth_offset_bytes(channel))
            for block, sums in enumerate(self._sums):
                a_step = wgmma.advanced(
                    a_start, block * wgmma.ROWS * a.depth * a.itemsize + a.depth_offset_bytes(channel)
                )
                multiply(sums, a_step, b_step, self._started if channel == 0 else True)
        wgmma.wgmma_commit()
        self._started.set(True)
        # The products just started keep the tensor cores busy while the ones before are waited for.
        wgmma.wgmma_wait(1)
        self._release()

    def finish(self) -> Fragment:
        if not self._form.long_sum:
            self._drain()
        return self.fragment

    def _drain(self) -> None:
        wgmma.wgmma_wait(0, *self._sums)
        self._release()

    def _release(self) -> None:
        for ring, held in self._held.items():
            ring.release(held)
            held.set(-1)

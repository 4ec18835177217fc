"""One warpgroup's share of one tile, summed by wgmma.

Usually the filters take wgmma's 64-row side and the pixels its other side, which may be any multiple of 8, so that
tiles can be sized to fill the last wave of blocks. Filter counts that are far from a multiple of 64 do the opposite.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tilewright.lang import Int, Registers, Value, f32, loop, when
from tilewright.targets.nvidia import wgmma
from tilewright.tiles.core.fragment import Fragment
from tilewright.tiles.core.promotion import clear, promote, promoted_steps
from tilewright.tiles.core.smem_layouts import SharedTile
from tilewright.tiles.core.spec import PROMOTION_TERMS, ProductSpec
from tilewright.tiles.core.tiling import HopperTiling
from tilewright.tiles.sm90.pipeline import Pipeline
from tilewright.tiles.sm90.roles import CooperativeRoles
from tilewright.tiles.sm90.warpgroup_sums import WarpgroupSums


def _keeps_totals(spec: ProductSpec) -> bool:
    return spec.long_sum or spec.is_fp8


def sum_registers(spec: ProductSpec, tiling: HopperTiling) -> int:
    rows, columns = tiling.group_shape
    return rows // wgmma.ROWS * columns // 2 * (2 if _keeps_totals(spec) else 1)


class WarpgroupGemm(WarpgroupSums):
    """The sums of a tile of pixels and filters. Those that are long, or of fp8, are promoted into totals."""

    def __init__(
        self, spec: ProductSpec, tiling: HopperTiling, roles: CooperativeRoles, pipelines: Sequence[Pipeline]
    ) -> None:
        assert spec.types is not None
        self._spec, self._tiling = spec, tiling
        types = spec.types if tiling.on_rows == "pixels" else spec.types[::-1]
        super().__init__(roles, types, spec.sum_type, tiling.group_shape, pipelines)
        self.fragments = [self._fragment(block, [totals]) for block, totals in enumerate(self._totals)]

    def _declare_totals(self) -> list[Registers]:
        return self._registers("totals", f32) if _keeps_totals(self._spec) else self._sums

    def _fragment(self, first_block: int, blocks: Sequence[Registers]) -> Fragment:
        fragment = super()._fragment(first_block, blocks)
        return fragment if self._tiling.on_rows == "pixels" else fragment.transposed()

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

    def accumulate(self, filters: SharedTile, pixels: SharedTile) -> None:
        a, b = (filters, pixels) if self._tiling.on_rows == "filters" else (pixels, filters)
        self._multiply(a, b, self._sums, self._started)
        if not self._spec.is_fp8:
            return self._overlap(self._started)
        # Hopper adds fp8 products with only 14 bits or so. Meanwhile the other warpgroup has the tensor cores.
        self._drain()
        promote(self._sums, self._totals)
        return wgmma.wgmma_wait(0, *self._totals)

    def finish(self) -> None:
        """After this, `fragments` holds the sums."""
        if not self._spec.long_sum:
            self._drain()

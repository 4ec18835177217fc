"""One warpgroup's share of one tile of Winograd's F(2,3), which needs no more accumulators than outputs.

A pair of rows has four sums of products, and its outputs are m0 + m1 + m2 and m1 - m2 - m3. So the upper row's
registers first sum m1, and the lower's m2. Both are replaced by their sum and difference, and then take m0 and -m3.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilewright.lang import Registers, Variable, multiply_add
from tilewright.targets.nvidia import wgmma
from tilewright.tiles.core.fragment import Fragment
from tilewright.tiles.core.pixels import STRIP_WIDTH
from tilewright.tiles.core.smem_layouts import KMajor, SharedTile
from tilewright.tiles.core.spec import ProductSpec
from tilewright.tiles.sm90.pipeline import Pipeline
from tilewright.tiles.sm90.roles import CooperativeRoles
from tilewright.tiles.sm90.warpgroup_sums import WarpgroupSums

# The transforms halve both the inputs and the filters.
SCALE = 4.0


class WinogradGemm(WarpgroupSums):
    """The sums of 64 filters, for a strip of so many `pixels`. Its upper and its lower rows each have registers."""

    def __init__(self, spec: ProductSpec, pixels: int, roles: CooperativeRoles, pipelines: Sequence[Pipeline]) -> None:
        assert spec.types is not None
        super().__init__(roles, spec.types, spec.sum_type, (wgmma.ROWS, pixels // 2), pipelines)
        self._pair = *self._sums, *self._registers("lower_sums", spec.sum_type)
        self._pair_started = self._started, Variable("lower_started", False)
        self.fragments = [self.accumulators]

    @property
    def accumulators(self) -> Fragment:
        """The upper and the lower rows in turns, as the image has them."""
        sides = [self._fragment(0, [each]).transposed() for each in self._pair]
        registers = {
            (2 * pixel - pixel % STRIP_WIDTH + side * STRIP_WIDTH, filter): register
            for side, own in enumerate(sides)
            for (pixel, filter), register in own.registers.items()
        }
        return replace(sides[0], size=(2 * self._columns, wgmma.WARP_ROWS), registers=dict(sorted(registers.items())))

    def accumulate(self, side: int, filters: SharedTile, patch: SharedTile) -> None:
        """Into the upper rows' registers, or for `side` 1 the lower's. It reads every other row of the patch."""
        assert isinstance(patch.layout, KMajor)
        pixels = replace(patch, layout=replace(patch.layout, pitch=2 * patch.layout.pitch))
        self._multiply(filters, pixels, [self._pair[side]], self._pair_started[side])
        self._overlap(self._pair_started[side])

    def _settled(self) -> tuple[Registers, ...]:
        wgmma.wgmma_wait(0, *self._pair)
        self._release()
        return self._pair

    def mix(self) -> None:
        """Comes between the two rounds. Each value replaces one at once, or the compiler would copy all the sums."""
        upper, lower = self._settled()
        for index in range(len(upper)):
            upper[index] += lower[index]
            lower[index] = multiply_add(lower[index], -2.0, upper[index])

    def finish(self) -> None:
        for sums in self._settled():
            for index in range(len(sums)):
                sums[index] *= SCALE

"""Ways to cut a problem into tiles."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tilewright.tiles.core.settings import SameBits, Variant


@dataclass(frozen=True)
class Tiling:
    """A block computes tiles of `filters` by `pixels` outputs, taking `depth` terms of each sum in one step."""

    filters: SameBits[int]
    pixels: SameBits[int]
    depth: Variant[int]

    @property
    def blocks_sharing_filters(self) -> int:
        return 1

    @property
    def blocks_sharing_pixels(self) -> int:
        return 1

    @property
    def cluster(self) -> int:
        return self.blocks_sharing_filters * self.blocks_sharing_pixels


@dataclass(frozen=True)
class HopperTiling(Tiling):
    # The operand on wgmma's side of 64 rows. The other's tile may be any multiple of 8.
    on_rows: Variant[SameBits[Literal["filters", "pixels"]]]
    # The two consumer warpgroups take whole tiles in turns, instead of half of each tile's rows.
    pingpong: Variant[SameBits[bool]]
    # The operand that a pair of blocks have in common. Each loads half of it into both.
    multicast: SameBits[Literal["none", "filters", "pixels"]]
    # TMA stores a tile in this many passes, from a buffer that much smaller. With none, threads store it.
    store_passes: SameBits[int]

    @property
    def group_shape(self) -> tuple[int, int]:
        """One warpgroup's share of a tile, as wgmma's rows and columns."""
        rows, columns = (self.filters, self.pixels) if self.on_rows == "filters" else (self.pixels, self.filters)
        return rows if self.pingpong else rows // 2, columns

    @property
    def blocks_sharing_filters(self) -> int:
        return 2 if self.multicast == "filters" else 1

    @property
    def blocks_sharing_pixels(self) -> int:
        return 2 if self.multicast == "pixels" else 1

"""A warp's moments of its 16 filters, from the swizzled buffer that TMA will store.

A lane takes four filters of every eighth pixel. Those of its pixels that exist come first.

    lanes 0..7    filters 0..3    pixels 0, 8, 16 ..  to  7, 15, 23 ..
    lanes 8..15   filters 4..7    the same
"""

from __future__ import annotations

from tilewright.lang import VECTORS, Type, Value, f32, load, loop, minimum, select, unpack, when
from tilewright.lang.reductions import lanes_sum
from tilewright.problem import ceil_div
from tilewright.targets.nvidia import wgmma
from tilewright.targets.nvidia.swizzle import swizzled
from tilewright.tiles.core.pixels import STRIP_WIDTH, BoxedPixels
from tilewright.tiles.core.schedule import Tile
from tilewright.tiles.epilogue.moments import ROWS_IN_FLIGHT, Distances, MomentParts, Moments
from tilewright.tiles.sm90.roles import CooperativeRoles

LANE_FILTERS = 4


class StagedMoments:
    """For one block of 64 filters of a tile, from `first_filter` on. Its first piece is now staged at `buffer`."""

    def __init__(
        self,
        type: Type,
        roles: CooperativeRoles,
        parts: MomentParts,
        pixels: BoxedPixels,
        tile: Tile,
        first_filter: Value,
        buffer: Value,
    ) -> None:
        self._type, self._column, self._row_bytes = type, roles.lane % STRIP_WIDTH, wgmma.ROWS * type.bytes
        filter = roles.warp_in_group * wgmma.WARP_ROWS + roles.lane // STRIP_WIDTH * LANE_FILTERS
        self._offset = swizzled(self._column * self._row_bytes + filter * type.bytes, self._row_bytes)
        self._length = pixels.column_length(tile.pixels, self._column)
        self._part = parts.of(tile, first_filter + filter + self._column, self._column < LANE_FILTERS)
        self._sums = [*map(Distances, self._values(buffer + filter * type.bytes))]

    def _values(self, address: Value, mask: Value | bool = True) -> list[Value]:
        vector = load(VECTORS[LANE_FILTERS * self._type.bytes], address, mask)
        return [each.to(f32) for each in unpack(vector, self._type)]

    def add(self, buffer: Value, first_pixel: int, pixels: int) -> None:
        """A piece with so many of the tile's pixels."""
        rows = pixels // STRIP_WIDTH
        length, together = (
            minimum(self._length - first_pixel // STRIP_WIDTH, rows),
            ceil_div(rows, ceil_div(rows, ROWS_IN_FLIGHT)),
        )
        for first in loop(0, rows, together, "row"):
            start = buffer + self._offset + first * (STRIP_WIDTH * self._row_bytes)
            places = ((first + row < length, start + row * STRIP_WIDTH * self._row_bytes) for row in range(together))
            for exists, values in [(exists, self._values(address, exists)) for exists, address in places]:
                with when(exists):
                    for sums, value in zip(self._sums, values, strict=True):
                        sums.add(value - sums.pivot)

    def finish(self) -> None:
        """The eight lanes that share some filters add up their sums, and the first four each take one filter."""
        totals = [
            [each.pivot, *(lanes_sum(own, STRIP_WIDTH) for own in (each.plain, each.squares))] for each in self._sums
        ]
        own = totals[0]
        for index, others in enumerate(totals[1:], 1):
            own = [select(self._column == index, *pair) for pair in zip(others, own, strict=True)]
        self._part.merge(Moments.about(own[0], lanes_sum(self._length.to(f32), STRIP_WIDTH), *own[1:]))

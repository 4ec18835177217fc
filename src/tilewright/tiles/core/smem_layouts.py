"""How an operand's tile lies in shared memory, so that TMA can write it and wgmma can read it.

A tile has rows (filters or pixels) and a depth (the channels of one step).
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar

from tilewright.lang import Int, Value
from tilewright.problem import round_up
from tilewright.targets.nvidia import wgmma
from tilewright.targets.nvidia.dialect import SHARED_ALIGNMENT_BYTES
from tilewright.targets.nvidia.swizzle import CHUNK_BYTES, swizzled


@dataclass(frozen=True)
class _Layout:
    rows: int
    depth: int
    itemsize: int

    @property
    def bytes(self) -> int:
        return self.rows * self.depth * self.itemsize

    @property
    def aligned_bytes(self) -> int:
        return round_up(self.bytes, SHARED_ALIGNMENT_BYTES)


@dataclass(frozen=True)
class KMajor(_Layout):
    """Each row's channels are adjacent. wgmma reads 8 adjacent rows, then moves on by `pitch` rows."""

    pitch: int = wgmma.GROUP_ROWS
    transposed: ClassVar[bool] = False

    def row_offset_bytes(self, row: Int) -> Int:
        return row * (self.depth * self.itemsize)

    @property
    def block_bytes(self) -> int:
        """From one wgmma's 64 rows to the next one's."""
        return wgmma.ROWS // wgmma.GROUP_ROWS * self.pitch * self.depth * self.itemsize

    def depth_offset_bytes(self, channel: int) -> int:
        return channel * self.itemsize

    def descriptor(self, address: Value) -> Value:
        row_bytes = self.depth * self.itemsize
        return wgmma.descriptor(address, row_bytes, self.pitch * row_bytes)


@dataclass(frozen=True)
class MnMajor(_Layout):
    """Panels of rows, in each of which one channel's values are adjacent: the tile of a transposed matrix."""

    panel_rows: int = wgmma.ROWS
    transposed: ClassVar[bool] = True

    def row_offset_bytes(self, row: Int) -> Int:
        """`row` must start a panel."""
        return row * (self.depth * self.itemsize)

    @property
    def block_bytes(self) -> int:
        return wgmma.ROWS * self.depth * self.itemsize

    def depth_offset_bytes(self, channel: int) -> int:
        return channel * self.panel_rows * self.itemsize

    def descriptor(self, address: Value) -> Value:
        line_bytes = self.panel_rows * self.itemsize
        return wgmma.descriptor(address, line_bytes, wgmma.GROUP_ROWS * line_bytes, self.depth * line_bytes)


Layout = KMajor | MnMajor


@dataclass(frozen=True)
class SharedTile:
    address: Value
    layout: Layout

    def shifted(self, rows: Int) -> SharedTile:
        return replace(self, address=self.address + self.layout.row_offset_bytes(rows))

    def descriptor(self) -> Value:
        return self.layout.descriptor(self.address)


def chunk_address(tile: Value, row_bytes: int, row: Value, chunk: Int) -> Callable[[int], Value]:
    """The address of a 16-byte chunk in a swizzled tile, as a function of how many rows below `row` it is."""
    offset = row * row_bytes + chunk * CHUNK_BYTES

    # The pattern repeats after 8 rows. Whole repeats stay outside the XOR, and so become an instruction's immediate.
    @cache
    def within_pattern(rows: int) -> Value:
        return tile + swizzled(offset + rows * row_bytes, row_bytes)

    return lambda rows: within_pattern(rows % 8) + rows // 8 * 8 * row_bytes

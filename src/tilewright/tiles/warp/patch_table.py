"""How the portable loop's patches lie in shared memory, and the table that says where each place comes from.

Beside mma.sync every other instruction costs about a cycle, so a tile works out its addresses only once.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.lang import (
    Int,
    Value,
    constant,
    i32,
    i64,
    load,
    loop,
    pack,
    parameter,
    select,
    store,
    sync_block,
    thread_index,
    u32,
    u32x4,
    u64,
    unpack,
)
from tilewright.problem import VECTOR_BYTES, ceil_div
from tilewright.tiles.core.divide import Divisor
from tilewright.tiles.core.input_view import InputView
from tilewright.tiles.core.schedule import Tile
from tilewright.tiles.core.spec import InputSpec, WindowSpec
from tilewright.tiles.warp.ribbons import Ribbons, column_offset_bytes, in_plane

# An entry of the table has a bit for each slice of taps.
MOST_SLICES = 31


def patch_taps(window: WindowSpec) -> int:
    return math.prod(window.taps[-2:])


@dataclass(frozen=True)
class PatchLayout:
    """Two patches with room for so many `places`, and then the table. A patch loads within so many `steps`."""

    places: int
    place_bytes: int
    threads: int
    steps: int

    @property
    def patch_bytes(self) -> int:
        return self.places * (self.place_bytes + VECTOR_BYTES)

    @property
    def span(self) -> int:
        """The places that the block loads if each thread takes one chunk."""
        return self.threads * VECTOR_BYTES // self.place_bytes

    @property
    def piece_chunks(self) -> int:
        """A thread's in each step."""
        return ceil_div(self.places, self.span * self.steps)

    @property
    def entries(self) -> int:
        """Whole pieces, and then an empty one for the steps that have nothing to load."""
        piece = self.piece_chunks * self.span
        return (ceil_div(self.places, piece) + 1) * piece

    @property
    def bytes(self) -> int:
        return 2 * self.patch_bytes + self.entries * u32x4.bytes


class Chunk(NamedTuple):
    """One of a patch. Its `destination` is negative if the tile does not need it. Unless `wanted`, it is zeros."""

    destination: Value
    source: Value
    wanted: Value


class PatchOffsets(NamedTuple):
    """What a thread adds to the table's destinations and sources for one patch, and the bit that it tests."""

    destination: Value
    source: Value
    bit: Value


class PatchTable:
    """For each place: its address, its offset in a patch, and a bit for each slice of taps that finds an input."""

    _UNNEEDED = -(1 << 30)

    def __init__(self, spec: InputSpec, layout: PatchLayout, ribbons: Ribbons, tile: Tile, address: Value) -> None:
        self._spec, self._layout, self._ribbons, self._tile, self.address = spec, layout, ribbons, tile, address
        self.input = InputView(spec)
        self._pitch_bytes = parameter("patch_pitch_bytes", lambda problem: ribbons.shape(problem).pitch_bytes)
        self._height = Divisor.declare("padded_height", lambda problem: ribbons.shape(problem).padded_size[1])
        self._first_row = self._stacked(0)[1].named("first_row")

    def _stacked(self, pixel: Int) -> tuple[Value, Value]:
        """The column of a padded ribbon that a pixel's first tap sees, and the row in the stack of them."""
        column, row, ribbon = self._ribbons.place(self._tile.pixels, pixel)
        across, down = in_plane(self._spec.window.stride, 1)
        return column * across, ribbon * self._height.value + row * down

    def offset(self, column: Int, row: Int) -> Value:
        across = column_offset_bytes(column, self._spec.window.stride[-1], self._layout.place_bytes)
        return self._pitch_bytes * row + across

    def pixel_offset(self, pixel: Value) -> Value:
        column, row = self._stacked(pixel)
        return self.offset(column, row - self._first_row)

    def _source(self, column: Value, stacked_row: Value) -> tuple[Value, Value]:
        input, window, (ribbon, row) = self.input, self.input.window, self._height.divmod(stacked_row)
        first_column, slices, sample, inside = self._ribbons.origin(ribbon)
        address = input.at_row(sample, self._tile.batch)
        corner = window.corner([first_column, constant(0, i32), *slices][: self._spec.rank])
        for axis, (start, at) in enumerate(zip(corner, (column, row), strict=False)):
            offset, exists = input.along(axis, start + at)
            address, inside = address + offset, inside & exists
        if not slices:
            return address, inside.to(u32)
        taps = range(self._spec.window.taps[0])
        bits = [(inside & window.resolve(2, corner[2] + window.dilation[2] * tap)[1]).to(u32) << tap for tap in taps]
        return address + corner[2].to(i64) * input.spatial[2], sum(bits[1:], bits[0])

    def fill(self) -> None:
        columns = Divisor.declare("patch_columns", lambda problem: self._ribbons.shape(problem).padded_size[0])
        reach = parameter("row_reach", lambda problem: in_plane(problem.reach, 0)[1])
        last_row = self._stacked(self._ribbons.pixels - 1)[1] + reach - self._first_row
        for place in loop(thread_index(), self._layout.entries, self._layout.threads, "place"):
            row, column = columns.divmod(place)
            (address, bits), is_needed = self._source(column, self._first_row + row), row <= last_row
            offset = select(is_needed, self.offset(column, row), self._UNNEEDED)
            words = address.to(u32), (address >> 32).to(u32), offset.to(u32), select(is_needed, bits, 0)
            store(self.address + place * u32x4.bytes, pack(words))
        sync_block()

    def chunks(self, entry: Value, count: int, offsets: PatchOffsets) -> list[Chunk]:
        """So many of a thread's, from the address of an entry on."""
        found = []
        for index in range(count):
            low, high, offset, bits = unpack(load(u32x4, entry + index * self._layout.span * u32x4.bytes), u32)
            source = (high.to(u64) << 32 | low.to(u64)).to(i64) + offsets.source
            found.append(Chunk(offset.to(i32) + offsets.destination, source, bits & offsets.bit != 0))
        return found

"""The output tile iterator: moves a warp's rectangle of the output, or of the residual, to or from shared memory.

The rectangle goes through a small buffer, a piece of some pixels at a time. Whatever way the sums lie in registers,
neighbouring lanes then reach neighbouring addresses, in the widest vectors that the tensor's alignment allows.

A table holds the pointer-wide address of each of the rectangle's pixels. It is the mask too: zero stands for a pixel
that is ragged, or whose mask was cleared. Such a pixel is not stored, and loads as zeros.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.lang import (
    VECTORS,
    Int,
    Type,
    Value,
    i64,
    load,
    otherwise,
    pack,
    select,
    store,
    unpack,
    when,
)
from tilewright.problem import VECTOR_BYTES, ceil_div
from tilewright.tiles.core.pixels import Pixels
from tilewright.tiles.core.schedule import Tile
from tilewright.tiles.core.strided import Strided, chunk_channels

PIECE_PIXELS = 32

# The loads that a lane starts before it waits for any.
LOADS_IN_FLIGHT = 8


def shared_out(count: int, lane: Value, lanes: int) -> Iterator[tuple[Value, Value | bool]]:
    """A lane's items of `count`, and whether each is one."""
    for first in range(0, count, lanes):
        item = lane + first
        yield item, True if first + lanes <= count else item < count


@dataclass(frozen=True)
class Rectangle:
    pixels: int
    filters: int

    @property
    def pieces(self) -> list[range]:
        return [range(self.pixels)[first : first + PIECE_PIXELS] for first in range(0, self.pixels, PIECE_PIXELS)]

    def pitch(self, type: Type) -> int:
        # An odd number of chunks spreads the rows over the banks.
        return (ceil_div(self.filters * type.bytes, VECTOR_BYTES) | 1) * VECTOR_BYTES

    def buffer_bytes(self, type: Type) -> int:
        return len(self.pieces[0]) * self.pitch(type)

    @property
    def table_bytes(self) -> int:
        return self.pixels * i64.bytes


class OutputIterator:
    """Moves one warp's rectangle of a tensor between global and shared memory, in the widest vectors that it allows."""

    def __init__(
        self, tensor: Strided, rectangle: Rectangle, buffer: Value, table: Value, lane: Value, lanes: int
    ) -> None:
        self._tensor, self._rectangle, self._buffer, self._table = tensor, rectangle, buffer, table
        self._lane, self._lanes = lane, lanes
        self._mask: Value | bool = True
        self.type = tensor.access.type
        self._pitch = rectangle.pitch(self.type)
        self._chunk = min(chunk_channels(self.type), rectangle.filters)
        # Where one access takes all of a pixel's adjacent channels, what lies next to those is the next pixel's.
        access, self._width = tensor.access, self._vector.bytes // self.type.bytes
        self._lanes_take_pixels = access.along == "rows" or access.block == self._width
        self._step = tensor.block if access.block else tensor.channel

    def clear_mask(self, condition: Value) -> None:
        """Where the condition holds, no pixel that is located from now on is read or written."""
        self._mask = ~condition & self._mask

    def locate(self, pixels: Pixels, tile: Tile, first_pixel: Int) -> None:
        """Fills the table all at once, since each address is a long chain of arithmetic."""
        self._filter_stop = tile.filter_stop
        for row, wanted in shared_out(self._rectangle.pixels, self._lane, self._lanes):
            pixel = pixels.pixel(tile.pixels, row + first_pixel)
            address = self._tensor.pixel(tile.batch, pixel.sample, pixel.position)
            store(self._table + row * i64.bytes, select(pixel.exists & self._mask, address, 0), wanted)

    def offset_bytes(self, row: Int, filter: Int) -> Int:
        return row * self._pitch + filter * self.type.bytes

    def slot(self, row: Int, filter: Int) -> Value:
        """The shared address of an element of the current piece."""
        return self._buffer + self.offset_bytes(row, filter)

    def exists(self, pixel: Int) -> Value:
        return load(i64, self._table + pixel * i64.bytes) != 0

    def load(self, piece: range, first_filter: Value) -> None:
        remaining = self._filter_stop - first_filter
        if not self._lanes_take_pixels:
            places, vector = list(self._along_filters(piece)), self._vector
            for first in range(0, len(places), LOADS_IN_FLIGHT):
                loaded = []
                for row, filter, wanted in places[first : first + LOADS_IN_FLIGHT]:
                    address, inside = self._element(piece, row, first_filter, filter, wanted)
                    loaded.append((self.slot(row, filter), load(vector, address, inside), wanted))
                for slot, value, wanted in loaded:
                    store(slot, value, wanted)
            return
        for row, own, share in self._along_pixels(piece):
            with when(own < self._rectangle.filters):
                address, inside = self._element(piece, row, first_filter, own, True)
                for first in range(0, share, self._chunk):
                    values = []
                    for index in range(first, first + self._chunk, self._width):
                        values.append(load(self._vector, address, inside & (remaining - own > index)))
                        address += self._step
                    store(self.slot(row, own) + first * self.type.bytes, pack(values))

    def store(self, piece: range, first_filter: Value) -> None:
        if not self._lanes_take_pixels:
            for row, filter, wanted in self._along_filters(piece):
                address, inside = self._element(piece, row, first_filter, filter, wanted)
                store(address, load(self._vector, self.slot(row, filter), wanted), inside)
            return
        # Only the last filters need a mask of their own.
        remaining = self._filter_stop - first_filter
        with when(remaining >= self._rectangle.filters):
            self._store_along_pixels(piece, first_filter, None)
        with otherwise():
            self._store_along_pixels(piece, first_filter, remaining)

    @property
    def _vector(self) -> Type:
        access = self._tensor.access
        return self.type if access.along == "rows" else access.vector(most=self._rectangle.filters)

    def _element(
        self, piece: range, row: Value, first_filter: Value, filter: Value, wanted: Value | bool
    ) -> tuple[Value, Value]:
        """The global address of an element of the piece, and its mask."""
        pixel = load(i64, self._table + (row + piece.start) * i64.bytes, wanted)
        inside = (pixel != 0) & (filter < self._filter_stop - first_filter)
        return self._tensor.at_channel(pixel, first_filter + filter), inside

    def _along_filters(self, piece: range) -> Iterator[tuple[Value, Value, Value | bool]]:
        """A lane's vectors, each as a row and its first filter. Neighbouring lanes take neighbouring vectors."""
        across = self._rectangle.filters // self._width
        for item, wanted in shared_out(len(piece) * across, self._lane, self._lanes):
            yield item // across, item % across * self._width, wanted

    def _along_pixels(self, piece: range) -> Iterator[tuple[Value, Value, int]]:
        """A lane's rows, with the first and the count of its filters in each. Lanes share a row if there are few."""
        together, filters = min(len(piece), self._lanes), self._rectangle.filters
        share = filters // math.gcd(filters // self._chunk, self._lanes // together)
        for first_row in range(0, len(piece), together):
            yield self._lane % together + first_row, self._lane // together * share, share

    def _store_along_pixels(self, piece: range, first_filter: Value, remaining: Value | None) -> None:
        for row, own, share in self._along_pixels(piece):
            pixel = load(i64, self._table + (row + piece.start) * i64.bytes)
            with when((pixel != 0) & (own < self._rectangle.filters)):
                address, values = self._tensor.at_channel(pixel, first_filter + own), self.slot(row, own)
                for first in range(0, share, self._chunk):
                    chunk = load(VECTORS[self._chunk * self.type.bytes], values + first * self.type.bytes)
                    for filter, value in zip(itertools.count(first, self._width), unpack(chunk, self._vector)):
                        store(address, value, True if remaining is None else remaining - own > filter)
                        address += self._step

"""The way out by threads, for any layout and type, on any target.

Each warp passes its fragments through a small buffer of its own, some pixels at a time, so that neighbouring lanes
store to neighbouring addresses. After the buffer comes a table of each pixel's address, and then the epilogue's terms.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from tilewright.lang import Value, f32, i64, load, otherwise, pack, select, store, sync_warp, u32x4, unpack, when
from tilewright.problem import VECTOR_BYTES
from tilewright.tiles import squares
from tilewright.tiles.epilogue import Epilogue, Outputs, term_count
from tilewright.tiles.form import Form
from tilewright.tiles.fragment import Fragment
from tilewright.tiles.pixels import Pixels
from tilewright.tiles.schedule import Tile
from tilewright.tiles.strided import Strided, chunk_channels

PIECE_PIXELS = 32


@dataclass(frozen=True)
class WarpBuffer:
    """One warp's shared memory, for fragments of this size. The offsets are in bytes."""

    form: Form
    pixels: int
    filters: int

    @property
    def pitch(self) -> int:
        # An odd number of chunks spreads the rows over the banks.
        return (self.filters * self.form.output.type.bytes // VECTOR_BYTES | 1) * VECTOR_BYTES

    @property
    def addresses(self) -> int:
        return min(self.pixels, PIECE_PIXELS) * self.pitch

    def terms(self, term: int) -> int:
        return self.addresses + self.pixels * i64.bytes + term * self.filters * f32.bytes

    @property
    def bytes(self) -> int:
        return self.terms(term_count(self.form))


class WarpWriter:
    def __init__(self, layout: WarpBuffer, pixels: Pixels, buffer: Value, lane: Value, lanes: int) -> None:
        self._form = form = layout.form
        self._layout, self._type, self._pixels, self._epilogue = layout, form.output.type, pixels, Epilogue(form)
        self._buffer, self._lane, self._lanes = buffer, lane, lanes
        self._output = Strided("output", lambda p: p.output, form.rank, form.batch_axes + form.split)

    @contextmanager
    def storing(self, fragments: Sequence[Fragment], tile: Tile) -> Iterator[None]:
        """Encloses the main loop that fills the fragments."""
        yield
        pixels, filters, tabled = self._layout.pixels, self._layout.filters, None
        for fragment, outputs in zip(fragments, self._outputs(fragments, tile), strict=True):
            if fragment.origin[0] is not tabled:
                self._table_addresses(tile, tabled := fragment.origin[0])
            first_filter = tile.first_filter + fragment.origin[1]
            remaining = self._epilogue.filters - first_filter
            for first in range(0, pixels, PIECE_PIXELS):
                piece = range(first, min(first + PIECE_PIXELS, pixels))
                self._stage_values(fragment, outputs, piece)
                sync_warp()
                if self._form.output.along != "rows":
                    self._store_along_filters(piece, first_filter, remaining)
                else:
                    # Only the last filters need a mask of their own.
                    with when(remaining >= filters):
                        self._store_along_pixels(piece, first_filter, None)
                    with otherwise():
                        self._store_along_pixels(piece, first_filter, remaining)
                sync_warp()

    def finish(self) -> None:
        """Nothing is left in flight."""

    def _items(self, count: int) -> Iterator[tuple[Value, Value | bool]]:
        for first in range(0, count, self._lanes):
            item = self._lane + first
            yield item, True if first + self._lanes <= count else item < count

    def _outputs(self, fragments: Sequence[Fragment], tile: Tile) -> list[Outputs]:
        """The fragments have the same filters, and a thread has many of them. Holding all their terms would spill, so
        the lanes share the loading, and each term is read from shared memory when it is needed."""
        epilogue, first_filter = self._epilogue, tile.first_filter + fragments[0].origin[1]
        slots = [self._buffer + self._layout.terms(term) for term in range(term_count(self._form))]
        for filter, wanted in self._items(self._layout.filters if slots else 0):
            for slot, term in zip(slots, epilogue.terms(first_filter + filter), strict=True):
                store(slot + filter * f32.bytes, term.to(f32), wanted)
        sync_warp()

        def output(fragment: Fragment, pixel: int, filter: int) -> Value:
            terms = [load(f32, slot + fragment.lane[1] * f32.bytes + filter * f32.bytes) for slot in slots]
            return epilogue.apply(fragment[pixel, filter], terms)

        return [partial(output, fragment) for fragment in fragments]

    def _table_addresses(self, tile: Tile, first_pixel: Value | int) -> None:
        """All at once, since each is a long chain of arithmetic. Zero stands for a pixel that does not exist."""
        for row, wanted in self._items(self._layout.pixels):
            pixel = self._pixels.pixel(tile.pixels, row + first_pixel)
            sample = self._output.start(tile.batch) + pixel.sample.to(i64) * self._output.row
            store(self._address_slot(row), select(pixel.exists, self._output.moved(sample, pixel.position), 0), wanted)

    def _address_slot(self, row: Value) -> Value:
        return self._buffer + self._layout.addresses + row * i64.bytes

    def _stage_values(self, fragment: Fragment, outputs: Outputs, piece: range) -> None:
        pitch, size = self._layout.pitch, self._type.bytes
        corner = self._buffer + fragment.lane[0] * pitch + fragment.lane[1] * size
        width = 2 if size == 2 and (0, 1) in fragment.registers else 1
        for pixel, filter in fragment.registers:
            if pixel in piece and filter % width == 0:
                values = [outputs(pixel, filter + index).to(self._type) for index in range(width)]
                slot = corner + ((pixel - piece.start) * pitch + filter * size)
                store(slot, pack(values) if width > 1 else values[0])

    def _store_along_filters(self, piece: range, first_filter: Value, remaining: Value) -> None:
        type = u32x4 if self._form.output.along == "vectors" else self._type
        width = type.bytes // self._type.bytes
        across = self._layout.filters // width
        for item, wanted in self._items(len(piece) * across):
            row, filter = item // across, item % across * width
            address = load(i64, self._address_slot(row + piece.start), wanted)
            value = load(type, self._buffer + row * self._layout.pitch + filter * self._type.bytes, wanted)
            store(self._output.at_channel(address, first_filter + filter), value, (address != 0) & (filter < remaining))

    def _store_along_pixels(self, piece: range, first_filter: Value, remaining: Value | None) -> None:
        """A lane walks along one pixel's filters. If there are fewer pixels than lanes, several lanes share each."""
        width, together, filters = chunk_channels(self._type), min(len(piece), self._lanes), self._layout.filters
        share = filters // math.gcd(filters // width, self._lanes // together)
        own = self._lane // together * share
        for first_row in range(0, len(piece), together):
            row = self._lane % together + first_row
            address = load(i64, self._address_slot(row + piece.start))
            with when((address != 0) & (own < filters)):
                values = self._buffer + row * self._layout.pitch + own * self._type.bytes
                address = self._output.at_channel(address, first_filter + own)
                for first in range(0, share, width):
                    chunk = load(u32x4, values + first * self._type.bytes)
                    for filter, value in enumerate(unpack(chunk, self._type), first):
                        store(address, value, True if remaining is None else remaining - own > filter)
                        address += self._output.channel


class FilterRowWriter(WarpWriter):
    """For a wgmma with the filters on its rows, where a thread has two filters of many pixels."""

    def _outputs(self, fragments: Sequence[Fragment], tile: Tile) -> list[Outputs]:
        return [self._epilogue.outputs(fragment, tile) for fragment in fragments]

    def _stage_values(self, fragment: Fragment, outputs: Outputs, piece: range) -> None:
        if self._type.bytes != 2:
            return super()._stage_values(fragment, outputs, piece)
        pitch, (pixel, filter) = self._layout.pitch, squares.lane_row(self._lane)
        corner = self._buffer + pixel * pitch + filter * self._type.bytes
        for first in piece[:: squares.SIDE]:
            squares.store(corner + (first - piece.start) * pitch, self._type, outputs, first)

"""The way out by threads, for any layout and type, on any target.

Each warp passes its fragments through a small buffer of its own, some pixels at a time, so that neighbouring lanes
store to neighbouring addresses. A row of the buffer is one pixel: its filters, and then its address in the output.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from tilewright.lang import Value, f32, i64, load, pack, select, store, sync_warp, u32x4, unpack, when
from tilewright.problem import VECTOR_BYTES
from tilewright.tiles import squares
from tilewright.tiles.epilogue import Epilogue, Outputs, term_count
from tilewright.tiles.form import Form
from tilewright.tiles.fragment import Fragment
from tilewright.tiles.pixels import Pixels
from tilewright.tiles.schedule import Tile
from tilewright.tiles.strided import Strided, chunk_channels

PIECE_PIXELS = 32


def _pitch_bytes(form: Form, filters: int) -> int:
    # An odd number of chunks spreads the rows over the banks.
    return (filters * form.output.type.bytes // VECTOR_BYTES + 1 | 1) * VECTOR_BYTES


def buffer_bytes(form: Form, pixels: int, filters: int) -> int:
    """What one warp needs, for fragments of this size."""
    return min(pixels, PIECE_PIXELS) * _pitch_bytes(form, filters) + term_count(form) * filters * f32.bytes


class WarpWriter:
    def __init__(self, form: Form, pixels: Pixels, buffer: Value, lane: Value, lanes: int) -> None:
        self._form, self._type, self._pixels, self._epilogue = form, form.output.type, pixels, Epilogue(form)
        self._buffer, self._lane, self._lanes = buffer, lane, lanes
        self._output = Strided("output", lambda problem: problem.output, form.rank, form.batch_axes + form.split)

    @contextmanager
    def storing(self, fragments: Sequence[Fragment], tile: Tile) -> Iterator[None]:
        """Encloses the main loop that fills the fragments."""
        yield
        for fragment, outputs in zip(fragments, self._outputs(fragments, tile), strict=True):
            pixels, filters = fragment.size
            first_filter = tile.first_filter + fragment.origin[1]
            start = self._output.start(tile.batch) + first_filter.to(i64) * self._output.channel
            remaining = self._epilogue.filters - first_filter
            for first in range(0, pixels, PIECE_PIXELS):
                piece = range(first, min(first + PIECE_PIXELS, pixels))
                self._stage_values(fragment, outputs, piece)
                self._stage_addresses(fragment, tile, start, piece)
                sync_warp()
                if self._form.output.along != "rows":
                    self._store_along_filters(len(piece), filters, remaining)
                else:
                    # Only the last filters need a mask of their own.
                    with when(remaining >= filters):
                        self._store_along_pixels(len(piece), filters, None)
                    with when(remaining < filters):
                        self._store_along_pixels(len(piece), filters, remaining)
                sync_warp()

    def finish(self) -> None:
        """Nothing is left in flight."""

    def _outputs(self, fragments: Sequence[Fragment], tile: Tile) -> list[Outputs]:
        """The fragments have the same filters, and a thread has many of them. Holding all their terms would spill, so
        the lanes share the loading, and each term is read from the buffer's end when it is needed."""
        epilogue, ((pixels, filters), origin, lane) = (
            self._epilogue,
            (fragments[0].size, fragments[0].origin, fragments[0].lane),
        )
        slots = [
            self._buffer + (buffer_bytes(self._form, pixels, filters) - (1 + term) * filters * f32.bytes)
            for term in range(term_count(self._form))
        ]
        for filter, wanted in self._items(filters if slots else 0):
            for slot, term in zip(slots, epilogue.terms(tile.first_filter + origin[1] + filter), strict=True):
                store(slot + filter * f32.bytes, term.to(f32), wanted)
        sync_warp()

        def output(fragment: Fragment, pixel: int, filter: int) -> Value:
            terms = [load(f32, slot + lane[1] * f32.bytes + filter * f32.bytes) for slot in slots]
            return epilogue.apply(fragment[pixel, filter], terms)

        return [partial(output, fragment) for fragment in fragments]

    def _stage_values(self, fragment: Fragment, outputs: Outputs, piece: range) -> None:
        pitch, size = _pitch_bytes(self._form, fragment.size[1]), self._type.bytes
        corner = self._buffer + fragment.lane[0] * pitch + fragment.lane[1] * size
        width = 2 if size == 2 and (0, 1) in fragment.registers else 1
        for pixel, filter in fragment.registers:
            if pixel in piece and filter % width == 0:
                values = [outputs(pixel, filter + index).to(self._type) for index in range(width)]
                store(
                    corner + ((pixel - piece.start) * pitch + filter * size), pack(values) if width > 1 else values[0]
                )

    def _stage_addresses(self, fragment: Fragment, tile: Tile, start: Value, piece: range) -> None:
        """Zero stands for a pixel that does not exist."""
        for first in range(0, len(piece), self._lanes):
            row = self._lane + first
            pixel = self._pixels.pixel(tile.pixels, row + (fragment.origin[0] + piece.start))
            address = self._output.moved(start + pixel.sample.to(i64) * self._output.row, pixel.position)
            store(self._slots(row, fragment.size[1])[1], select(pixel.exists, address, 0), row < len(piece))

    def _slots(self, row: Value, filters: int) -> tuple[Value, Value]:
        """Where a row's values start, and where its address is."""
        values = self._buffer + row * _pitch_bytes(self._form, filters)
        return values, values + filters * self._type.bytes

    def _items(self, count: int) -> Iterator[tuple[Value, Value | bool]]:
        for first in range(0, count, self._lanes):
            item = self._lane + first
            yield item, True if first + self._lanes <= count else item < count

    def _store_along_filters(self, rows: int, filters: int, remaining: Value) -> None:
        type = u32x4 if self._form.output.along == "vectors" else self._type
        width = type.bytes // self._type.bytes
        for item, wanted in self._items(rows * filters // width):
            filter = item % (filters // width) * width
            values, slot = self._slots(item // (filters // width), filters)
            address, value = load(i64, slot, wanted), load(type, values + filter * self._type.bytes, wanted)
            step = self._type.bytes if type == u32x4 else self._output.channel
            store(address + filter.to(i64) * step, value, (address != 0) & (filter < remaining))

    def _store_along_pixels(self, rows: int, filters: int, remaining: Value | None) -> None:
        """A lane walks along one pixel's filters. If there are fewer pixels than lanes, several lanes share each."""
        width, together = chunk_channels(self._type), min(rows, self._lanes)
        share = filters // math.gcd(filters // width, self._lanes // together)
        first_filter = self._lane // together * share
        for first_row in range(0, rows, together):
            values, slot = self._slots(self._lane % together + first_row, filters)
            address = load(i64, slot)
            with when((address != 0) & (first_filter < filters)):
                address += first_filter.to(i64) * self._output.channel
                for first in range(0, share, width):
                    chunk = load(u32x4, values + (first_filter + first) * self._type.bytes)
                    for filter, value in enumerate(unpack(chunk, self._type), first):
                        store(address, value, True if remaining is None else remaining - first_filter > filter)
                        address += self._output.channel


class FilterRowWriter(WarpWriter):
    """For a wgmma with the filters on its rows, where a thread has two filters of many pixels."""

    def _outputs(self, fragments: Sequence[Fragment], tile: Tile) -> list[Outputs]:
        return [self._epilogue.outputs(fragment, tile) for fragment in fragments]

    def _stage_values(self, fragment: Fragment, outputs: Outputs, piece: range) -> None:
        if self._type.bytes != 2:
            return super()._stage_values(fragment, outputs, piece)
        pitch, (pixel, filter) = _pitch_bytes(self._form, squares.SIDE), squares.lane_row(self._lane)
        corner = self._buffer + pixel * pitch + filter * self._type.bytes
        for first in piece[:: squares.SIDE]:
            squares.store(corner + (first - piece.start) * pitch, self._type, outputs, first)

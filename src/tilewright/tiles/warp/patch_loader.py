"""One patch of input for all of a filter's rows and columns of taps, in the portable loop.

Each lane names its own row to ldmatrix, so a tap only adds an offset. There are two patches: while the taps go over
one, each step loads a piece of the next. Beside mma.sync every other instruction costs a cycle, so a table in shared
memory says where each place of a patch comes from and goes to.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.lang import (
    Int,
    Value,
    Variable,
    constant,
    i32,
    i64,
    load,
    loop,
    minimum,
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
    when,
)
from tilewright.problem import VECTOR_BYTES, ceil_div
from tilewright.targets.nvidia import async_copy
from tilewright.targets.warp_instruction import WarpInstruction
from tilewright.tiles.core.divide import Divisor
from tilewright.tiles.core.input_view import InputView
from tilewright.tiles.core.schedule import Tile
from tilewright.tiles.core.spec import InputSpec, WindowSpec
from tilewright.tiles.core.strided import chunk_channels, finish_chunk, load_chunks
from tilewright.tiles.warp.ribbons import Ribbons, column_offset_bytes, in_plane
from tilewright.tiles.warp.warp_gemm import Chunks

# An entry of the table has a bit for each slice of taps.
MOST_SLICES = 31

# The chunks that a thread has in flight while it loads the first patch, when no sum takes registers yet.
_FIRST_CHUNKS = 12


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


class Coming(NamedTuple):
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

    def chunks(self, entry: Value, count: int, coming: Coming) -> list[Chunk]:
        """So many of a thread's, from the address of an entry on."""
        found = []
        for index in range(count):
            low, high, offset, bits = unpack(load(u32x4, entry + index * self._layout.span * u32x4.bytes), u32)
            source = (high.to(u64) << 32 | low.to(u64)).to(i64) + coming.source
            found.append(Chunk(offset.to(i32) + coming.destination, source, bits & coming.bit != 0))
        return found


class PatchLoader(ABC):
    """`pixels` has those of the tile that this lane fetches, by their distance from its first."""

    def __init__(
        self,
        spec: InputSpec,
        instruction: WarpInstruction,
        layout: PatchLayout,
        memory: Value,
        ribbons: Ribbons,
        tile: Tile,
        pixels: Mapping[int, Value],
    ) -> None:
        self._window, self._instruction, self._layout, self._tile = spec.window, instruction, layout, tile
        self._memory, self._table = memory, PatchTable(spec, layout, ribbons, tile, memory + 2 * layout.patch_bytes)
        self._offsets = {below: self._table.pixel_offset(each).named("pixel_offset") for below, each in pixels.items()}
        self._table.fill()
        chunks, thread, span = layout.place_bytes // VECTOR_BYTES, thread_index(), layout.span
        place, self._chunk = (
            (thread % span, thread // span) if spec.along == "rows" else (thread // chunks, thread % chunks)
        )
        self._first_entry = (self._table.address + place * u32x4.bytes).named("first_entry")

    @abstractmethod
    def _load_first(self, chunks: Sequence[Chunk]) -> None: ...

    @abstractmethod
    def _load_piece(self, chunks: Sequence[Chunk]) -> None: ...

    def _buffer(self, patch: Int) -> Value:
        return self._memory + (patch & 1) * self._layout.patch_bytes

    def _coming(self, patch: Int) -> Coming:
        input, type, slices = self._table.input, self._instruction.a_type, math.prod(self._window.taps[:-2])
        index, channels = self._tile.first_step + patch, parameter("channels", lambda problem: problem.channels)
        channel = self._chunk * chunk_channels(type) + index // slices * (self._layout.place_bytes // type.bytes)
        source = input.at_channel(constant(0, i64), channel + self._tile.first_channel)
        if slices > 1:
            source += input.spatial[2] * (input.window.dilation[2] * (index % slices)).to(i64)
        bit = ((channel < channels).to(i32) << index % slices).to(u32)
        return Coming(self._buffer(patch) + self._chunk * VECTOR_BYTES, source, bit)

    def preload(self, stage: int) -> None:
        if stage == 0:
            count, coming = ceil_div(self._layout.places, self._layout.span), self._coming(0)
            for first in range(0, count, _FIRST_CHUNKS):
                entry = self._first_entry + first * self._layout.span * u32x4.bytes
                self._load_first(self._table.chunks(entry, min(count - first, _FIRST_CHUNKS), coming))

    def steps(self, patch: Value) -> Iterator[None]:
        """One for each tap."""
        layout, (columns, rows), (across, down) = (
            self._layout,
            in_plane(self._window.taps, 1),
            in_plane(self._window.dilation, 1),
        )
        piece_bytes = layout.piece_chunks * layout.span * u32x4.bytes
        empty_piece = layout.entries * u32x4.bytes - piece_bytes
        self._next, piece = (
            self._coming(patch + 1),
            Variable("piece", select(patch + 1 < self._tile.steps, 0, empty_piece)),
        )
        for row in loop(0, rows, name="tap_row"):
            for column in loop(0, columns, name="tap_column"):
                self._seen = self._buffer(patch) + self._table.offset(column * across, row * down)
                self._entry = self._first_entry + piece
                yield
                piece.set(minimum(piece + piece_bytes, empty_piece))

    def tile(self, buffer: Value) -> Chunks:
        """What this step's tap sees."""
        return lambda _, chunk: lambda below: self._seen + (self._offsets[below] + chunk * VECTOR_BYTES)

    def start(self, buffer: Value) -> None:
        """Starts loading this step's piece of the next patch."""
        self._load_piece(self._table.chunks(self._entry, self._layout.piece_chunks, self._next))

    def finish(self) -> None:  # noqa: B027
        """No piece is stored in the step that loads it."""


class CpAsyncPatchLoader(PatchLoader):
    """For whole chunks that need no change, where the chip can copy them past the registers."""

    def _load_piece(self, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            with when(chunk.destination >= 0):
                async_copy.copy(VECTOR_BYTES, *chunk)

    _load_first = _load_piece


class StagedPatchLoader(PatchLoader):
    """Through registers, in which a piece waits for a whole step. Channels-first, that also transposes it."""

    def _loaded(self, chunk: Chunk) -> list[Value]:
        """A chunk's destination, and then its values."""
        type = self._instruction.a_type
        (values,) = load_chunks(self._table.input, type, chunk.source, constant(0, i32), 1, chunk.wanted, None)
        return [chunk.destination, *values]

    def _store(self, loaded: Sequence[Sequence[Value]]) -> None:
        for destination, *values in loaded:
            chunk = finish_chunk(values, self._instruction.a_type, self._instruction.prepare)
            store(destination, chunk, destination >= 0)

    def _load_first(self, chunks: Sequence[Chunk]) -> None:
        self._store([*map(self._loaded, chunks)])

    def preload(self, stage: int) -> None:
        super().preload(stage)
        if stage == 0:
            none = self._loaded(Chunk(constant(-1, i32), constant(0, i64), constant(0, i32) != 0))
            self._waiting = [[Variable("waiting", each) for each in none] for _ in range(self._layout.piece_chunks)]

    def _load_piece(self, chunks: Sequence[Chunk]) -> None:
        self._store(self._waiting)
        for variables, chunk in zip(self._waiting, chunks, strict=True):
            for variable, value in zip(variables, self._loaded(chunk), strict=True):
                variable.set(value)

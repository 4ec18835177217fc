"""One patch of input for all of a filter's rows and columns of taps, in the portable loop.

Each lane names its own row to ldmatrix, so a tap only adds an offset. There are two patches: while the taps go over
one, each step loads a piece of the next. A table says once and for all where each place comes from and goes to.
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
    i32,
    i64,
    load,
    loop,
    parameter,
    select,
    store,
    sync_block,
    thread_index,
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

# A place's word in the table has its offset in a patch, a bit if the tile needs it, and one for each slice of taps
# that finds an input there.
_NEEDED = 1 << 18
MOST_SLICES = 12

# The chunks that a thread has in flight while it loads the first patch, when no sum takes registers yet.
_FIRST_CHUNKS = 8


def patch_taps(window: WindowSpec) -> int:
    return math.prod(window.taps[-2:])


@dataclass(frozen=True)
class PatchLayout:
    """Two patches with room for so many `places`, and then the table. A patch loads over so many `steps`."""

    places: int
    place_bytes: int
    threads: int
    steps: int

    @property
    def patch_bytes(self) -> int:
        return self.places * (self.place_bytes + VECTOR_BYTES)

    @property
    def bytes(self) -> int:
        return 2 * self.patch_bytes + self.places * (i64.bytes + i32.bytes)

    @property
    def span(self) -> int:
        """The places that the block loads if each thread takes one chunk."""
        return self.threads * VECTOR_BYTES // self.place_bytes

    @property
    def step_chunks(self) -> int:
        """A thread's in each step."""
        return ceil_div(self.places, self.span * self.steps)


class Chunk(NamedTuple):
    """One of a patch. Its place has this `address`. If it `is_needed` and not `wanted`, it is filled with zeros."""

    destination: Value
    is_needed: Value
    address: Value
    channel: Value
    wanted: Value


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
        self._spec, self._instruction, self._layout, self._ribbons, self._tile = (
            spec,
            instruction,
            layout,
            ribbons,
            tile,
        )
        self._input, self._memory, self._sources = InputView(spec), memory, memory + 2 * layout.patch_bytes
        self._words = self._sources + layout.places * i64.bytes
        self._channels = parameter("channels", lambda problem: problem.channels)
        self._pitch_bytes = parameter("patch_pitch_bytes", lambda problem: ribbons.shape(problem).pitch_bytes)
        self._height = Divisor.declare("padded_height", lambda problem: ribbons.shape(problem).padded_size[1])
        self._first_row = self._stacked(0)[1].named("first_row")
        self._offsets = {below: self._pixel_offset(pixel).named("pixel_offset") for below, pixel in pixels.items()}
        self._fill_table()

        chunks, thread = layout.place_bytes // VECTOR_BYTES, thread_index()
        along_rows = spec.along == "rows"
        self._place, self._chunk = (
            (thread % layout.span, thread // layout.span) if along_rows else (thread // chunks, thread % chunks)
        )
        self._patch, self._tap = Variable("patch", 0), Variable("tap", 0)
        self._seen = Variable("seen", memory)

    def _stacked(self, pixel: Int) -> tuple[Value, Value]:
        """The column of a padded ribbon that a pixel's first tap sees, and the row in the stack of them."""
        (column, row, ribbon), (across, down) = (
            self._ribbons.place(self._tile.pixels, pixel),
            in_plane(self._spec.window.stride, 1),
        )
        return column * across, ribbon * self._height.value + row * down

    def _offset(self, column: Int, row: Int) -> Value:
        return self._pitch_bytes * row + column_offset_bytes(
            column, self._spec.window.stride[-1], self._layout.place_bytes
        )

    def _pixel_offset(self, pixel: Value) -> Value:
        column, row = self._stacked(pixel)
        return self._offset(column, row - self._first_row)

    def _source(self, column: Value, stacked_row: Value) -> tuple[Value, Value]:
        """A place's address as the first slice of taps sees it, and a bit for each slice that finds an input."""
        input, window, (ribbon, row) = self._input, self._input.window, self._height.divmod(stacked_row)
        first_column, slices, sample, inside = self._ribbons.origin(ribbon)
        address = input.at_row(sample, self._tile.batch)
        corner = window.corner([first_column, ribbon * 0, *slices][: self._spec.rank])
        for axis, (start, at) in enumerate(zip(corner, (column, row), strict=False)):
            offset, exists = input.along(axis, start + at)
            address, inside = address + offset, inside & exists
        if not slices:
            return address, inside.to(i32)
        taps = range(self._spec.window.taps[0])
        found = [(inside & window.resolve(2, corner[2] + window.dilation[2] * tap)[1]).to(i32) << tap for tap in taps]
        return address + corner[2].to(i64) * input.spatial[2], sum(found[1:], found[0])

    def _fill_table(self) -> None:
        columns = Divisor.declare("patch_columns", lambda problem: self._ribbons.shape(problem).padded_size[0])
        reach = parameter("row_reach", lambda problem: in_plane(problem.reach, 0)[1])
        last_row = self._stacked(self._ribbons.pixels - 1)[1] + reach - self._first_row
        for place in loop(thread_index(), self._layout.places, self._layout.threads, "place"):
            row, column = columns.divmod(place)
            address, slices = self._source(column, self._first_row + row)
            store(self._sources + place * i64.bytes, address)
            word = self._offset(column, row) + (2 * slices + 1) * _NEEDED
            store(self._words + place * i32.bytes, select(row <= last_row, word, 0))
        sync_block()

    def _buffer(self, patch: Int) -> Value:
        return self._memory + (patch & 1) * self._layout.patch_bytes

    def _chunks(self, patch: Int, first: Int, count: int) -> Iterator[Chunk]:
        """So many of this thread's."""
        window, layout, type = self._spec.window, self._layout, self._instruction.a_type
        slices, index = math.prod(window.taps[:-2]), self._tile.first_step + patch
        channel = self._chunk * chunk_channels(type) + index // slices * (layout.place_bytes // type.bytes)
        places, slice = select(self._tile.steps > patch, layout.places, 0), index % slices
        for place in (self._place + (first + each) * layout.span for each in range(count)):
            word, address = (
                load(type, table + place * type.bytes, place < places)
                for type, table in ((i32, self._words), (i64, self._sources))
            )
            if slices > 1:
                address += self._input.spatial[2] * (self._input.window.dilation[2] * slice).to(i64)
            destination = self._buffer(patch) + self._chunk * VECTOR_BYTES + (word & _NEEDED - 1)
            wanted = (word & (2 * _NEEDED) << slice != 0) & (channel < self._channels)
            yield Chunk(destination, word != 0, address, channel, wanted)

    def _advance(self) -> None:
        window, is_last = self._spec.window, self._tap == patch_taps(self._spec.window) - 1
        self._patch.set(self._patch + is_last.to(i32))
        self._tap.set(select(is_last, 0, self._tap + 1))
        (across, down), columns = in_plane(window.dilation, 1), window.taps[-1]
        self._seen.set(
            self._buffer(self._patch) + self._offset(self._tap % columns * across, self._tap // columns * down)
        )

    @abstractmethod
    def _load_first(self, chunks: Sequence[Chunk]) -> None: ...

    @abstractmethod
    def _load_piece(self, chunks: Sequence[Chunk]) -> None: ...

    def preload(self, stage: int) -> None:
        if stage == 0:
            count = ceil_div(self._layout.places, self._layout.span)
            together = ceil_div(count, ceil_div(count, _FIRST_CHUNKS))
            for first in loop(0, count, together, "first_chunk"):
                self._load_first([*self._chunks(0, first, together)])

    def tile(self, buffer: Value) -> Chunks:
        """What this step's tap sees."""
        seen = self._seen.frozen()
        return lambda _, chunk: lambda below: seen + (self._offsets[below] + chunk * VECTOR_BYTES)

    def start(self, buffer: Value) -> None:
        """Starts loading this step's piece of the next patch, and moves on to the next tap."""
        count = self._layout.step_chunks
        self._load_piece([*self._chunks(self._patch + 1, self._tap * count, count)])
        self._advance()

    def finish(self) -> None:  # noqa: B027
        """No piece is stored in the step that loads it."""


class CpAsyncPatchLoader(PatchLoader):
    """For whole chunks that need no change, where the chip can copy them past the registers."""

    def _load_piece(self, chunks: Sequence[Chunk]) -> None:
        for chunk in chunks:
            source = self._input.at_channel(chunk.address, chunk.channel + self._tile.first_channel)
            with when(chunk.is_needed):
                async_copy.copy(VECTOR_BYTES, chunk.destination, source, chunk.wanted)

    _load_first = _load_piece


class StagedPatchLoader(PatchLoader):
    """Through registers, in which a piece waits for a whole step. Channels-first, that also transposes it."""

    def _loaded(self, chunk: Chunk) -> list[Value]:
        """Where a chunk goes, or else -1, and then its values."""
        remaining = None if self._spec.along == "vectors" else self._channels - chunk.channel
        channel, type = chunk.channel + self._tile.first_channel, self._instruction.a_type
        (values,) = load_chunks(self._input, type, chunk.address, channel, 1, chunk.wanted, remaining)
        return [select(chunk.is_needed, chunk.destination, -1), *values]

    def _store(self, loaded: Sequence[Sequence[Value]]) -> None:
        for destination, *values in loaded:
            chunk = finish_chunk(values, self._instruction.a_type, self._instruction.prepare)
            store(destination, chunk, destination >= 0)

    def _load_first(self, chunks: Sequence[Chunk]) -> None:
        self._store([*map(self._loaded, chunks)])

    def preload(self, stage: int) -> None:
        super().preload(stage)
        if stage == 0:
            # No patch follows the last, so this loads nothing.
            idle = map(self._loaded, self._chunks(self._tile.steps, 0, self._layout.step_chunks))
            self._waiting = [[Variable("waiting", value) for value in each] for each in idle]

    def _load_piece(self, chunks: Sequence[Chunk]) -> None:
        self._store(self._waiting)
        for variables, chunk in zip(self._waiting, chunks, strict=True):
            for variable, value in zip(variables, self._loaded(chunk), strict=True):
                variable.set(value)

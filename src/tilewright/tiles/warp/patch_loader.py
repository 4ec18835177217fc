"""One patch of input for all of a filter's rows and columns of taps, in the portable loop.

Each lane names its own row to ldmatrix, so a tap only adds an offset. There are two patches: while the taps go over
one, each step loads a piece of the next.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence

from tilewright.lang import (
    Int,
    Value,
    Variable,
    constant,
    i32,
    i64,
    loop,
    minimum,
    parameter,
    select,
    store,
    thread_index,
    u32,
    u32x4,
    when,
)
from tilewright.problem import VECTOR_BYTES, ceil_div
from tilewright.targets.nvidia import async_copy
from tilewright.targets.warp_instruction import WarpInstruction
from tilewright.tiles.core.schedule import Tile
from tilewright.tiles.core.spec import InputSpec
from tilewright.tiles.core.strided import chunk_channels, finish_chunk, load_chunks
from tilewright.tiles.warp.patch_table import Chunk, PatchLayout, PatchOffsets, PatchTable
from tilewright.tiles.warp.ribbons import Ribbons, in_plane
from tilewright.tiles.warp.warp_gemm import Chunks

# The chunks that a thread has in flight while it loads the first patch, when no sum takes registers yet.
_FIRST_CHUNKS = 12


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
        self._pixel_offsets = {
            below: self._table.pixel_offset(each).named("pixel_offset") for below, each in pixels.items()
        }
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

    def _offsets_of(self, patch: Int) -> PatchOffsets:
        input, type, slices = self._table.input, self._instruction.a_type, math.prod(self._window.taps[:-2])
        index, channels = self._tile.first_step + patch, parameter("channels", lambda problem: problem.channels)
        channel = self._chunk * chunk_channels(type) + index // slices * (self._layout.place_bytes // type.bytes)
        source = input.at_channel(constant(0, i64), channel + self._tile.first_channel)
        if slices > 1:
            source += input.spatial[2] * (input.window.dilation[2] * (index % slices)).to(i64)
        bit = ((channel < channels).to(i32) << index % slices).to(u32)
        return PatchOffsets(self._buffer(patch) + self._chunk * VECTOR_BYTES, source, bit)

    def preload(self, stage: int) -> None:
        if stage == 0:
            count, offsets = ceil_div(self._layout.places, self._layout.span), self._offsets_of(0)
            for first in range(0, count, _FIRST_CHUNKS):
                entry = self._first_entry + first * self._layout.span * u32x4.bytes
                self._load_first(self._table.chunks(entry, min(count - first, _FIRST_CHUNKS), offsets))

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
            self._offsets_of(patch + 1),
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
        return lambda _, chunk: lambda below: self._seen + (self._pixel_offsets[below] + chunk * VECTOR_BYTES)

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

"""The portable loaders, from global memory to shared memory.

Each thread owns one chunk of a step in several rows, so it keeps one cursor along the sum, and a little about each row.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator

from tilewright.lang import Type, Value, thread_index, when
from tilewright.problem import VECTOR_BYTES
from tilewright.targets import Chip
from tilewright.targets.nvidia import async_copy
from tilewright.targets.warp_instruction import WarpInstruction
from tilewright.tiles.core.access import Access
from tilewright.tiles.core.schedule import Tile
from tilewright.tiles.core.strided import chunk_channels, finish_chunk, load_chunks
from tilewright.tiles.warp.operands import Operand
from tilewright.tiles.warp.rows import rows_for


class ChunkLoader(ABC):
    """Takes one operand's tiles, of `rows` rows by `row_bytes`, as `type`. Lanes run along the rows or the chunks."""

    def __init__(
        self, type: Type, instruction: WarpInstruction, rows: int, row_bytes: int, threads: int, along_rows: bool
    ) -> None:
        self._type, self._instruction, self.layout = type, instruction, rows_for(instruction, row_bytes)
        chunks, thread = row_bytes // VECTOR_BYTES, thread_index()
        span = threads // chunks
        self._row, self._chunk = (thread % span, thread // span) if along_rows else (thread // chunks, thread % chunks)
        self._takes_part = True if span <= rows else self._row < rows
        self._belows, self._chunks = range(0, rows, span), chunks
        self._loaded: dict[int, list[Value]] = {}

    def _first_chunk(self, tile: Tile, index_type: Type) -> Value:
        first_step = tile.first_step.to(index_type) if isinstance(tile.first_step, Value) else tile.first_step
        return self._chunk.to(index_type) + first_step * self._chunks

    def _aim(self, tile: Value) -> None:
        self._destination = self.layout.chunk(tile, self._row, self._chunk)

    @abstractmethod
    def start(self, tile: Value) -> None:
        """Starts loading the next step into `tile`. `finish` completes it."""

    def finish(self) -> None:
        for below, values in self._loaded.items():
            chunk = finish_chunk(values, self._type, self._instruction.prepare)
            self.layout.store(self._destination(below), chunk, self._takes_part)


class StagedLoader(ChunkLoader):
    """Chunks of channels, through registers."""

    def __init__(
        self, operand: Operand, instruction: WarpInstruction, rows: int, row_bytes: int, threads: int, tile: Tile
    ) -> None:
        super().__init__(operand.type, instruction, rows, row_bytes, threads, operand.tensor.access.along == "rows")
        self._operand, self._tile = operand, tile
        self._rows = {below: operand.row(tile, self._row, below) for below in self._belows}
        self._cursor = operand.cursor(self._first_chunk(tile, operand.channels.type), self._chunks)

    def _next_chunks(self) -> Iterator[tuple[int, Value, Value]]:
        """For each of this thread's rows, its address in the next step and whether it is there to be read."""
        step_exists = self._cursor.exists() & self._takes_part
        for below, row in self._rows.items():
            address, wanted = row(self._cursor)
            yield below, address, step_exists & wanted
        self._cursor.advance()

    def start(self, tile: Value) -> None:
        tensor, type = self._operand.tensor, self._operand.type
        remaining = self._operand.channels - self._cursor.digits[0] * chunk_channels(type)
        self._aim(tile)
        channel = self._operand.channel(self._tile, self._cursor)
        most = None if tensor.access.along == "vectors" else remaining
        self._loaded = {
            below: load_chunks(tensor, type, address, channel, 1, wanted, most)[0]
            for below, address, wanted in self._next_chunks()
        }


class CpAsyncLoader(StagedLoader):
    """The same, where whole chunks need no change and can be copied past the registers. The loop waits for them."""

    def start(self, tile: Value) -> None:
        self._aim(tile)
        channel = self._operand.channel(self._tile, self._cursor)
        for below, address, wanted in self._next_chunks():
            target, source = self._destination(below), next(self._operand.tensor.walk(address, channel, 0))
            with when(self._takes_part):
                async_copy.copy(VECTOR_BYTES, target, source, wanted)


def takes_cp_async(access: Access, instruction: WarpInstruction, chip: Chip) -> bool:
    """Whether an operand can go past the registers."""
    is_whole = access.along == "vectors" and access.type in (instruction.a_type, instruction.b_type)
    return is_whole and instruction.prepare is None and chip.generation >= 80


def loader_for(access: Access, instruction: WarpInstruction, chip: Chip) -> type[StagedLoader]:
    return CpAsyncLoader if takes_cp_async(access, instruction, chip) else StagedLoader

"""How the portable mainloop's tiles lie in shared memory, so that a warp's lanes meet different banks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tilewright.lang import Int, Value, store, u32, unpack
from tilewright.problem import VECTOR_BYTES
from tilewright.targets.warp_instruction import WarpInstruction
from tilewright.tiles.core.smem_layouts import chunk_address

_GAP_BYTES = 8


@dataclass(frozen=True)
class SwizzledRows:
    """For chips that move a 16-byte chunk at once."""

    row_bytes: int

    @property
    def pitch_bytes(self) -> int:
        return self.row_bytes

    def chunk(self, tile: Value, row: Value, chunk: Int) -> Callable[[int], Value]:
        """A chunk's address, as a function of how many rows below `row` it is."""
        return chunk_address(tile, self.row_bytes, row, chunk)

    def store(self, address: Value, chunk: Value, wanted: Value | bool) -> None:
        store(address, chunk, wanted)


@dataclass(frozen=True)
class PaddedRows:
    """For Vortex, whose 8 banks move one word a lane. Each word is then a lane's own address plus an immediate.

    Rows lie an odd number of words apart. Two words follow each pair of chunks, for the lanes that store along a row.
    """

    row_bytes: int

    @property
    def pitch_bytes(self) -> int:
        return self.row_bytes + self.row_bytes // (2 * VECTOR_BYTES) * _GAP_BYTES - u32.bytes

    def chunk(self, tile: Value, row: Value, chunk: Int) -> Callable[[int], Value]:
        first = tile + (row * self.pitch_bytes + chunk * VECTOR_BYTES + chunk // 2 * _GAP_BYTES)
        return lambda below: first + below * self.pitch_bytes

    def store(self, address: Value, chunk: Value, wanted: Value | bool) -> None:
        for index, word in enumerate(unpack(chunk, u32)):
            store(address + index * u32.bytes, word, wanted)


def rows_for(instruction: WarpInstruction, row_bytes: int) -> SwizzledRows | PaddedRows:
    return (PaddedRows if instruction.takes_words else SwizzledRows)(row_bytes)

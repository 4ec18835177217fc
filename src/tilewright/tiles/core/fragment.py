"""What every mainloop ends with, and every epilogue begins with."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tilewright.lang import Int, Registers, Value


@dataclass(frozen=True)
class Fragment:
    """A rectangle of a tile's sums, held by one warp. Every pair in it is a (pixel, filter).

    `origin` places the rectangle in the tile, and `lane` places a thread's first sum in the rectangle. `registers`
    finds each of the thread's sums by its distance from that one.
    """

    size: tuple[int, int]
    origin: tuple[Int, Int]
    lane: tuple[Value, Value]
    registers: Mapping[tuple[int, int], tuple[Registers, int]]

    def __getitem__(self, offset: tuple[int, int]) -> Value:
        array, index = self.registers[offset]
        return array[index]

    def placed_sums(self) -> Iterator[tuple[Value, Value, Value]]:
        """This thread's sums, each after its row and its column in the tile."""
        row, column = (lane + origin for lane, origin in zip(self.lane, self.origin, strict=True))
        return ((row + down, column + across, self[down, across]) for down, across in self.registers)

    @property
    def filter_offsets(self) -> list[int]:
        return sorted({filter for _, filter in self.registers})

    def transposed(self) -> Fragment:
        registers = {(across, down): register for (down, across), register in self.registers.items()}
        return Fragment(self.size[::-1], self.origin[::-1], self.lane[::-1], registers)

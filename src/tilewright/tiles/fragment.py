"""What every main loop ends with, and every epilogue begins with."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from tilewright.lang import Registers, Value


@dataclass(frozen=True)
class Fragment:
    """A thread's share of a tile's sums.

    `pixel` and `filter` place the thread's first sum in the tile, and `registers` finds each sum by its (pixel, filter)
    distance from that one.
    """

    pixel: Value
    filter: Value
    registers: Mapping[tuple[int, int], tuple[Registers, int]]

    def __getitem__(self, offset: tuple[int, int]) -> Value:
        array, index = self.registers[offset]
        return array[index]

    @property
    def filter_offsets(self) -> list[int]:
        return sorted({filter for _, filter in self.registers})

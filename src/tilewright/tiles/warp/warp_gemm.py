"""One warp's share of one tile, summed by any warp-level instruction. Pixels are its rows, and filters its columns."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache

from tilewright.lang import Int, Registers, Value, Variable, constant, f16, f32, load, loop, pack, u32
from tilewright.problem import VECTOR_BYTES
from tilewright.targets.warp_instruction import Map, WarpInstruction
from tilewright.tiles.core.fragment import Fragment
from tilewright.tiles.core.promotion import clear, promote, promoted_steps

# A tile in shared memory: from a row and a chunk, to that chunk's address in the row so many below.
Chunks = Callable[[Value, Int], Callable[[int], Value]]

# What a lane has fetched of the pixels and of the filters, by row.
Operands = Sequence[Mapping[int, Value]]


class WarpGemm:
    """`size` and `origin` are (pixels, filters). With a `period`, the sums are promoted after that many steps."""

    def __init__(
        self,
        instruction: WarpInstruction,
        size: tuple[int, int],
        origin: tuple[Value, Value],
        lane: Value,
        row_bytes: int,
        period: int | None,
    ) -> None:
        self._instruction, self._origin, self._lane = instruction, origin, lane
        self._row_bytes, self._period = row_bytes, period
        self._rows, self._columns = range(0, size[0], instruction.rows), range(0, size[1], instruction.columns)
        corners = [(row, column) for row in self._rows for column in self._columns]
        type, each = (u32, 2) if instruction.sum_type == f16 else (instruction.sum_type, 1)
        self._sums = {corner: Registers("sums", type, instruction.registers // each) for corner in corners}
        self._totals = (
            {each: Registers("totals", f32, instruction.registers) for each in corners} if period else self._sums
        )

        registers = {}
        for (row, column), totals in self._totals.items():
            for index in range(instruction.registers):
                down, across = instruction.register_offset(index)
                registers[row + down, column + across] = totals, index
        self.fragments = [Fragment(size, origin, instruction.lane_origin(lane), registers)]

    def fetched_pixels(self) -> dict[int, Value]:
        """Those of the tile that this lane names when it fetches, by their distance from the first."""
        first = self._origin[0] + self._instruction.a_source(self._lane)[0]
        return {row: first + row for row in self._rows}

    def clear(self) -> None:
        clear(list(self._sums.values()))

    def steps(self, count: Int) -> Iterator[Value]:
        if self._period:
            return promoted_steps(count, self._period, [*self._sums.values()], [*self._totals.values()], self.clear)
        self.clear()
        return loop(0, count, name="step")

    def _fetch(self, tile: Chunks, first_row: Value, source: Map, rows: range, chunk: int) -> dict[int, Value]:
        lane_row, lane_chunk = source(self._lane)
        address = tile(first_row + lane_row, lane_chunk + chunk)
        return {row: self._instruction.fetch(address(row)) for row in rows}

    def _multiply(
        self, sums: Mapping[tuple[int, int], Registers], operands: Operands, pending: list[Callable[[], None]]
    ) -> None:
        (a, b), ways = operands, self._instruction.in_turns()
        for row in self._rows:
            for column in self._columns:
                next(ways)(sums[row, column], a[row], b[column])
            if pending:
                pending.pop(0)()

    def _operands(self, filters: Chunks, pixels: Chunks) -> Iterator[Operands]:
        instruction = self._instruction
        for chunk in range(0, self._row_bytes // VECTOR_BYTES, instruction.chunks):
            a = self._fetch(pixels, self._origin[0], instruction.a_source, self._rows, chunk)
            yield a, self._fetch(filters, self._origin[1], instruction.b_source, self._columns, chunk)

    def accumulate(self, filters: Chunks, pixels: Chunks, meanwhile: Sequence[Callable[[], None]]) -> None:
        """The calls of `meanwhile` go between the first products."""
        pending = list(meanwhile)
        for operands in self._operands(filters, pixels):
            self._multiply(self._sums, operands, pending)
        for call in pending:
            call()


class PrefetchingWarpGemm(WarpGemm):
    """Leaves each step's last products to the next step, where they hide the latency of the first fetch.

    That gains 5% on an H100, but takes the registers in which loads would otherwise wait.
    """

    def steps(self, count: Int) -> Iterator[Value]:
        zeros = pack([constant(0, u32)] * 4)
        self._held = [{row: Variable("held", zeros) for row in side} for side in (self._rows, self._columns)]
        yield from super().steps(count)
        if self._instruction.sum_type == f16:
            self.clear()
            self._multiply(self._sums, self._held, [])
            promote([*self._sums.values()], [*self._totals.values()])
        else:
            self._multiply(self._totals, self._held, [])

    def _operands(self, filters: Chunks, pixels: Chunks) -> Iterator[Operands]:
        earlier: Operands = self._held
        for fetched in super()._operands(filters, pixels):
            yield earlier
            earlier = fetched
        for held, last in zip(self._held, earlier, strict=True):
            for row, variable in held.items():
                variable.set(last[row])


class WordWarpGemm(WarpGemm):
    """For an instruction that `takes_words`, in fixed registers. So each operand is loaded just as it is needed."""

    def _words(self, tile: Chunks, first_row: Value, source: Map, chunk: int) -> Callable[[int], list[Value]]:
        address, count = tile(first_row + source(self._lane)[0], chunk), self._instruction.chunks * VECTOR_BYTES
        return lambda row: [load(f32, address(row) + offset) for offset in range(0, count, f32.bytes)]

    def accumulate(self, filters: Chunks, pixels: Chunks, meanwhile: Sequence[Callable[[], None]]) -> None:
        instruction = self._instruction
        for call in meanwhile:
            call()
        for chunk in range(0, self._row_bytes // VECTOR_BYTES, instruction.chunks):
            # The registers hold the latest of each operand.
            a = lru_cache(1)(self._words(pixels, self._origin[0], instruction.a_source, chunk))
            b = lru_cache(1)(self._words(filters, self._origin[1], instruction.b_source, chunk))
            ways = instruction.in_turns()
            for (row, column), sums in self._sums.items():
                next(ways)(sums, a(row), b(column))

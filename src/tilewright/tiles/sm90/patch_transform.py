"""Winograd's input transform: producers' warps add and subtract a patch's rows, in place, before wgmma reads that.

Two rows of outputs see four rows of inputs, d0 to d3. A patch serves one of two rounds, each of which needs two rows:

    row       0            1            2            3            4 ..
    inner                  (d1 + d2)/2  (d1 - d2)/2  the next pair's
    outer     (d0 - d2)/2  (d1 - d3)/2  the next pair's

Halving keeps a sum from overflowing. A thread takes one 16-byte chunk of one column's channels, in two rows of every
four. No other thread reads those, so within a round the warps need no barrier.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from tilewright.lang import Int, Type, Value, Variable, load, loop, pack, store, u32, u32x4, unpack, when
from tilewright.problem import Ints
from tilewright.targets.nvidia import halves
from tilewright.targets.nvidia.swizzle import CHUNK_BYTES
from tilewright.targets.nvidia.threads import LANES, sync_named
from tilewright.tiles.core.smem_layouts import chunk_address
from tilewright.tiles.core.thread_map import digits
from tilewright.tiles.sm90.patch_prologue import FIRST_WARP, WARPS
from tilewright.tiles.sm90.pipeline import TransformPipeline
from tilewright.tiles.sm90.roles import CooperativeRoles, RegisterBudget
from tilewright.tiles.sm90.tma_loaders import PatchLoader

# The rows of one turn of a thread's loop, and the threads that share them. The swizzle must repeat after a turn.
TURN_ROWS, SHARES = 4, 2

# The lower ones are the block's and the warpgroups'.
BARRIER = 15

BUDGET = RegisterBudget(producer_groups=2, producer_registers=48, consumer_registers=208)


def takes(width: int, row_bytes: int) -> bool:
    """Whether the warps are enough for a patch of this width."""
    return width % 2 == 0 and SHARES * width * row_bytes <= WARPS * LANES * CHUNK_BYTES


class ThreadRows:
    """A thread's chunks in one patch. A row is named by its turn's first, and by how far it lies below that."""

    def __init__(self, first: Callable[[int], Value], size: Ints, row_bytes: int) -> None:
        self._first, (self._width, rows) = first, size
        self._pitch_bytes, self._height = self._width * row_bytes, rows - 2

    def _address(self, turn: Int, down: int) -> Value:
        return self._first(down * self._width) + turn * self._pitch_bytes

    def top(self) -> Value:
        return load(u32x4, self._address(0, 0))

    def each_turn(self, *downs: int) -> Iterator[tuple[Value, list[Value]]]:
        """A turn's first row and chunks. They load a turn ahead, since beside wgmma that takes 300 cycles."""
        coming = [Variable("coming_chunk", load(u32x4, self._address(0, down))) for down in downs]
        for turn in loop(0, self._height, TURN_ROWS, "patch_row"):
            chunks, more = [pack(unpack(each, u32)) for each in coming], turn < self._height - TURN_ROWS
            for chunk, down in zip(coming, downs, strict=True):
                chunk.set(load(u32x4, self._address(turn, down + TURN_ROWS), more))
            yield turn, chunks

    def write(self, turn: Int, down: int, chunk: Value) -> None:
        store(self._address(turn, down), chunk)


class PatchTransform:
    """Transforms the patches of a `type` that `loader` brings into the `pipeline`."""

    def __init__(self, type: Type, roles: CooperativeRoles, pipeline: TransformPipeline, loader: PatchLoader) -> None:
        self._type, self._pipeline, self._loader = type, pipeline, loader
        self._width, self._row_bytes = loader.size[0], loader.layout.depth * type.bytes
        thread = (roles.producer_warp - FIRST_WARP) * LANES + roles.lane
        self._chunk, self._column, self._share = digits(thread, (self._row_bytes // CHUNK_BYTES, self._width, SHARES))

    def _halved(self, first: Value, second: Value, sign: int) -> Value:
        """`(first + sign * second) / 2`, for two chunks."""
        scaled = partial(halves.scaled_add, self._type)
        words = zip(unpack(first, u32), unpack(second, u32), strict=True)
        return pack([scaled(b, sign / 2, scaled(a, 0.5)) for a, b in words])

    @contextmanager
    def _own_rows(self, first_row: Value) -> Iterator[ThreadRows]:
        """Waits for the next patch, and gives this thread its rows there, if it has any."""
        pixel = first_row * self._width + self._column
        with self._pipeline.transformer_wait() as stage, when(self._share < SHARES):
            first = chunk_address(stage[self._loader].address, self._row_bytes, pixel, self._chunk)
            yield ThreadRows(first, self._loader.size, self._row_bytes)

    def end_round(self) -> None:
        """Rows now change hands. TMA refills a patch in between, but compute-sanitizer does not follow that order."""
        sync_named(BARRIER, WARPS * LANES)

    def inner(self) -> None:
        """To the next patch. A thread takes every other pair."""
        with self._own_rows(1 + 2 * self._share) as rows:
            for turn, (upper, lower) in rows.each_turn(0, 1):
                rows.write(turn, 0, self._halved(upper, lower, 1))
                rows.write(turn, 1, self._halved(upper, lower, -1))

    def outer(self) -> None:
        """To the next patch. A thread walks down every other row."""
        with self._own_rows(self._share) as rows:
            upper = [Variable("upper_row", word) for word in unpack(rows.top(), u32)]
            for turn, (middle, lower) in rows.each_turn(2, 4):
                rows.write(turn, 0, self._halved(pack(upper), middle, -1))
                rows.write(turn, 2, self._halved(middle, lower, -1))
                for word, value in zip(upper, unpack(lower, u32), strict=True):
                    word.set(value)

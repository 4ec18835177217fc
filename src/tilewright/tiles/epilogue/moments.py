"""Statistics from the epilogue: each filter's count, mean and M2, of the outputs as they are stored.

A warp sums its outputs of one tile from where it has staged them, and merges that into a part in the workspace. A
persistent block meets the same filters again after a fixed `period` of tiles, so those tiles share one part. Only one
thread ever touches a part, so the order is fixed, and nothing needs an atomic or a fence.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright.lang import (
    Int,
    Value,
    Variable,
    f32,
    i64,
    load,
    maximum,
    minimum,
    pack,
    parameter,
    pointer,
    store,
    u32x4,
    unpack,
)
from tilewright.problem import Problem, Tensor, ceil_div
from tilewright.problem.norm import MOMENTS
from tilewright.tiles.core.divide import Divisor
from tilewright.tiles.core.schedule import Tile

MOMENT_PARTS = "moment_parts"
MOST_PARTS_BYTES = 16 << 20

# While wgmma keeps shared memory busy, a load from it waits long, so many start together.
ROWS_IN_FLIGHT = 8

_LARGEST = 3e38


class Moments(NamedTuple):
    """M2 is the sum of squared distances from the mean. Plain sums of squares would cancel where that is far from 0."""

    count: Value  # type: ignore[assignment]
    mean: Value
    m2: Value

    @classmethod
    def about(cls, pivot: Value, count: Value, distances: Value, squares: Value) -> Moments:
        """From the sums of the distances to a pivot near the mean, and of their squares."""
        offset = distances / maximum(count, 1.0)
        # If the squares have overflowed, M2 is Inf, and Inf less Inf would be NaN.
        return cls(count, pivot + offset, maximum(squares - minimum(distances * offset, _LARGEST), 0.0))

    def merged(self, other: Moments) -> Moments:
        """By Chan's formula. Either may be empty."""
        count, distance = self.count + other.count, other.mean - self.mean
        step = distance * (other.count / maximum(count, 1.0))
        return Moments(count, self.mean + step, self.m2 + other.m2 + step * self.count * distance)


class Distances:
    """Running sums of one filter's distances to a `pivot`, which is one of its own values, and of their squares."""

    def __init__(self, pivot: Value) -> None:
        self.pivot, self.plain, self.squares = pivot, Variable("distances", 0.0), Variable("squares", 0.0)

    def add(self, distance: Value) -> None:
        self.plain += distance
        self.squares += distance * distance


class Slots(NamedTuple):
    """Each set of statistics covers so many tiles of pixels. A tile's pixels are split between `shares` warps."""

    set_tiles: int
    period: int
    shares: int

    def parts(self, moments: Tensor) -> Tensor:
        """(sets times filters, slots, moments). Neighbouring filters lie side by side, as their threads do."""
        shape = moments.size // MOMENTS, self.period * self.shares, MOMENTS
        return Tensor.dense(MOMENT_PARTS, "float32", shape, (2, 0, 1))


def set_count(problem: Problem) -> int:
    return problem.epilogue.moments.shape[0] if problem.epilogue.moments else 1


def slots_for(problem: Problem, set_tiles: int | None, period: int, shares: int) -> Slots | None:
    """None if the tiles do not keep to one set each, or if the parts would be too many."""
    if set_tiles is None or problem.batches > 1:
        return None
    slots = Slots(set_tiles, min(period, set_tiles), shares)
    parts = slots.period * shares * set_count(problem) * problem.filters
    return slots if parts * MOMENTS * f32.bytes <= MOST_PARTS_BYTES else None


def linear_set_tiles(problem: Problem, pixels: int, tile_pixels: int) -> int | None:
    """How many tiles a set has, of so many consecutive `pixels` in all, unless some run on into the next."""
    own = pixels // (sets := set_count(problem))
    return ceil_div(own, tile_pixels) if sets == 1 or own % tile_pixels == 0 else None


class Part:
    """One filter's part. Making it starts the load of what earlier tiles have left there."""

    def __init__(self, address: Value, is_begun: Value, exists: Value) -> None:
        self._address, self._exists = address, exists
        self._earlier = load(u32x4, address, is_begun & exists)

    def merge(self, moments: Moments) -> None:
        total = Moments(*unpack(self._earlier, f32)[:3]).merged(moments)
        store(self._address, pack([*total, total.count]), self._exists)

    def add(self, sums: Sequence[Value]) -> None:
        """For a part that holds a norm's two backward sums."""
        totals = [own + earlier for own, earlier in zip(sums, unpack(self._earlier, f32), strict=False)]
        store(self._address, pack(totals * 2), self._exists)


class MomentParts:
    """The parts in the workspace, as this warp reaches them. It has this `share` of each tile's pixels."""

    def __init__(self, slots_of: Callable[[Problem], Slots | None], share: Int) -> None:
        def slots(problem: Problem) -> Slots:
            found = slots_of(problem)
            assert found is not None
            return found

        self._start, self._share = pointer(MOMENT_PARTS), share
        self._set_tiles = Divisor.declare("set_tiles", lambda problem: slots(problem).set_tiles)
        self._period = Divisor.declare("period", lambda problem: slots(problem).period)
        self._sets, self._filters = parameter("sets", set_count), parameter("filters", lambda p: p.filters)

    def set_of(self, tile: Tile) -> Value:
        return self._set_tiles.quotient(tile.pixels)

    def exists(self, tile: Tile, filter: Value) -> Value:
        return (self.set_of(tile) < self._sets) & (filter < tile.filter_stop)

    def of(self, tile: Tile, filter: Value, wanted: Value | bool) -> Part:
        own_set, within = self._set_tiles.divmod(tile.pixels)
        lap, turn = self._period.divmod(within)
        row = (turn + self._period.value * self._share) * self._sets + own_set
        address = self._start + (row * self._filters + filter).to(i64) * (MOMENTS * f32.bytes)
        return Part(address, lap > 0, self.exists(tile, filter) & wanted)

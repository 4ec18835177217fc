"""The two ways in which a norm's kernels go through an image: along its planes, or down its columns.

A walk launches the grid, and gives each thread vectors whose elements keep their channels from turn to turn. So a
thread loads its terms once, and keeps its sums in registers. The threads that share a channel add those up into a part.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import add

from tilewright import lang
from tilewright.lang import Array, Int, Value, f32, i32
from tilewright.targets import Chip
from tilewright.targets.capabilities import follow_previous_kernel

# An index into the walk's images, and whether it lies inside them.
Place = tuple[tuple[Value, Value, Value], Value]

# Unevenly spaced, so that they do not all fall on an image's edge.
_PROBES = 0.21, 0.47, 0.79

_ROWS_IN_FLIGHT = 4

# A thread of `Columns` holds many terms. With fewer blocks than this, too few loads would be in flight.
COLUMN_BLOCKS_PER_SM = 2


def block_threads(chip: Chip) -> int:
    return min(256, chip.threads)


def vectors_in_flight(vector: int) -> int:
    return 4 if vector > 2 else 8


def _fraction_of(size: Value, fraction: float) -> Value:
    return (size.to(f32) * fraction).to(i32)


class Walk(ABC):
    """`splits` and `width` size the launch, as each kind of walk says. One `from_end` starts at the image's end.

    This thread's `part` is a (sample, column or channel, split), and one thread `holds_part`.
    """

    part: tuple[Value, Value, Value]
    holds_part: Value

    def __init__(self, chip: Chip, image: Array, splits: Value, width: Value, from_end: bool) -> None:
        self.vector = image.vector_bytes // image.dtype.bytes
        self._shape = [lang.constant(size, i32) for size in image.shape]
        self._splits, self._width, self._from_end = splits, width, from_end
        self._in_flight = vectors_in_flight(self.vector)
        self._start(chip)
        follow_previous_kernel(chip)

    def _in_order(self, index: Value, count: Int) -> Value:
        return (count - 1) - index if self._from_end else index

    def load(self, image: Array, place: Place) -> list[Value]:
        return [each.to(f32) for each in image.load_vector(place[0], self.vector, place[1])]

    def store(self, image: Array, place: Place, values: Sequence[Value]) -> None:
        image.store_vector(place[0], [each.to(image.dtype) for each in values], place[1])

    def vectors(self, *images: Array | None) -> Iterator[tuple[Place, list[list[Value]]]]:
        """A run-time loop. Each turn loads several vectors of every image before it gives the first."""
        for places in self._turns():
            loaded = [[self.load(each, place) if each else [] for each in images] for place in places]
            for place, values in zip(places, loaded, strict=True):
                with lang.when(place[1]):
                    yield place, values

    @abstractmethod
    def _start(self, chip: Chip) -> None:
        """Sets the grid, and finds this thread's share."""

    @abstractmethod
    def _turns(self) -> Iterator[list[Place]]: ...

    @abstractmethod
    def terms(self, array: Array) -> list[Value]:
        """For each element of a vector. `array` is (samples or 1, groups or channels)."""

    @abstractmethod
    def probes(self, image: Array) -> list[list[Value]]:
        """Three vectors of values from each element's channel, the same in all threads that share a part."""

    @abstractmethod
    def totals(self, common: Sequence[Value], *summed: Sequence[Value]) -> list[Value]:
        """From values for each element of every thread's vector, those of the part.

        A part's threads all agree on the `common` values. The others are added up.
        """


class Planes(Walk):
    """For images of (N, C, pixels). Each plane is cut into `splits` runs of `width` pixels, one for each warp."""

    def _start(self, chip: Chip) -> None:
        (samples, channels, _), threads = self._shape, block_threads(chip)
        runs, warps, self._lanes = samples * channels * self._splits, threads // chip.lanes, chip.lanes
        lang.grid(lang.cdiv(runs, warps), threads)
        number = lang.block_index() * warps + lang.warp_index()
        run = self._in_order(lang.minimum(number, runs - 1), runs)
        plane, self._lane, self._exists = run // self._splits, lang.thread_index() % chip.lanes, number < runs
        self.part = plane // channels, plane % channels, run % self._splits
        self.holds_part = self._exists & (self._lane == 0)

    def _turns(self) -> Iterator[list[Place]]:
        (sample, channel, split), step = self.part, self._lanes * self.vector
        start = split * self._width
        length = lang.select(self._exists, lang.minimum(self._width, self._shape[2] - start), 0)
        for first in lang.loop(0, length, step * self._in_flight):
            offsets = (first + self._lane * self.vector + each * step for each in range(self._in_flight))
            yield [((sample, channel, start + offset), offset < length) for offset in offsets]

    def terms(self, array: Array) -> list[Value]:
        sample, channel, _ = self.part
        index = lang.minimum(sample, array.shape[0] - 1), channel // (self._shape[1] // array.shape[1])
        return [array.load(index).to(f32)] * self.vector

    def probes(self, image: Array) -> list[list[Value]]:
        pixels = (_fraction_of(self._shape[2], each) for each in _PROBES)
        return [[image.load((*self.part[:2], pixel)).to(f32)] * self.vector for pixel in pixels]

    def totals(self, common: Sequence[Value], *summed: Sequence[Value]) -> list[Value]:
        return [common[0], *(lang.warp_sum(reduce(add, values)) for values in summed)]


class Columns(Walk):
    """For images of (samples, rows, columns), in which a column belongs to one channel.

    A block takes `width` vectors of each row, and so many rows at a time as it has threads for. `splits` blocks take
    those batches of rows in turns, so that the grid as a whole moves through memory in order.

        thread 0   1   .. width-1     row r
               width  .. 2*width-1    row r + 1
    """

    def _start(self, chip: Chip) -> None:
        (samples, _, columns), self._threads = self._shape, block_threads(chip)
        self._tile_columns = self._width * self.vector
        tiles = lang.cdiv(columns, self._tile_columns)
        lang.grid(samples * self._splits * tiles, self._threads, blocks_per_sm=COLUMN_BLOCKS_PER_SM)
        block, thread = lang.block_index(), lang.thread_index()
        first, split = block % tiles * self._tile_columns, block // tiles % self._splits
        sample = self._in_order(block // tiles // self._splits, samples)
        self._row, self._rows_at_once = thread // self._width, self._threads // self._width
        self._column = first + thread % self._width * self.vector
        self._exists = (self._column < columns) & (self._row < self._rows_at_once)
        self.part = sample, first + thread, split
        self.holds_part = (thread < self._tile_columns) & (first + thread < columns)

    def _turns(self) -> Iterator[list[Place]]:
        (sample, _, split), batch_rows = self.part, self._rows_at_once * self._in_flight
        batches = lang.cdiv(self._shape[1], batch_rows)
        for batch in lang.loop(split, batches, self._splits):
            first = self._in_order(batch, batches) * batch_rows + self._row
            rows = (first + each * self._rows_at_once for each in range(self._in_flight))
            yield [((sample, row, self._column), self._exists & (row < self._shape[1])) for row in rows]

    def terms(self, array: Array) -> list[Value]:
        sample, sharing = lang.minimum(self.part[0], array.shape[0] - 1), self._shape[2] // array.shape[1]
        index, within, values = self._column // sharing, self._column % sharing, []
        for _ in range(self.vector):
            values.append(array.load((sample, index), self._exists).to(f32))
            is_last = within + 1 == sharing
            index, within = index + is_last.to(i32), lang.select(is_last, 0, within + 1)
        return values

    def probes(self, image: Array) -> list[list[Value]]:
        rows = (_fraction_of(self._shape[1], each) for each in _PROBES)
        return [self.load(image, ((self.part[0], row, self._column), self._exists)) for row in rows]

    def totals(self, common: Sequence[Value], *summed: Sequence[Value]) -> list[Value]:
        thread, fields = lang.thread_index(), [common, *summed]
        slots = lang.SharedArray("slots", f32, (len(fields), self._threads * self.vector))
        for field, values in enumerate(fields):
            slots.store_vector((field, thread * self.vector), values)
        lang.sync_block()
        totals = [lang.Variable("total", 0.0) for _ in summed]
        for first in lang.loop(0, self._rows_at_once, _ROWS_IN_FLIGHT):
            rows = [first + each for each in range(_ROWS_IN_FLIGHT)]
            places = [(row * self._tile_columns + thread, self.holds_part & (row < self._rows_at_once)) for row in rows]
            for field, total in enumerate(totals, 1):
                total += reduce(add, [slots.load((field, slot), mask) for slot, mask in places])
        return [slots.load((0, thread)), *totals]

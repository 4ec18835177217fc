"""A box of values in shared memory, and copying one there from any strides."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from tilewright.lang import VECTORS, Int, Type, Value, load, pack, store, sync_block, unpack, when
from tilewright.problem import VECTOR_BYTES, Ints, ceil_div, round_up
from tilewright.targets import Chip
from tilewright.targets.nvidia import async_copy
from tilewright.tiles.spread import Spread

CHANNELS, COLUMNS = 0, 1

# The registers in which a thread's loads may wait.
REGISTERS_IN_FLIGHT = 24

# From a thread's own index along one axis of a box and a distance from it, to an offset in global memory and whether
# there is a value there. What depends only on the first is worked out once.
Locate = Callable[[Value, int], tuple[Value, Value | bool]]


def run_type(type: Type, width: int) -> Type:
    return type if width == 1 else VECTORS[type.bytes * width]


@dataclass(frozen=True)
class SharedBox:
    """The elements along the axis `along` are adjacent: the channels of each pixel, or the columns of each plane."""

    type: Type
    sizes: Ints
    along: int
    # Lines take an odd number of chunks, which spreads neighbouring ones over the banks.
    staggered: bool = False

    @property
    def pitches(self) -> list[int]:
        pitches, step = [0] * len(self.sizes), self.type.bytes
        for axis in (*range(self.along, len(self.sizes)), *range(self.along)):
            pitches[axis], step = step, step * self.sizes[axis]
            if axis == self.along:
                step = (ceil_div(step, VECTOR_BYTES) | self.staggered) * VECTOR_BYTES
        return pitches

    @property
    def bytes(self) -> int:
        return round_up(max(map(math.prod, zip(self.pitches, self.sizes, strict=True))), VECTOR_BYTES)

    def offset(self, index: Sequence[Int]) -> Int:
        return sum(at * pitch for at, pitch in zip(index, self.pitches, strict=False))

    def read(self, address: Value, count: int, aligned_to: int, mask: Value | bool = True) -> list[Value]:
        """At least `count` adjacent values, from an index that is a multiple of `aligned_to`."""
        width = math.gcd(aligned_to, VECTOR_BYTES // self.type.bytes)
        runs = (load(run_type(self.type, width), address + at * self.type.bytes, mask) for at in range(0, count, width))
        return [value for run in runs for value in unpack(run, self.type)]

    def write(self, address: Value, along: int, values: Sequence[Value], mask: Value | bool = True) -> None:
        """A run of values along any axis, from an index that is a multiple of their count."""
        width = math.gcd(len(values), VECTOR_BYTES // self.type.bytes) if along == self.along else 1
        for at in range(0, len(values), width):
            store(address + at * self.pitches[along], pack(values[at : at + width]), mask)


def copies_directly(box: SharedBox, source: Type, spread: Spread, chip: Chip) -> bool:
    unchanged = source == box.type and (spread.along == box.along or spread.width == 1)
    return unchanged and spread.width * source.bytes >= 4 and chip.generation >= 80


def copy_in(
    box: SharedBox,
    destination: Value,
    type: Type,
    source: Value,
    locators: Sequence[Locate],
    spread: Spread,
    thread: Value,
    chip: Chip,
) -> None:
    """All threads start to fill a box, with zeros where there is no value. `finish_copies` completes it."""
    strides = spread.strides

    with when(thread < spread.busy_threads):
        origin = spread.origin(thread)
        corner = destination + box.offset(origin)

        @cache
        def place(offset: Ints) -> tuple[Value, Value | bool, Value | bool]:
            """For the last axes: the address, whether a value is there, and whether the item is in the box."""
            if not offset:
                return source, True, True
            axis, (address, exists, wanted) = len(origin) - len(offset), place(offset[1:])
            distance, inside, within = along_axis(axis, offset[0])
            return address + distance, _both(exists, inside), _both(wanted, within)

        @cache
        def along_axis(axis: int, offset: int) -> tuple[Value, Value | bool, Value | bool]:
            whole = offset + strides[axis] <= box.sizes[axis]
            return *locators[axis](origin[axis], offset), whole or origin[axis] < box.sizes[axis] - offset

        items = ((corner + box.offset(offset), *place(offset)) for offset in spread.offsets())
        if copies_directly(box, type, spread, chip):
            for slot, address, exists, wanted in items:
                with when(wanted):
                    async_copy.copy(spread.width * type.bytes, slot, address, exists)
            return
        unit = run_type(type, spread.width)
        while batch := list(itertools.islice(items, REGISTERS_IN_FLIGHT // ceil_div(unit.bytes, 4))):
            loaded = [load(unit, address, _both(exists, wanted)) for _, address, exists, wanted in batch]
            for (slot, _, _, wanted), run in zip(batch, loaded, strict=True):
                box.write(slot, spread.along, [value.to(box.type) for value in unpack(run, type)], wanted)


def finish_copies(chip: Chip) -> None:
    if chip.generation >= 80:
        async_copy.wait_for_copies()
    sync_block()


def _both(first: Value | bool, second: Value | bool) -> Value | bool:
    return second if first is True else first if second is True else first & second

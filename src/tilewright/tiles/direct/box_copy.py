"""Copying a box to shared memory from any strides, transposing it if need be."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache

from tilewright.lang import Type, Value, load, select, sync_block, u32, unpack, when
from tilewright.problem import Ints, ceil_div
from tilewright.targets import Chip
from tilewright.targets.nvidia import async_copy
from tilewright.tiles.core.box_memory import CHANNELS, COLUMNS, SharedBox, moved, run_type
from tilewright.tiles.core.thread_map import ThreadMap

# The registers in which a thread's loads may wait.
REGISTERS_IN_FLIGHT = 24

# From a thread's own index along one axis of a box and a distance from it, to an offset in global memory and whether
# there is a value there. What depends only on the first is worked out once.
Locate = Callable[[Value, int], tuple[Value, Value | bool]]

# Stores an item, given its offset from the thread's origin, its runs as they were loaded, and a mask.
Put = Callable[[Ints, Sequence[Value], Value | bool], None]


def copies_directly(box: SharedBox, source: Type, thread_map: ThreadMap, chip: Chip) -> bool:
    unchanged = source == box.type and (thread_map.along == box.along or thread_map.width == 1)
    return unchanged and thread_map.width * source.bytes >= 4 and chip.generation >= 80


def _put_along(box: SharedBox, start: Value, origin: Sequence[Value], type: Type) -> Put:
    slot = box.around(start, origin)
    return lambda offset, runs, mask: box.write(slot(offset), [x.to(box.type) for x in unpack(runs[0], type)], mask)


def _put_across(box: SharedBox, start: Value, origin: Sequence[Value], type: Type, thread_map: ThreadMap) -> Put:
    """For runs that cross the box's lines. Columns that are 8 apart share their banks, so the lanes that have them take
    their runs' words in different orders."""
    words = max(thread_map.width * type.bytes // u32.bytes, 1) if thread_map.along == COLUMNS else 1
    order, word_values = origin[COLUMNS] >> 3 & words - 1 if words > 1 else 0, thread_map.width // words
    slots = [box.around(start, moved(origin, COLUMNS, (word ^ order) * word_values)) for word in range(words)]

    def reordered(run: Value) -> list[Value]:
        parts = unpack(run, run_type(type, word_values))
        for bit in (1, 2)[: words // 2]:
            parts = [select(order & bit != 0, parts[word ^ bit], own) for word, own in enumerate(parts)]
        return [value.to(box.type) for part in parts for value in unpack(part, type)]

    def put(offset: Ints, runs: Sequence[Value], mask: Value | bool) -> None:
        for at, adjacent in enumerate(zip(*map(reordered, runs), strict=True)):
            box.write(slots[at // word_values](moved(offset, thread_map.along, at % word_values)), adjacent, mask)

    return put


def copy_in(
    box: SharedBox,
    destination: Value,
    type: Type,
    source: Value,
    locators: Sequence[Locate],
    thread_map: ThreadMap,
    thread: Value,
    chip: Chip,
) -> None:
    """All threads start to fill a box, with zeros where there is no value. `finish_copies` completes it."""
    strides = thread_map.strides

    with when(thread < thread_map.busy_threads):
        origin = thread_map.origin(thread)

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

        unit, pending = run_type(type, thread_map.width), iter(thread_map.offsets())
        if copies_directly(box, type, thread_map, chip):
            slot_at = box.around(destination, origin)
            for offset in pending:
                slot, (address, exists, wanted) = slot_at(offset), place(offset)
                with when(wanted):
                    async_copy.copy(unit.bytes, slot, address, exists)
            return

        def load_runs(offset: Ints) -> Iterator[Value]:
            for channel in range(thread_map.depth):
                address, exists, _ = place(moved(offset, CHANNELS, channel))
                yield load(unit, address, _both(exists, place(offset)[2]))

        at_once = REGISTERS_IN_FLIGHT // (thread_map.depth * ceil_div(unit.bytes, 4))
        target = box, destination, origin, type
        put = _put_along(*target) if thread_map.along == box.along else _put_across(*target, thread_map)
        while batch := {offset: list(load_runs(offset)) for offset in itertools.islice(pending, at_once)}:
            for offset, runs in batch.items():
                put(offset, runs, place(offset)[2])


def finish_copies(chip: Chip) -> None:
    if chip.generation >= 80:
        async_copy.wait_for_copies()
    sync_block()


def _both(first: Value | bool, second: Value | bool) -> Value | bool:
    return second if first is True else first if second is True else first & second

"""Global memory, which checks bounds, and shared memory, which also remembers who touched each byte."""

from __future__ import annotations

import ctypes
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.emulator.events import FENCED, ORDINARY, Event, Events
from tilewright.emulator.faults import KernelFault
from tilewright.emulator.lanes import LaneOrder
from tilewright.emulator.writes import Write, Written
from tilewright.lang.machine import RANK_SHIFT, Addresses, Bytes, Clock

# As on Hopper, where the system keeps the first KiB. A stray zero address is then out of bounds.
SHARED_START = 1024

BANKS, BANK_BYTES = 32, 4


def _check_aligned(addresses: Addresses, width: int, space: str) -> None:
    if (wrong := addresses & (width - 1)).any():
        raise KernelFault("misaligned", f"{width} bytes at {space} address {addresses[wrong != 0][0]:#x}")


@dataclass(frozen=True)
class Buffer:
    """An operand in host memory: its first element's address, and the offsets from there that belong to it."""

    address: int
    span_bytes: range
    writable: bool
    shape: tuple[int, ...] = ()
    strides_bytes: tuple[int, ...] = ()
    itemsize: int = 1

    def element_addresses(self) -> NDArray[np.int64]:
        offsets = np.ix_(
            *(np.arange(size) * stride for size, stride in zip(self.shape, self.strides_bytes, strict=True))
        )
        return np.asarray(sum(offsets, self.address))


class GlobalMemory:
    """One launch's operands and `writes`. `previous` has those of the launch before, if the same call made that."""

    def __init__(self, buffers: Iterable[Buffer], previous: Written | None) -> None:
        self._buffers, self._previous = list(buffers), previous
        self.writes: list[Write] = []

    def may_be_read_early(self, addresses: Addresses) -> bool:
        """Whether these hold their values already while the stream's previous kernel still runs."""
        return self._previous is not None and not self._previous.covers(addresses, 1).any()

    def _rows(self, addresses: Addresses, width: int, writing: bool) -> tuple[Bytes, Addresses]:
        """A view of the addressed memory in rows of `width` bytes, and the rows that the addresses name."""
        _check_aligned(addresses, width, "global")
        low, high = int(addresses.min()), int(addresses.max()) + width
        for buffer in self._buffers:
            inside = buffer.span_bytes.start <= low - buffer.address and high - buffer.address <= buffer.span_bytes.stop
            if inside and (buffer.writable or not writing):
                memory = np.asarray((ctypes.c_uint8 * (high - low)).from_address(low))
                return memory.reshape(-1, width), (addresses - low) // width
        kind = "output" if writing else "operand"
        raise KernelFault("out of bounds", f"global addresses {low:#x} to {high:#x} are not all within one {kind}")

    def read(self, addresses: Addresses, width: int) -> Bytes:
        if len(addresses) == 0:
            return np.zeros((0, width), np.uint8)
        memory, rows = self._rows(addresses, width, writing=False)
        return memory.take(rows, axis=0)

    def write(self, addresses: Addresses, data: Bytes) -> None:
        memory, rows = self._rows(addresses, data.shape[1], writing=True)
        memory[rows] = data
        if (memory.take(rows, axis=0) != data).any():
            raise KernelFault("race", "two lanes write different values to the same global address")


def bank_conflicts(addresses: Addresses, width: int) -> int:
    """The extra cycles that one warp's access takes. Lanes are served in turns of at most 128 bytes."""
    return _conflicts(tuple((addresses // BANK_BYTES).tolist()), BANKS * BANK_BYTES // max(width, BANK_BYTES))


# Every block, and every step of a mainloop, makes the same few accesses.
@lru_cache(maxsize=4096)
def _conflicts(words: tuple[int, ...], lanes_in_turn: int) -> int:
    turns = (set(words[first : first + lanes_in_turn]) for first in range(0, len(words), lanes_in_turn))
    return sum(max(Counter(word % BANKS for word in turn).values()) - 1 for turn in turns)


class SharedMemory:
    """One block's bytes, with the last write to each, and each agent's last read of it.

    An ordinary access comes with its warp's `LaneOrder`, which is asked only about bytes that were touched lately.
    """

    def __init__(self, size_bytes: int, events: Events) -> None:
        self._size_bytes, self._events = size_bytes, events
        padded = size_bytes + -size_bytes % 16
        self._data = np.zeros(padded, np.uint8)
        self._written = np.zeros(padded, np.int32)
        self._read: dict[int, NDArray[np.int32]] = {}
        # The last access by each agent, the cluster's other blocks included. The block must outlive them all.
        self.last_access: dict[int, int] = {}

    def _rows(self, addresses: Addresses, width: int, event: Event) -> Addresses:
        _check_aligned(addresses, width, "shared")
        offsets = addresses - (addresses[0] >> RANK_SHIFT << RANK_SHIFT) - SHARED_START
        if (outside := (offsets < 0) | (offsets + width > self._size_bytes)).any():
            where = f"{width} bytes at offset {offsets[outside][0]}"
            raise KernelFault("out of bounds", f"{where}, in {self._size_bytes} bytes of shared memory")
        self.last_access[event.agent] = event.number
        return offsets // width

    def _check_follows(self, earlier: NDArray[Any], clock: Clock) -> None:
        if other := self._events.first_unknown(earlier, clock[ORDINARY]):
            raise KernelFault("race", f"nothing orders these two accesses to shared memory:{other}")

    def _check_written(self, rows: Addresses, width: int, clock: Clock, asynchronous: bool) -> NDArray[np.int32]:
        """Gives the numbers of the last writes to these bytes."""
        writes = self._written.reshape(-1, width).take(rows, axis=0)
        oldest, newest = writes.min(), writes.max()
        if oldest == 0:
            offset = rows[(writes == 0).any(axis=1)][0] * width
            raise KernelFault("unwritten", f"nothing has been written to shared memory at offset {offset}")
        if oldest == newest:
            writes = writes[0, :1]
        self._check_follows(writes, clock)
        if asynchronous and (other := self._events.first_unknown(writes, clock[FENCED])):
            raise KernelFault("race", f"there is no proxy fence between these two accesses to shared memory:{other}")
        return writes

    def touch(self, addresses: Addresses, width: int, event: Event, clock: Clock) -> None:
        self._check_written(self._rows(addresses, width, event), width, clock, asynchronous=False)

    def read(self, addresses: Addresses, width: int, event: Event, clock: Clock, lanes: LaneOrder | None) -> Bytes:
        rows = self._rows(addresses, width, event)
        writes = self._check_written(rows, width, clock, event.asynchronous)
        if lanes and lanes.has_written and writes.max() >= lanes.oldest:
            lanes.check_last(writes)
        if event.agent not in self._read:
            self._read[event.agent] = np.zeros_like(self._written)
        self._read[event.agent].reshape(-1, width)[rows] = event.number
        return self._data.reshape(-1, width).take(rows, axis=0)

    def write(self, addresses: Addresses, data: Bytes, event: Event, clock: Clock, lanes: LaneOrder | None) -> None:
        width = data.shape[1]
        rows = self._rows(addresses, width, event)
        writes = self._written.reshape(-1, width).take(rows, axis=0)
        self._check_follows(writes, clock)
        if lanes and lanes.oldest < event.number:
            own_reads = self._read.get(event.agent, self._written).reshape(-1, width).take(rows, axis=0)
            if max(writes.max(), own_reads.max()) >= lanes.oldest:
                lanes.check_last(writes, own_reads)
        for agent, reads in self._read.items():
            if self.last_access[agent] > clock[ORDINARY, agent]:
                self._check_follows(reads.reshape(-1, width).take(rows, axis=0).max(keepdims=True), clock)
        memory = self._data.reshape(-1, width)
        memory[rows] = data
        if not event.asynchronous and (memory[rows] != data).any():
            raise KernelFault("race", "two lanes write different values to the same shared address")
        self._written.reshape(-1, width)[rows] = event.number

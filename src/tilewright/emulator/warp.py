"""One warp: the `Machine` that instruction meanings are written against."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

from tilewright.emulator.events import FENCED, ORDINARY, Event, Events, empty_clock
from tilewright.emulator.faults import KernelFault
from tilewright.emulator.lanes import Access, LaneOrder
from tilewright.emulator.memory import SHARED_START, GlobalMemory, SharedMemory, bank_conflicts
from tilewright.emulator.writes import Write
from tilewright.lang import Launch
from tilewright.lang.machine import RANK_SHIFT, Addresses, Bytes, Clock, FaultKind, Lanes, RegisterFile
from tilewright.lang.tree import Site
from tilewright.targets.nvidia.threads import starts_early

T = TypeVar("T")


@dataclass
class Counts:
    """What a launch did. Instructions count once for each warp. Bytes are by "global read" and so on."""

    instructions: Counter[str] = field(default_factory=Counter)
    bytes: Counter[str] = field(default_factory=Counter)
    bank_conflicts: int = 0


class Cluster:
    """What the warps of blocks that run together have in common."""

    def __init__(self, launch: Launch, first_block: int, memory: GlobalMemory, counts: Counts) -> None:
        self.launch, self.first_block, self.memory, self.counts = launch, first_block, memory, counts
        self.events = Events()
        self.shared = [SharedMemory(launch.kernel.shared_bytes, self.events) for _ in range(launch.kernel.grid.cluster)]
        self.states: dict[Hashable, Any] = {}


class Warp:
    def __init__(self, cluster: Cluster, rank: int, warp: int, lanes: int) -> None:
        grid = cluster.launch.kernel.grid
        self.rank, self.warp = rank, warp
        self.block, self.blocks = cluster.first_block + rank, cluster.launch.blocks
        self.block_threads, self.cluster_blocks = grid.threads, grid.cluster
        self.shared_base = rank << RANK_SHIFT | SHARED_START
        self.threads = np.arange(warp * lanes, (warp + 1) * lanes, dtype=np.int32)
        self.active: NDArray[np.bool_] = np.ones(lanes, bool)
        self.name = f"warp {warp} of block {self.block}"
        self.site: Site = ()
        self.clock = empty_clock()
        self.counts = cluster.counts
        self._cluster, self._events = cluster, cluster.events
        self._agent, self.lane_order = self._events.agent(self), LaneOrder()
        # A copy of the clock's ordinary row, which the writes to global memory share until it next changes.
        self._known: Clock | None = None
        self._is_early = starts_early(cluster.launch.kernel)

    def each_lane(self, *operands: Any) -> Iterator[tuple[Any, ...]]:
        for lane in np.flatnonzero(self.active):
            yield tuple((operand[lane] if operand.ndim else operand).item() for operand in operands)

    def follow_previous_kernel(self) -> None:
        self._is_early = False

    def _count_global(self, action: str, addresses: Addresses, width: int) -> None:
        is_early = self._is_early and len(addresses)
        if is_early and (action == "write" or not self._cluster.memory.may_be_read_early(addresses)):
            self.fault("race", "global memory is touched before the wait for the stream's previous kernel")
        self.counts.bytes[f"global {action}"] += len(addresses) * width

    def read_global(self, addresses: Addresses, width: int) -> Bytes:
        self._count_global("read", addresses, width)
        return self._cluster.memory.read(addresses, width)

    def write_global(self, addresses: Addresses, data: Bytes) -> None:
        self._count_global("write", addresses, data.shape[1])
        if len(addresses):
            self._cluster.memory.write(addresses, data)
            self._known = self.clock[ORDINARY].copy() if self._known is None else self._known
            event = self._event("write", queue=None)
            self._cluster.memory.writes.append(
                Write(addresses, data.shape[1], self._cluster.first_block, event, self._known)
            )

    def _event(self, action: str, queue: Hashable) -> Event:
        if queue is not None:
            return self._events.record(self._events.agent(queue), True, action, self.name, self.site)
        event = self._events.record(self._agent, False, action, self.name, self.site)
        self.clock[ORDINARY, self._agent] = event.number
        return event

    def _shared(self, address: int) -> SharedMemory:
        if not 0 <= address >> RANK_SHIFT < self.cluster_blocks:
            self.fault("out of bounds", f"shared address {address:#x} is in no block of this cluster")
        return self._cluster.shared[address >> RANK_SHIFT]

    def _access(
        self, action: str, addresses: Addresses, width: int, queue: Hashable, lanes: Lanes | None
    ) -> tuple[Event, Clock, LaneOrder | None]:
        """Counts and records an access to shared memory."""
        self.counts.bytes[f"shared {action}"] += len(addresses) * width
        event = self._event(action, queue)
        if queue is not None:
            return event, self.clock, None
        self.counts.bank_conflicts += bank_conflicts(addresses, width)
        self.lane_order.add(Access(event, addresses, width, lanes))
        return event, self.clock, self.lane_order

    def read_shared(
        self, addresses: Addresses, width: int, queue: Hashable = None, lanes: Lanes | None = None
    ) -> Bytes:
        if len(addresses) == 0:
            return np.zeros((0, width), np.uint8)
        return self._shared(addresses[0]).read(addresses, width, *self._access("read", addresses, width, queue, lanes))

    def write_shared(
        self, addresses: Addresses, data: Bytes, queue: Hashable = None, lanes: Lanes | None = None
    ) -> None:
        if len(addresses):
            access = self._access("write", addresses, data.shape[1], queue, lanes)
            self._shared(addresses[0]).write(addresses, data, *access)

    def touch_shared(self, address: int, width: int, queue: Hashable = None) -> None:
        self._shared(address).touch(np.array([address]), width, self._event("atomic access", queue), self.clock)

    def lend(self, registers: RegisterFile, queue: Hashable) -> None:
        registers.lent = self._event("write", queue).number

    def own(self, registers: RegisterFile) -> NDArray[Any]:
        holder = self._events[registers.lent]
        if holder.number > self.clock[ORDINARY, holder.agent]:
            self.fault("race", f"registers are used with no wait for the operation that writes them:{holder}")
        return registers.values

    def release(self) -> Clock:
        clock = self.clock.copy()
        # Some lanes cannot vouch for what the others have written since they all last met.
        if not self.active.all() and (first := self.lane_order.first_write_beyond(self.active)):
            clock[:, self._agent] = np.minimum(clock[:, self._agent], first - 1)
        return clock

    def acquire(self, clock: Clock) -> None:
        np.maximum(self.clock, clock, out=self.clock)
        self._known = None
        if clock.ndim:
            self.lane_order.forget_up_to(clock[ORDINARY, self._agent])

    def issued(self, queue: Hashable) -> Clock:
        return self._events.all_of(self._events.agent(queue))

    def fence_async(self) -> None:
        self.clock[FENCED] = self.clock[ORDINARY]

    def state(self, key: Hashable, create: Callable[[], T]) -> T:
        if key not in self._cluster.states:
            self._cluster.states[key] = create()
        state: T = self._cluster.states[key]
        return state

    def fault(self, kind: FaultKind, message: str) -> NoReturn:
        raise KernelFault(kind, message)

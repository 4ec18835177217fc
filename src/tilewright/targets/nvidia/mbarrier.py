"""Barriers in shared memory, which count arrivals and bytes. PTX ISA: "mbarrier"."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilewright.lang import i32
from tilewright.lang.machine import NOTHING_KNOWN, RANK_SHIFT, Blocked, Clock, Machine, per_lane, uniform
from tilewright.targets.nvidia.ptx import instruction

BYTES = 8


@dataclass(eq=False)
class Barrier:
    """A phase ends when all its arrivals have come, and exactly the bytes that they announced.

    Other blocks may use it once a fence has followed its making, and then the cluster's barrier.
    """

    arrivals: int = 0
    phase: int = 0
    arrived: int = 0
    expected_bytes: int = 0
    received_bytes: int = 0
    gathering: Clock = field(default_factory=NOTHING_KNOWN.copy)
    completed: Clock = field(default_factory=NOTHING_KNOWN.copy)
    made: Clock = field(default_factory=NOTHING_KNOWN.copy)
    is_fenced: bool = False
    is_published: bool = False

    def signal(self, clock: Clock) -> None:
        self.gathering = np.maximum(self.gathering, clock)
        if self.arrived == self.arrivals and self.received_bytes == self.expected_bytes:
            self.phase += 1
            self.arrived = self.expected_bytes = self.received_bytes = 0
            self.completed = self.gathering

    def __str__(self) -> str:
        counts = f"phase {self.phase} of an mbarrier has {self.arrived} of {self.arrivals} arrivals"
        if self.expected_bytes == self.received_bytes:
            return counts
        return f"{counts}, and expects {self.expected_bytes} bytes but was sent {self.received_bytes}"


def barriers_of_block(machine: Machine) -> list[Barrier]:
    return machine.state(("mbarriers", machine.rank), list)


def barrier_at(machine: Machine, address: int, by_copy: bool = False) -> Barrier:
    """The copies that complete on a barrier form a queue, for which the barrier itself stands."""
    barrier = machine.state(("mbarrier", address), Barrier)
    machine.touch_shared(address, BYTES, queue=barrier if by_copy else None)
    if not barrier.arrivals:
        machine.fault("illegal", f"there is no mbarrier at shared address {address:#x}")
    if address >> RANK_SHIFT != machine.rank and not barrier.is_published:
        machine.fault(
            "race", "another block's mbarrier is used before a fence and the cluster's barrier have published it"
        )
    return barrier


def _arrive(machine: Machine, address: int, announced_bytes: int = 0) -> None:
    barrier = barrier_at(machine, address)
    if barrier.arrived == barrier.arrivals:
        machine.fault("illegal", f"one arrival too many: {barrier}")
    barrier.arrived += 1
    barrier.expected_bytes += announced_bytes
    barrier.signal(machine.release())


@instruction("mbarrier.init.shared::cta.b64 [$barrier], $arrivals;", barrier=i32, arrivals=i32)
def barrier_init(machine: Machine, barrier: Any, arrivals: Any) -> None:
    addresses = per_lane(machine, barrier)[machine.active]
    machine.write_shared(addresses, np.zeros((len(addresses), BYTES), np.uint8), lanes=machine.active)
    for address, count in machine.each_lane(barrier, arrivals):
        new = machine.state(("mbarrier", address), Barrier)
        new.arrivals, new.made = count, machine.release()
        barriers_of_block(machine).append(new)


@instruction("fence.mbarrier_init.release.cluster;")
def publish(machine: Machine) -> None:
    """Makes new barriers visible to the cluster's other blocks, from the cluster's next barrier on."""
    known = machine.release()
    for barrier in barriers_of_block(machine):
        barrier.is_fenced |= bool((barrier.made <= known).all())


@instruction("mbarrier.arrive.shared::cta.b64 _, [$barrier];", barrier=i32)
def arrive(machine: Machine, barrier: Any) -> None:
    for (address,) in machine.each_lane(barrier):
        _arrive(machine, address)


@instruction("mbarrier.arrive.shared::cluster.b64 _, [$barrier];", barrier=i32)
def arrive_in_cluster(machine: Machine, barrier: Any) -> None:
    arrive.operation.meaning(machine, barrier)


@instruction("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$barrier], $bytes;", barrier=i32, bytes=i32)
def arrive_expecting(machine: Machine, barrier: Any, size_bytes: Any) -> None:
    for address, count in machine.each_lane(barrier, size_bytes):
        _arrive(machine, address, count)


@instruction(
    "{ .reg .pred done; retry: mbarrier.try_wait.parity.shared::cta.b64 done, [$barrier], $parity; @!done bra retry; }",
    mnemonic="mbarrier.try_wait.parity.shared::cta.b64",
    barrier=i32,
    parity=i32,
)
def wait(machine: Machine, address: Any, parity: Any) -> Iterator[Blocked]:
    """Waits for the end of the phase of this parity. On a new barrier, parity 1 counts as ended."""
    barrier = barrier_at(machine, uniform(machine, address, "the mbarrier's address"))
    awaited = uniform(machine, parity, "the parity")
    yield Blocked(lambda: barrier.phase % 2 != awaited, barrier.__str__)
    machine.acquire(barrier.completed)

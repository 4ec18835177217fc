"""What one launch writes to global memory: whether any two writes race, and which elements it never writes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.emulator.events import Event
from tilewright.emulator.faults import KernelFault
from tilewright.lang.machine import Addresses, Clock


class Write(NamedTuple):
    """`known` has the events of its cluster that happen before it."""

    addresses: Addresses
    width: int
    first_block: int
    event: Event
    known: Clock

    def follows(self, earlier: Write) -> bool:
        """Nothing orders the blocks of different clusters."""
        agent, number = earlier.event.agent, earlier.event.number
        return self.first_block == earlier.first_block and (self.event.agent == agent or self.known[agent] >= number)


@dataclass(frozen=True)
class Written:
    """Sorted stretches of addresses that lie apart."""

    starts: Addresses
    stops: Addresses

    def covers(self, addresses: Addresses, width: int) -> NDArray[np.bool_]:
        stretch = np.searchsorted(self.starts, addresses, side="right")
        return addresses + width <= np.concatenate([[0], self.stops])[stretch]


def checked(writes: list[Write]) -> Written:
    """Raises if two writes overlap and neither follows the other. They are checked together, since that is quickest."""
    if not writes:
        return Written(np.zeros(0, np.int64), np.zeros(0, np.int64))
    starts = np.concatenate([each.addresses for each in writes])
    owners = np.repeat(np.arange(len(writes)), [len(each.addresses) for each in writes])
    order = np.argsort(starts, kind="stable")
    starts, owners = starts[order], owners[order]
    stops = starts + np.array([each.width for each in writes])[owners]

    # Each piece is compared with the one before it that reaches farthest.
    reach = np.maximum.accumulate(stops)
    farthest = np.maximum.accumulate(np.where(stops == reach, np.arange(len(stops)), 0))
    overlapping = np.flatnonzero(starts[1:] < reach[:-1])
    pairs = np.sort([owners[farthest[overlapping]], owners[overlapping + 1]], axis=0)
    for first, second in np.unique(pairs, axis=1).T:
        if not writes[second].follows(writes[first]):
            both = f"{writes[first].event}{writes[second].event}"
            raise KernelFault("race", f"nothing orders these two writes to one global address:{both}")
    gaps = np.flatnonzero(starts[1:] > reach[:-1])
    return Written(starts[[0, *gaps + 1]], reach[[*gaps, -1]])

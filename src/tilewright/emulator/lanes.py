"""Races between the lanes of one warp. A chip need not run them in step, so only a barrier orders their accesses."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tilewright.emulator.events import Event
from tilewright.emulator.faults import KernelFault
from tilewright.lang.machine import Addresses, Lanes


@dataclass(frozen=True)
class Access:
    """One ordinary access to shared memory. `lanes` is None for an instruction that the whole warp makes as one."""

    event: Event
    addresses: Addresses
    width: int
    lanes: Lanes | None

    @property
    def is_write(self) -> bool:
        return self.event.action == "write"

    @cached_property
    def chunks(self) -> frozenset[int]:
        """The runs of 16 bytes that it touches, which rule out most pairs at a glance. No access spans two."""
        return frozenset((self.addresses // 16).tolist())


def _crosses_lanes(earlier: Access, later: Access) -> bool:
    if (earlier.lanes is None and later.lanes is None) or earlier.chunks.isdisjoint(later.chunks):
        return False
    distances = later.addresses[:, None] - earlier.addresses
    overlaps = (-later.width < distances) & (distances < earlier.width)
    if earlier.lanes is not None and later.lanes is not None:
        same_lane = np.flatnonzero(later.lanes)[:, None] == np.flatnonzero(earlier.lanes)
        # A lane may read back what it wrote, whichever other lanes wrote the same.
        overlaps &= ~(overlaps & same_lane).any(axis=1, keepdims=True) if earlier.is_write else ~same_lane
    return bool(overlaps.any())


class LaneOrder:
    """A warp's accesses since its lanes last met, and the first `race` among any of them.

    That is raised only when the cluster ends. A missing barrier of the block shows as a race between warps too, which
    names its cause better.
    """

    def __init__(self) -> None:
        self._accesses: list[Access] = []
        self.has_written = False
        self.race: KernelFault | None = None

    @property
    def oldest(self) -> float:
        """The first one's number."""
        return self._accesses[0].event.number if self._accesses else math.inf

    def add(self, access: Access) -> None:
        self._accesses.append(access)
        self.has_written |= access.is_write

    def check_last(self, writes: NDArray[np.int32], reads: NDArray[np.int32] | None = None) -> None:
        """Takes the numbers of the last writes to its bytes, and for a write those of the warp's last reads too."""
        *others, last = self._accesses
        numbers, were_read = set(writes.ravel().tolist()), reads is not None and reads.max() >= self.oldest
        for earlier in () if self.race else reversed(others):
            if (earlier.event.number in numbers if earlier.is_write else were_read) and _crosses_lanes(earlier, last):
                both = f"{earlier.event}{last.event}"
                self.race = KernelFault("race", f"two lanes touch the same shared address with no sync_warp:{both}")
                return

    def forget_up_to(self, number: int) -> None:
        if self.oldest <= number:
            self._accesses = [each for each in self._accesses if each.event.number > number]
            self.has_written = any(each.is_write for each in self._accesses)

    def first_write_beyond(self, lanes: NDArray[np.bool_]) -> int | None:
        """The number of the first write in which other lanes than these took part."""
        others = (each for each in self._accesses if each.is_write and (each.lanes is None or each.lanes[~lanes].any()))
        return next((each.event.number for each in others), None)

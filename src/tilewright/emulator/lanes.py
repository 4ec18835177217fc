"""Races between the lanes of one warp. A chip need not run them in step, so only a barrier orders their accesses."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.emulator.events import Event
from tilewright.emulator.faults import KernelFault
from tilewright.lang.machine import Addresses, Lanes


class Access(NamedTuple):
    """One ordinary access to shared memory. `lanes` is None for an instruction that the whole warp makes as one."""

    event: Event
    addresses: Addresses
    width: int
    lanes: Lanes | None

    @property
    def is_write(self) -> bool:
        return self.event.action == "write"


def _crosses_lanes(earlier: Access, later: Access) -> bool:
    if earlier.lanes is None and later.lanes is None:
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
        self.race: KernelFault | None = None

    @property
    def oldest(self) -> float:
        """The first one's number."""
        return self._accesses[0].event.number if self._accesses else math.inf

    def add(self, access: Access) -> None:
        self._accesses.append(access)

    def check_last(self) -> None:
        """For an access to bytes that the warp may have touched since `oldest`. Shared memory knows which those are."""
        *others, last = self._accesses
        for earlier in () if self.race else reversed(others):
            if (earlier.is_write or last.is_write) and _crosses_lanes(earlier, last):
                both = f"{earlier.event}{last.event}"
                self.race = KernelFault("race", f"two lanes touch the same shared address with no sync_warp:{both}")
                return

    def forget_up_to(self, number: int) -> None:
        if self.oldest <= number:
            self._accesses = [each for each in self._accesses if each.event.number > number]

    def first_write_beyond(self, lanes: NDArray[np.bool_]) -> int | None:
        """The number of the first write in which other lanes than these took part."""
        others = (each for each in self._accesses if each.is_write and (each.lanes is None or each.lanes[~lanes].any()))
        return next((each.event.number for each in others), None)

"""Happens-before, by vector clocks.

An agent is a warp, or a queue of asynchronous operations. Accesses are numbered as they run, and a clock holds, for
each agent, the number of the last access known to have happened. It has two rows: what ordinary accesses may rely on,
and the part of it that has passed a proxy fence, on which asynchronous operations may rely too.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.emulator.faults import located
from tilewright.lang.machine import Clock
from tilewright.lang.tree import Site

ORDINARY, FENCED = 0, 1
MAX_AGENTS = 512


@dataclass(frozen=True, slots=True)
class Event:
    number: int
    agent: int
    asynchronous: bool
    action: str
    warp: str
    site: Site

    def __str__(self) -> str:
        return located(f"{'asynchronous ' * self.asynchronous}{self.action} by {self.warp}", self.site)


def empty_clock() -> Clock:
    return np.zeros((2, MAX_AGENTS), np.int32)


class Events:
    """Every access in one cluster. Number 0 stands for none, and happens before all."""

    def __init__(self) -> None:
        self._agents: dict[Hashable, int] = {}
        self._log = [Event(0, 0, False, "nothing", "nobody", ())]
        self._agent_of = np.zeros(1024, np.intp)
        self._latest = np.zeros(MAX_AGENTS, np.int32)

    def __getitem__(self, number: int) -> Event:
        return self._log[number]

    def agent(self, key: Hashable) -> int:
        return self._agents.setdefault(key, len(self._agents))

    def record(self, agent: int, asynchronous: bool, action: str, warp: str, site: Site) -> Event:
        event = Event(len(self._log), agent, asynchronous, action, warp, site)
        if event.number == len(self._agent_of):
            self._agent_of = np.tile(self._agent_of, 2)
        self._log.append(event)
        self._agent_of[event.number], self._latest[agent] = agent, event.number
        return event

    def all_of(self, agent: int) -> Clock:
        clock = empty_clock()
        clock[:, agent] = self._latest[agent]
        return clock

    def first_unknown(self, numbers: NDArray[Any], known: Clock) -> Event | None:
        """One of these events that a clock's row does not know to have happened."""
        unknown = numbers > known[self._agent_of[numbers]]
        return self._log[numbers[unknown][0]] if unknown.any() else None

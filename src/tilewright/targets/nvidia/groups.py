"""The commit-and-wait groups by which wgmma and TMA stores report that they are done."""

from __future__ import annotations

from collections.abc import Hashable

from tilewright.lang.machine import Clock, Machine


def queue(machine: Machine, unit: str) -> Hashable:
    """Each warp has its own queue of work for each unit."""
    return unit, machine.rank, machine.warp


def _committed(machine: Machine, unit: str) -> list[Clock]:
    return machine.state(queue(machine, unit), list)


def commit(machine: Machine, unit: str) -> None:
    _committed(machine, unit).append(machine.issued(queue(machine, unit)))


def wait(machine: Machine, unit: str, pending: int) -> None:
    groups = _committed(machine, unit)
    while len(groups) > pending:
        machine.acquire(groups.pop(0))

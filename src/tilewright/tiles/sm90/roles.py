"""Warp roles in a warp-specialised block: two warpgroups consume, and the others produce."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from tilewright.lang import (
    Int,
    TraceError,
    Value,
    Variable,
    otherwise,
    shared,
    sync_block,
    thread_index,
    warp_index,
    when,
)
from tilewright.lang.tracer import tracer
from tilewright.targets.nvidia import mbarrier, threads
from tilewright.targets.nvidia.threads import LANES, WARPGROUP_THREADS, WARPGROUP_WARPS
from tilewright.tiles.core.tiling import HopperTiling
from tilewright.tiles.sm90.pipeline import Pipeline

CONSUMER_GROUPS = 2


@dataclass(frozen=True)
class RegisterBudget:
    """How many warpgroups produce, and how the SM's 65,536 registers are shared out, for each thread."""

    producer_groups: int
    producer_registers: int
    consumer_registers: int

    @property
    def threads(self) -> int:
        return (CONSUMER_GROUPS + self.producer_groups) * WARPGROUP_THREADS


# One warpgroup issues the TMA copies, and needs few registers for that.
TMA_BUDGET = RegisterBudget(producer_groups=1, producer_registers=40, consumer_registers=232)


def check_hopper() -> None:
    if (target := tracer().chip.target) != "sm90":
        raise TraceError(f"this part needs Hopper (sm90), and the chip is {target}")


class CooperativeRoles:
    """Consumers that work on each tile together, half of its rows each."""

    readers = CONSUMER_GROUPS * WARPGROUP_WARPS
    consumer_threads = CONSUMER_GROUPS * WARPGROUP_THREADS

    def __init__(self, budget: RegisterBudget = TMA_BUDGET) -> None:
        check_hopper()
        self._budget, self.threads = budget, budget.threads
        self.warp = warp_index().named("warp")
        self.lane = (thread_index() % LANES).named("lane")
        self.group = (self.warp >> 2).named("group")
        self.warp_in_group = (self.warp & WARPGROUP_WARPS - 1).named("warp_in_group")

    def first_row(self, group_rows: int) -> Int:
        """Where this warpgroup's share of a tile begins."""
        return self.group * group_rows

    @property
    def producer_warp(self) -> Value:
        return self.warp - CONSUMER_GROUPS * WARPGROUP_WARPS

    def start(self) -> None:
        """Ends the set-up. Every part must have been made, and none may have touched global memory."""
        if (grid := tracer().grid) is None or grid.threads != self.threads:
            raise TraceError(f"start() must come after a grid() whose blocks have the roles' {self.threads} threads")
        mbarrier.publish()
        if grid.cluster > 1:
            threads.sync_cluster()
        else:
            sync_block()
        threads.follow_previous_kernel()

    @contextmanager
    def producers(self) -> Iterator[None]:
        with when(self.group >= CONSUMER_GROUPS):
            threads.give_up_registers(keep=self._budget.producer_registers)
            yield

    @contextmanager
    def producer(self, index: int = 0) -> Iterator[None]:
        """Inside `producers`: one thread, in a warp of its own."""
        with when(self.producer_warp == index), when(threads.elected()):
            yield

    @contextmanager
    def consumers(self) -> Iterator[None]:
        """Comes straight after `producers`."""
        with otherwise():
            threads.take_registers(self._budget.consumer_registers)
            yield

    def leads_group(self) -> Value:
        return (self.warp_in_group == 0) & (self.lane == 0)

    def sync_group(self) -> None:
        # Barrier 0 is the whole block's.
        threads.sync_named(self.group + 1, WARPGROUP_THREADS)

    @contextmanager
    def taking_tile(self, stages: Mapping[Pipeline, Int]) -> Iterator[None]:
        """Encloses a consumer's work on one tile, for which each pipeline has so many stages."""
        yield

    @contextmanager
    def multiplying(self) -> Iterator[None]:
        """Encloses a tile's mainloop."""
        yield


class PingPongRoles(CooperativeRoles):
    """Consumers that take whole tiles in turns, so that one multiplies while the other stores."""

    readers = WARPGROUP_WARPS

    def __init__(self, budget: RegisterBudget) -> None:
        super().__init__(budget)
        self._turns = shared("turns", CONSUMER_GROUPS * mbarrier.BYTES)
        self._mine = Variable("mine", self.group == 0)
        self._phase = Variable("turn_phase", self.group ^ 1)
        with when((thread := thread_index()) < CONSUMER_GROUPS):
            mbarrier.barrier_init(self._turns + thread * mbarrier.BYTES, WARPGROUP_WARPS)

    def first_row(self, group_rows: int) -> Int:
        return 0

    @contextmanager
    def taking_tile(self, stages: Mapping[Pipeline, Int]) -> Iterator[None]:
        with when(self._mine):
            yield
        with otherwise():
            for pipeline, count in stages.items():
                pipeline.skip(count)
        self._mine.set(~self._mine)

    @contextmanager
    def multiplying(self) -> Iterator[None]:
        # Taking turns also keeps a consumer from waiting on a stage a whole lap early, where the parity would mislead.
        mbarrier.wait(self._turns + self.group * mbarrier.BYTES, self._phase)
        self._phase.set(self._phase ^ 1)
        yield
        with when(self.lane == 0):
            mbarrier.arrive(self._turns + (self.group ^ 1) * mbarrier.BYTES)


def roles_for(tiling: HopperTiling, budget: RegisterBudget) -> CooperativeRoles:
    return (PingPongRoles if tiling.pingpong else CooperativeRoles)(budget)

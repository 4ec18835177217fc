"""Electing a lane, voting, sharing out registers, and the barriers of warps, clusters and launches.

PTX ISA: "Parallel Synchronization and Communication Instructions", and "setmaxnreg".
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from tilewright.lang import Kernel, Value, boolean, i32
from tilewright.lang.machine import RANK_SHIFT, Blocked, Machine, uniform, whole_warp
from tilewright.lang.primitives import meet
from tilewright.targets.nvidia.mbarrier import barriers_of_block
from tilewright.targets.nvidia.ptx import Instruction, instruction

LANES = 32
WARPGROUP_WARPS = 4
WARPGROUP_THREADS = WARPGROUP_WARPS * LANES


@instruction(
    "{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 $result, 1, 0, p; }", result=i32, mnemonic="elect.sync"
)
def elect(machine: Machine) -> Any:
    whole_warp(machine, "elect.sync")
    return (machine.threads % LANES == 0).astype(np.int32)


def elected() -> Value:
    """True in one lane of the warp, the same one each time."""
    chosen: Value = elect()
    return chosen != 0


@instruction(
    "{ .reg .pred p; setp.ne.b32 p, $condition, 0; vote.sync.any.pred p, p, 0xffffffff; selp.b32 $result, 1, 0, p; }",
    result=i32,
    mnemonic="vote.sync.any",
    condition=boolean,
)
def vote_any(machine: Machine, condition: Any) -> Any:
    whole_warp(machine, "vote.sync")
    return np.int32(condition.any())


def any_lane(condition: Value) -> Value:
    """True in every lane of the warp, if the condition is true in one."""
    found: Value = vote_any(condition)
    return found != 0


@instruction("bar.sync $barrier, $threads;", barrier=i32, threads=i32)
def sync_named(machine: Machine, barrier: Any, threads: Any) -> Iterator[Blocked]:
    number = uniform(machine, barrier, "the barrier's number")
    return meet(machine, ("named", machine.rank, number), int(threads), f"named barrier {number}")


@instruction("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;", mnemonic="barrier.cluster")
def sync_cluster(machine: Machine) -> Iterator[Blocked]:
    """Relaxed: only the mbarriers that `mbarrier.publish` has fenced may be relied on afterwards."""
    for barrier in barriers_of_block(machine):
        barrier.is_published |= barrier.is_fenced
    return meet(machine, "cluster", machine.block_threads * machine.cluster_blocks, "the cluster's barrier")


@instruction("mapa.shared::cluster.u32 $result, $address, $rank;", result=i32, pure=True, address=i32, rank=i32)
def in_block(machine: Machine, address: Any, rank: Any) -> Any:
    """The same shared address in the block of this rank."""
    return address & ((1 << RANK_SHIFT) - 1) | rank << RANK_SHIFT


@cache
def _register_limit(direction: str, count: int) -> Instruction:
    text = f"setmaxnreg.{direction}.sync.aligned.u32 {count};"
    return Instruction(f"limit_registers_{count}", text, lambda machine: whole_warp(machine, "setmaxnreg"), {})


def give_up_registers(keep: int) -> None:
    _register_limit("dec", keep)()


def take_registers(count: int) -> None:
    _register_limit("inc", count)()


@instruction("griddepcontrol.wait; griddepcontrol.launch_dependents;")
def follow_previous_kernel(machine: Machine) -> None:
    """Waits until the stream's previous kernel is done, then lets the next one start to set itself up.

    A kernel that has this is launched early, so before it, it must not touch what the previous kernel may.
    """
    machine.follow_previous_kernel()


def starts_early(kernel: Kernel) -> bool:
    """Whether it is launched with programmatic dependent launch."""
    return follow_previous_kernel.operation in kernel.operations

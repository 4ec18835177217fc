"""Copies from global to shared memory that pass through no register, from sm80 on. PTX ISA: "cp.async"."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright.lang import boolean, i32, i64
from tilewright.lang.machine import Machine
from tilewright.targets.nvidia import groups
from tilewright.targets.nvidia.ptx import instruction


@instruction(
    "{ .reg .b32 n; shl.b32 n, $wanted, 4; cp.async.cg.shared.global [$destination], [$source], 16, n; }",
    mnemonic="cp.async.cg.shared.global",
    destination=i32,
    source=i64,
    wanted=boolean,
)
def copy_chunk(machine: Machine, destination: Any, source: Any, wanted: Any) -> None:
    """16 bytes. Where they are not wanted, nothing is read and zeros are written."""
    active = machine.active
    data = np.zeros((len(active), 16), np.uint8)
    data[active & wanted] = machine.read_global(np.broadcast_to(source, active.shape)[active & wanted], 16)
    machine.write_shared(
        np.broadcast_to(destination, active.shape)[active], data[active], groups.queue(machine, "copy")
    )


@instruction("cp.async.wait_all;")
def wait_for_copies(machine: Machine) -> None:
    groups.commit(machine, "copy")
    groups.wait(machine, "copy", pending=0)

"""Copies from global to shared memory that pass through no register, from sm80 on. PTX ISA: "cp.async"."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from tilewright.lang import Type, Value, boolean, i32, i64
from tilewright.lang.machine import Machine, per_lane
from tilewright.targets.nvidia import groups
from tilewright.targets.nvidia.ptx import InOut, Instruction, instruction


@cache
def _copy(size_bytes: int) -> Instruction:
    def meaning(machine: Machine, destination: Any, source: Any, wanted: Any) -> None:
        active = machine.active
        data = np.zeros((len(active), size_bytes), np.uint8)
        data[active & wanted] = machine.read_global(per_lane(machine, source)[active & wanted], size_bytes)
        machine.write_shared(per_lane(machine, destination)[active], data[active], groups.queue(machine, "copy"))

    # Only whole chunks can bypass L1.
    mnemonic = f"cp.async.{'cg' if size_bytes == 16 else 'ca'}.shared.global"
    count = f"shl.b32 n, $wanted, {size_bytes.bit_length() - 1};"
    text = f"{{ .reg .b32 n; {count} {mnemonic} [$destination], [$source], {size_bytes}, n; }}"
    operands: dict[str, Type | InOut] = {"destination": i32, "source": i64, "wanted": boolean}
    return Instruction(f"copy_{size_bytes}_bytes", text, meaning, operands, mnemonic=mnemonic)


def copy(size_bytes: int, destination: Value, source: Value, wanted: Value | bool) -> None:
    """4, 8 or 16 bytes. Where they are not wanted, nothing is read and zeros are written."""
    _copy(size_bytes)(destination, source, wanted)


@instruction("cp.async.commit_group;")
def commit_copies(machine: Machine) -> None:
    groups.commit(machine, "copy")


@cache
def _wait(pending: int) -> Instruction:
    def meaning(machine: Machine) -> None:
        groups.wait(machine, "copy", pending)

    return Instruction(f"wait_for_all_but_{pending}_copies", f"cp.async.wait_group {pending};", meaning, {})


def wait_for_groups(pending: int) -> None:
    """Until at most so many of the groups that this thread has committed are still in flight."""
    _wait(pending)()


@instruction("cp.async.wait_all;")
def wait_for_copies(machine: Machine) -> None:
    groups.commit(machine, "copy")
    groups.wait(machine, "copy", pending=0)

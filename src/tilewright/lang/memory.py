"""Masked loads and stores. Addresses count bytes: an i64 is in global memory, and an i32 in shared memory."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from tilewright.lang.machine import Machine, per_lane
from tilewright.lang.tracer import TraceError
from tilewright.lang.tree import Operation
from tilewright.lang.types import Type, boolean, i32, i64
from tilewright.lang.values import Value, compute, operand, perform


def _space(address: Value) -> str:
    if address.type not in (i32, i64):
        raise TraceError(f"an address is an i64 (global memory) or an i32 (shared memory), not {address.type}")
    return "global" if address.type == i64 else "shared"


@cache
def load_operation(space: str, type: Type) -> Operation:
    def meaning(machine: Machine, address: Any, mask: Any) -> Any:
        lanes = machine.active & mask
        read = machine.read_global if space == "global" else machine.read_shared
        values = np.zeros(len(lanes), type.numpy)
        values[lanes] = read(per_lane(machine, address)[lanes], type.bytes).view(type.numpy)[:, 0]
        return values

    return Operation(f"load_{space}", type, meaning)


@cache
def _store(space: str) -> Operation:
    def meaning(machine: Machine, address: Any, value: Any, mask: Any) -> None:
        lanes = machine.active & mask
        write = machine.write_global if space == "global" else machine.write_shared
        data = per_lane(machine, value)[lanes, None].view(np.uint8)
        write(per_lane(machine, address)[lanes], data)

    return Operation(f"store_{space}", None, meaning)


def load(type: Type, address: Value, mask: Value | bool = True) -> Value:
    """The value at `address`; zero, with nothing read, where the mask is false."""
    return compute(load_operation(_space(address), type), operand(address, address.type), operand(mask, boolean))


def store(address: Value, value: Value, mask: Value | bool = True) -> None:
    operands = operand(address, address.type), operand(value, value.type), operand(mask, boolean)
    perform(_store(_space(address)), *operands)

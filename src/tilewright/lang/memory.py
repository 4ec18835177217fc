"""Masked loads and stores. Addresses count bytes: an i64 is in global memory, and an i32 in shared memory."""

from __future__ import annotations

from functools import cache, partial
from typing import Any

import numpy as np

from tilewright.lang.machine import Machine, per_lane
from tilewright.lang.tracer import TraceError
from tilewright.lang.tree import Operation
from tilewright.lang.types import Type, boolean, i32, i64
from tilewright.lang.values import Value, check_type, compute, operand, perform


def _space(address: Value) -> str:
    if not isinstance(address, Value) or address.type not in (i32, i64):
        raise TraceError(f"an address is a traced i64 (global memory) or i32 (shared memory), not {address!r}")
    return "global" if address.type == i64 else "shared"


def _check_storable(type: Type) -> None:
    check_type(type)
    if type == boolean:
        raise TraceError("memory holds no conditions: convert with .to(i32), or compare with 0")


@cache
def load_operation(space: str, type: Type) -> Operation:
    def meaning(machine: Machine, address: Any, mask: Any) -> Any:
        lanes = machine.active & mask
        read = machine.read_global if space == "global" else partial(machine.read_shared, lanes=lanes)
        values = np.zeros(len(lanes), type.numpy)
        values[lanes] = read(per_lane(machine, address)[lanes], type.bytes).view(type.numpy)[:, 0]
        return values

    return Operation(f"load_{space}", type, meaning)


@cache
def _store(space: str) -> Operation:
    def meaning(machine: Machine, address: Any, value: Any, mask: Any) -> None:
        lanes = machine.active & mask
        write = machine.write_global if space == "global" else partial(machine.write_shared, lanes=lanes)
        data = per_lane(machine, value)[lanes, None].view(np.uint8)
        write(per_lane(machine, address)[lanes], data)

    return Operation(f"store_{space}", None, meaning)


def load(type: Type, address: Value, mask: Value | bool = True) -> Value:
    """The value at `address`; zero, with nothing read, where the mask is false."""
    _check_storable(type)
    return compute(load_operation(_space(address), type), operand(address, address.type), operand(mask, boolean))


def store(address: Value, value: Value, mask: Value | bool = True) -> None:
    if not isinstance(value, Value):
        raise TraceError(f"{value!r} has no type to be stored as: give it one with lang.constant({value!r}, type)")
    _check_storable(value.type)
    perform(_store(_space(address)), operand(address, address.type), operand(value, value.type), operand(mask, boolean))

"""Operations that every target has, and that each spells its own way."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from tilewright.lang.machine import NOTHING_KNOWN, Blocked, Clock, Machine, whole_warp
from tilewright.lang.tracer import TraceError
from tilewright.lang.tree import Operation
from tilewright.lang.types import Type, boolean, f32, i32, u32, u64
from tilewright.lang.values import Int, Number, Value, check_arithmetic, compute, operand, perform, type_of


def _reading(name: str, meaning: Callable[[Machine], Any]) -> Callable[[], Value]:
    operation = Operation(name, i32, lambda machine: np.int32(meaning(machine)), pure=True)
    return lambda: compute(operation)


thread_index = _reading("thread_index", lambda machine: machine.threads)
warp_index = _reading("warp_index", lambda machine: machine.warp)
block_index = _reading("block_index", lambda machine: machine.block)
block_count = _reading("block_count", lambda machine: machine.blocks)
shared_base = _reading("shared_base", lambda machine: machine.shared_base)


@cache
def _pure(name: str, function: Callable[..., Any], type: Type) -> Operation:
    return Operation(name, type, lambda _, *operands: function(*operands)[()], pure=True)


def select(condition: Value | bool, chosen: Number, other: Number) -> Value:
    type = type_of(chosen, other)
    operands = operand(condition, boolean), operand(chosen, type), operand(other, type)
    return compute(_pure("select", np.where, type), *operands)


def _extreme(function: Any, left: Number, right: Number) -> Value:
    check_arithmetic(type := type_of(left, right))
    if type == boolean:
        raise TraceError("conditions have no order: join them by & or |")
    return compute(_pure(function.__name__, function, type), operand(left, type), operand(right, type))


def minimum(left: Number, right: Number) -> Value:
    """NaN if either is NaN, and so is `maximum`."""
    return _extreme(np.minimum, left, right)


def maximum(left: Number, right: Number) -> Value:
    return _extreme(np.maximum, left, right)


def cdiv(dividend: Int, divisor: Int) -> Int:
    """The quotient, rounded up. Of two Python numbers it is a Python number."""
    return (dividend + (divisor - 1)) // divisor


def _high_product(left: Any, right: Any) -> Any:
    exact = np.asarray(left).astype(object) * np.asarray(right).astype(object)
    return np.asarray(exact >> 8 * left.itemsize).astype(left.dtype)


def multiply_high(left: Number, right: Number) -> Value:
    """The upper half of the product of two u32, or of two u64."""
    type = u64 if type_of(left, right) == u64 else u32
    return compute(_pure("multiply_high", _high_product, type), operand(left, type), operand(right, type))


def _fused(left: Any, right: Any, addend: Any) -> Any:
    return (left.astype(np.float64) * right + addend).astype(np.float32)


def multiply_add(left: Number, right: Number, addend: Number) -> Value:
    """`left * right + addend` in f32, with one rounding."""
    return compute(_pure("fma", _fused, f32), *(operand(each, f32) for each in (left, right, addend)))


@dataclass
class _Meeting:
    arrived: int = 0
    clock: Clock = field(default_factory=NOTHING_KNOWN.copy)


def meet(machine: Machine, barrier: Hashable, threads: int, description: str) -> Iterator[Blocked]:
    """The meaning of a barrier at which `threads` threads wait for each other."""
    whole_warp(machine, description)
    meetings = machine.state(barrier, lambda: [_Meeting()])
    meeting = meetings[0]
    meeting.arrived += len(machine.threads)
    meeting.clock = np.maximum(meeting.clock, machine.release())
    if meeting.arrived >= threads:
        meetings[0] = _Meeting()
    yield Blocked(
        lambda: meeting.arrived >= threads, lambda: f"{description} has {meeting.arrived} of {threads} threads"
    )
    machine.acquire(meeting.clock)


def _sync_block(machine: Machine) -> Iterator[Blocked]:
    return meet(machine, ("block", machine.rank), machine.block_threads, "the block's barrier")


_SYNC_BLOCK = Operation("sync_block", None, _sync_block)


def sync_block() -> None:
    perform(_SYNC_BLOCK)


def _sync_warp(machine: Machine) -> None:
    whole_warp(machine, "the warp's barrier")
    machine.acquire(machine.release())


_SYNC_WARP = Operation("sync_warp", None, _sync_warp)


def sync_warp() -> None:
    """Orders shared memory between the lanes of one warp."""
    perform(_SYNC_WARP)

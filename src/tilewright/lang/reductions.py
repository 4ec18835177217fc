"""Sums and maxima over a warp or a block. Every thread gets the result, and the order of the terms never changes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import numpy as np

from tilewright.lang.arrays import SharedArray
from tilewright.lang.machine import Machine, per_lane, whole_warp
from tilewright.lang.primitives import maximum, sync_block, sync_warp, thread_index, warp_index
from tilewright.lang.tracer import TraceError, tracer
from tilewright.lang.tree import Operation
from tilewright.lang.types import Type, f32, i32
from tilewright.lang.values import Value, compute, operand

Combine = Callable[[Value, Value], Value]


@cache
def _shuffle_xor(type: Type) -> Operation:
    def meaning(machine: Machine, value: Any, bits: Any) -> Any:
        whole_warp(machine, "a reduction")
        return per_lane(machine, value)[np.arange(len(machine.active)) ^ bits]

    return Operation("shuffle_xor", type, meaning)


def _threads() -> int:
    if (grid := tracer().grid) is None:
        raise TraceError("a reduction must come after grid(), which says how many threads there are")
    return grid.threads


def _exchanger(type: Type) -> Callable[[Value, int], Value]:
    """A function that gives each lane the value of the lane whose index differs from its own in some bits."""
    threads = _threads()
    if tracer().chip.vendor != "vortex":
        return lambda value, bits: compute(_shuffle_xor(type), operand(value, type), operand(bits, i32))
    # This chip has no shuffle.
    slots, thread = SharedArray("lanes", type, threads), thread_index()

    def exchange(value: Value, bits: int) -> Value:
        slots.store(thread, value)
        sync_warp()
        theirs = slots.load(thread ^ bits)
        sync_warp()
        return theirs

    return exchange


def _over_warp(combine: Combine, value: Value, lanes: int | None = None) -> Value:
    """A butterfly: in each step, two lanes combine the same two values, and so get the same bits."""
    if not isinstance(value, Value) or value.type not in (f32, i32):
        raise TraceError(f"a reduction takes one f32 or i32 from each thread, not {value!r}")
    exchange = _exchanger(value.type)
    for bit in reversed(range((lanes or tracer().chip.lanes).bit_length() - 1)):
        value = combine(value, exchange(value, 1 << bit))
    return value


def _over_block(combine: Combine, value: Value) -> Value:
    """Each warp's result goes through shared memory, and every thread combines them all, the first warp's first."""
    value, lanes = _over_warp(combine, value), tracer().chip.lanes
    if (warps := _threads() // lanes) == 1:
        return value
    shares = SharedArray("shares", value.type, warps)
    shares.store(warp_index(), value, thread_index() % lanes == 0)
    sync_block()
    result = reduce(combine, shares.load_vector(0, warps))
    if not tracer().is_at_top_level:
        # A loop's next turn would overwrite the shares.
        sync_block()
    return result


def warp_sum(value: Value) -> Value:
    return _over_warp(operator.add, value)


def lanes_sum(value: Value, lanes: int) -> Value:
    """Over each run of so many lanes, a power of two."""
    return _over_warp(operator.add, value, lanes)


def warp_max(value: Value) -> Value:
    return _over_warp(maximum, value)


def block_sum(value: Value) -> Value:
    return _over_block(operator.add, value)


def block_max(value: Value) -> Value:
    return _over_block(maximum, value)

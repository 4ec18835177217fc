"""The end of a split weight gradient, which may have few weights and a thousand parts.

A block's threads share out the parts of a run of weights. Each adds its own in order, and the first then adds theirs.
"""

from __future__ import annotations

from tilewright.lang import (
    Type,
    Variable,
    block_index,
    f32,
    grid,
    i64,
    load,
    loop,
    parameter,
    pointer,
    shared,
    store,
    sync_block,
    thread_index,
    when,
)
from tilewright.problem import Problem, ceil_div
from tilewright.rewrites import PARTS
from tilewright.targets import Chip
from tilewright.targets.capabilities import follow_previous_kernel

THREADS, LOADS_IN_FLIGHT = 256, 8


def sharers_for(problem: Problem, chip: Chip) -> int:
    """How many threads share each weight's parts: enough to fill the chip, if each still has a few."""
    wanted = min(problem.splits // LOADS_IN_FLIGHT, chip.sms * 8 * THREADS // problem.output.size)
    return max(count for count in (1, 4, 32) if count <= max(2 * wanted, 1))


def sum_many_parts(type: Type, sharers: int, chip: Chip) -> None:
    threads = min(THREADS, chip.threads)
    run, thread = threads // sharers, thread_index()
    parts, output = pointer(PARTS), pointer("output")
    size, splits = parameter("size", lambda problem: problem.output.size), parameter("splits", lambda p: p.splits)
    grid(lambda problem: ceil_div(problem.output.size, run), threads)
    index, total = block_index() * run + thread % run, Variable("total", 0.0)
    inside, shares = index < size, shared("shares", threads * f32.bytes)
    follow_previous_kernel(chip)

    for first in loop(0, splits, sharers * LOADS_IN_FLIGHT, "part"):
        own = (first + thread // run + each * sharers for each in range(LOADS_IN_FLIGHT))
        values = [
            load(f32, parts + (size * part + index).to(i64) * f32.bytes, inside & (part < splits)) for part in own
        ]
        total.set(total + sum(values[1:], values[0]))

    if sharers > 1:
        store(shares + thread * f32.bytes, total)
        sync_block()
    with when(thread < run):
        others = (load(f32, shares + (thread + each * run) * f32.bytes) for each in range(1, sharers))
        store(output + index.to(i64) * type.bytes, sum(others, total.frozen()).to(type), inside)

"""The end of a split weight gradient, which may have few weights and a thousand parts.

A block's threads share out the parts of a run of weights. Each adds its own in order, and the first then adds theirs.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from tilewright.kernels.core.plan import Pass, traced
from tilewright.kernels.passes.cost import pass_cost
from tilewright.lang import (
    Launch,
    Type,
    Value,
    Variable,
    block_index,
    element_type,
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
from tilewright.problem import Fallback, Tensor, ceil_div
from tilewright.problem.rewrites import PARTS
from tilewright.targets import Chip
from tilewright.targets.capabilities import follow_previous_kernel
from tilewright.tiles.core.divide import Divisor, unravel
from tilewright.tiles.core.spec import FallbackSpec
from tilewright.tiles.epilogue.fallback import exact_total
from tilewright.tiles.epilogue.terms import WeightGradientTerms

THREADS, LOADS_IN_FLIGHT = 256, 8


@dataclass(frozen=True)
class Summing:
    """So many parts lie `pitch` elements apart. The first's three dimensions run in the dense output's order."""

    count: int
    pitch: int
    part: Tensor
    output: Tensor
    fallback: Fallback | None = None

    @classmethod
    def of(cls, count: int, output: Tensor, scratch: str = PARTS) -> Summing:
        """Of parts that lie as the output does."""
        return cls(count, output.size, Tensor(scratch, "float32", (1, 1, output.size), (0, 0, 1)), output)

    def sharers(self, chip: Chip) -> int:
        """How many threads share each weight's parts: enough to fill the chip, if each still has a few."""
        wanted = min(self.count // LOADS_IN_FLIGHT, chip.sms * 8 * THREADS // self.output.size)
        return max(count for count in (1, 4, 32) if count <= max(2 * wanted, 1))


def _place_in_part(index: Value) -> Value:
    def size(axis: int) -> Divisor:
        return Divisor.declare("extent", lambda summing: summing.part.shape[axis])

    def stride(axis: int) -> Value:
        return parameter("stride", lambda summing: summing.part.strides[axis])

    inner, outer, filter = unravel(index, [size(2), size(1)])
    return filter * stride(0) + outer * stride(1) + inner * stride(2)


def sum_many_parts(type: Type, sharers: int, fallback: FallbackSpec | None, chip: Chip) -> None:
    threads = min(THREADS, chip.threads)
    run, thread = threads // sharers, thread_index()
    parts, output = pointer(PARTS, lambda each: each.part.name), pointer("output", lambda each: each.output.name)
    output += parameter("output_offset_bytes", lambda summing: summing.output.offset * type.bytes, i64)
    splits, pitch = parameter("splits", lambda each: each.count), parameter("pitch", lambda each: each.pitch)
    grid(lambda summing: ceil_div(summing.output.size, run), threads)
    index, total = block_index() * run + thread % run, Variable("total", 0.0)
    inside, place = index < parameter("size", lambda summing: summing.output.size), _place_in_part(index)
    shares = shared("shares", threads * f32.bytes)
    follow_previous_kernel(chip)

    for first in loop(0, splits, sharers * LOADS_IN_FLIGHT, "part"):
        own = (first + thread // run + each * sharers for each in range(LOADS_IN_FLIGHT))
        values = [
            load(f32, parts + (pitch * part + place).to(i64) * f32.bytes, inside & (part < splits)) for part in own
        ]
        total.set(total + sum(values[1:], values[0]))

    if sharers > 1:
        store(shares + thread * f32.bytes, total)
        sync_block()
    with when(thread < run):
        others = (load(f32, shares + (thread + each * run) * f32.bytes) for each in range(1, sharers))
        result = sum(others, total.frozen())
        if fallback:
            weight = parameter("first_weight", lambda summing: summing.output.offset) + index
            result = exact_total(fallback, WeightGradientTerms, result, lambda terms: terms.of(weight, inside))
        store(output + index.to(i64) * type.bytes, result.to(type), inside)


def step(parts: Tensor, summing_of: Callable[[int], Summing], fallback: Fallback | None, chip: Chip) -> Pass:
    """`summing_of` takes the number of a chunk. Only sums that are complete need the fallback."""

    def launch(chunk: int) -> Launch:
        summing = summing_of(chunk)
        own = None if summing.output.name == PARTS else fallback
        structure = element_type(summing.output.dtype), summing.sharers(chip), FallbackSpec.of(own), chip
        return traced(sum_many_parts, *structure).bind(replace(summing, fallback=own))

    return Pass(pass_cost("sum_many_parts", parts.bytes, chip), launch, parts)

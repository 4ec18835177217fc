"""Copies filters of any strides into the workspace, channels-last, with the channels padded by zeros.

A thread copies the taps of one channel of one filter. In PyTorch's default layout those are adjacent, so a warp reads
one stretch of memory, and each of its stores is to adjacent channels.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import lru_cache

from tilewright.kernels.core.plan import Pass, traced
from tilewright.kernels.passes.cost import pass_cost
from tilewright.lang import (
    block_index,
    element_type,
    grid,
    i64,
    load,
    loop,
    parameter,
    pointer,
    store,
    thread_index,
)
from tilewright.problem import VECTOR_BYTES, Ints, Problem, Tensor, ceil_div, channels_last, round_up
from tilewright.targets import Chip
from tilewright.targets.capabilities import follow_previous_kernel
from tilewright.tiles.core.divide import Divisor
from tilewright.tiles.core.spec import WeightSpec, spec_of
from tilewright.tiles.core.strided import Strided, nested_row_bytes, stored_tap

PACKED = "packed_filters"

# The most that padding the channels, or widening the type, may add to the copy.
MAX_GROWTH_BYTES = 32 << 20

THREADS = 128
LOADS_IN_FLIGHT = 9


@dataclass(frozen=True)
class Packing:
    """The channels are padded to a `multiple`. With a `fold`, so many taps become one tap of more channels.

    So many `groups` become one, whose filters are block-diagonal.
    """

    dtype: str
    multiple: int
    fold: Ints = ()
    groups: int = 1

    def of(self, problem: Problem) -> Tensor:
        (filters, channels, *_), taps = problem.weight.shape, problem.taps
        fold = self.fold or (1,) * len(taps)
        shape = (filters, round_up(channels * self.groups * math.prod(fold), self.multiple), *map(ceil_div, taps, fold))
        return Tensor.dense(PACKED, self.dtype, shape, channels_last(len(shape)))


def block_diagonal(problem: Problem, groups: int) -> Packing:
    """The packing after which every kernel can read the filters as they lie."""
    return Packing(problem.filter_dtype, VECTOR_BYTES // problem.input.itemsize, groups=groups)


def first_packing(problem: Problem, groups: int) -> Packing | None:
    """What must be done before any kernel can take the problem, with so many of its groups as one."""
    return block_diagonal(problem, groups) if groups > 1 or problem.weight.rows or problem.interleaving else None


@lru_cache(maxsize=64)
def packed(problem: Problem, packing: Packing | None) -> Problem:
    """The problem that is left once its filters are packed."""
    if packing is None:
        return problem
    dilation = (
        tuple(map(math.prod, zip(problem.dilation, packing.fold, strict=True))) if packing.fold else problem.dilation
    )
    weight, groups = packing.of(problem), problem.groups // packing.groups
    plain = replace(problem, flipped=False, interleaving=None)
    return replace(plain, weight=weight, dilation=dilation, fold=packing.fold, groups=groups)


def repack(weight: WeightSpec, packing: Packing, chip: Chip) -> None:
    source, destination, type = Strided.weight(weight), pointer(PACKED), element_type(packing.dtype)
    taps = weight.interleaving.taps(weight.stored_taps) if weight.interleaving else weight.stored_taps
    channels = Divisor.declare("channels", lambda problem: problem.channels, i64)
    slots = Divisor.declare("packed_channels", lambda problem: packing.of(problem).shape[1], i64)
    filters = parameter("filters", lambda problem: problem.filters, i64)
    grid(lambda problem: ceil_div(math.prod(packing.of(problem).shape[:2]), THREADS), THREADS)
    follow_previous_kernel(chip)

    fold = (packing.fold or (1,) * len(taps))[::-1]
    sizes = [ceil_div(size, folded) for size, folded in zip(taps[::-1], fold, strict=True)]
    count = math.prod(sizes)
    filter, slot = slots.divmod(block_index().to(i64) * THREADS + thread_index().to(i64))
    within_fold, channel = channels.divmod(slot)
    if packing.groups > 1:
        # A slot off the block diagonal gets a tap index that is out of range, so that it is filled with zero.
        group = Divisor.declare("group_filters", lambda problem: problem.group_filters, i64).quotient(filter)
        within_fold = (within_fold != group % packing.groups).to(i64)
    row_axes = weight.row_axes
    start = source.start() + (nested_row_bytes("weight", row_axes, filter) if row_axes else filter * source.row)
    start += channel * source.channel
    destination += (filter * count * slots.value + slot) * type.bytes

    for first in loop(0, count, LOADS_IN_FLIGHT, "first_tap"):
        copies = []
        for tap in (first + index for index in range(min(count, LOADS_IN_FLIGHT))):
            wanted = (filter < filters) & (tap < count)
            exists, position = wanted & (within_fold < math.prod(fold)), []
            for axis, (size, folded) in enumerate(zip(sizes, fold, strict=True)):
                outer = (tap // math.prod(sizes[:axis]) % size).to(i64)
                position.append(
                    outer * folded + within_fold // math.prod(fold[:axis]) % folded if folded > 1 else outer
                )
                exists &= position[-1] < taps[-1 - axis]
            if weight.interleaving:
                position[0], is_stored = stored_tap(weight, filter, position[0])
                exists &= is_stored
            value = load(weight.type, source.moved(start, position), exists)
            copies.append((destination + tap.to(i64) * slots.value * type.bytes, value, wanted))
        for address, value, wanted in copies:
            store(address, value.to(type), wanted)


def step(problem: Problem, packing: Packing, chip: Chip) -> Pass:
    copy, weight = packed(problem, packing).weight, spec_of(problem).weight
    return Pass(
        pass_cost("repack", copy.bytes, chip), lambda _: traced(repack, weight, packing, chip).bind(problem), copy
    )

"""Winograd's filter transform: three rows of taps become four, channels-last, in the workspace.

From rows g0, g1 and g2 they are in the order in which `winograd` multiplies them, and halved so that none overflows:

    (g0 + g1 + g2)/4    (g1 - g0 - g2)/4    g0/2    -g2/2

A thread takes 16 bytes of one filter's channels, in one column of taps.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilewright.kernels.core.plan import Pass, traced
from tilewright.kernels.passes.cost import pass_cost
from tilewright.kernels.passes.repack import PACKED, Packing
from tilewright.lang import (
    block_index,
    constant,
    f32,
    grid,
    i32,
    i64,
    pack,
    parameter,
    pointer,
    store,
    thread_index,
    unpack,
)
from tilewright.problem import VECTOR_BYTES, Problem, Tensor, ceil_div, channels_last, round_up
from tilewright.targets import Chip
from tilewright.targets.capabilities import follow_previous_kernel
from tilewright.tiles.core.divide import Divisor
from tilewright.tiles.core.spec import WeightSpec, spec_of
from tilewright.tiles.core.strided import Strided, chunk_channels, finish_chunk, load_chunks

TAPS, TRANSFORMED_TAPS = 3, 4

THREADS = 128


@dataclass(frozen=True)
class Transformed(Packing):
    def of(self, problem: Problem) -> Tensor:
        filters, channels, *slices, _, columns = problem.weight.shape
        shape = filters, round_up(channels, self.multiple), *slices, TRANSFORMED_TAPS, columns
        return Tensor.dense(PACKED, self.dtype, shape, channels_last(len(shape)))


def packing(problem: Problem, *_: object) -> Transformed:
    return Transformed(problem.input.dtype, VECTOR_BYTES // problem.input.itemsize)


def transform_filters(weight: WeightSpec, chip: Chip) -> None:
    source, destination, type = Strided.weight(weight), pointer(PACKED), weight.type
    *slices, _, columns = weight.stored_taps
    size, slice_count = chunk_channels(type), math.prod(slices)
    channels = parameter("channels", lambda problem: problem.channels)
    filters = Divisor.declare("filters", lambda problem: problem.filters)
    chunks = Divisor.declare("chunks", lambda problem: ceil_div(problem.channels, size))
    grid(lambda problem: ceil_div(packing(problem).of(problem).size // (TRANSFORMED_TAPS * size), THREADS), THREADS)
    follow_previous_kernel(chip)

    thread = block_index() * THREADS + thread_index()
    column, slice, rest = thread % columns, thread // columns % slice_count, thread // (columns * slice_count)
    # Where channels are not adjacent, filters may be: so it is in an input gradient.
    chunk, filter = filters.divmod(rest) if weight.along == "rows" else chunks.divmod(rest)[::-1]
    exists, channel = (filter < filters.value) & (chunk < chunks.value), chunk * size

    starts = (
        source.moved(source.at_row(filter), [column, constant(row, i32), slice][: weight.rank]) for row in range(TAPS)
    )
    loaded = [load_chunks(source, type, start, channel, 1, exists, channels - channel)[0] for start in starts]
    rows = [[each.to(f32) for each in unpack(finish_chunk(row, type, None), type)] for row in loaded]
    taps = [
        ((g0 + g2 + g1) * 0.25, (g1 - (g0 + g2)) * 0.25, g0 * 0.5, g2 * -0.5) for g0, g1, g2 in zip(*rows, strict=True)
    ]
    for row, values in enumerate(zip(*taps, strict=True)):
        tap = ((filter * slice_count + slice) * TRANSFORMED_TAPS + row) * columns + column
        offset_bytes = (tap * chunks.value + chunk).to(i64) * VECTOR_BYTES
        store(destination + offset_bytes, pack([each.to(type) for each in values]), exists)


def step(problem: Problem, packing: Packing, chip: Chip) -> Pass:
    copy, weight = packing.of(problem), spec_of(problem).weight
    cost = pass_cost("sum_parts", problem.weight.bytes + copy.bytes, chip)
    return Pass(cost, lambda _: traced(transform_filters, weight, chip).bind(problem), copy)

"""Copies filters of any strides into the workspace, channels-last, with each row of channels 16-byte aligned.

A thread copies the taps of one channel of one filter. In PyTorch's default layout those are adjacent, so a warp reads
one stretch of memory, and each of its stores is to adjacent channels.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright.lang import (
    Value,
    block_index,
    grid,
    i64,
    load,
    loop,
    parameter,
    pointer,
    store,
    thread_index,
)
from tilewright.problem import VECTOR_BYTES, Problem, Tensor, ceil_div, channels_last, round_up
from tilewright.targets.nvidia.threads import follow_previous_kernel
from tilewright.tiles.divide import Divisor
from tilewright.tiles.form import Form

WORKSPACE = "workspace"

THREADS = 128
LOADS_IN_FLIGHT = 9


def packed(weight: Tensor) -> Tensor:
    filters, channels, *taps = weight.shape
    pitch = round_up(channels, VECTOR_BYTES // weight.itemsize)
    padded = Tensor.dense(WORKSPACE, weight.dtype, (filters, pitch, *taps), channels_last(len(weight.shape)))
    return replace(padded, shape=weight.shape)


def repack(form: Form) -> None:
    def stride_bytes(dimension: int) -> Value:
        return parameter("stride_bytes", lambda p: p.weight.strides[dimension] * form.type.bytes, i64)

    source, destination = pointer("source", lambda problem: problem.weight.name), pointer(WORKSPACE)
    filter_stride, channel_stride, *tap_strides = (stride_bytes(dimension) for dimension in range(form.rank + 2))
    pitch_bytes = parameter("pitch_bytes", lambda p: round_up(p.channels * form.type.bytes, VECTOR_BYTES), i64)
    channels = parameter("channels", lambda problem: problem.channels)
    blocks_per_filter = Divisor.declare("blocks_per_filter", lambda problem: ceil_div(problem.channels, THREADS))
    grid(lambda problem: problem.filters * ceil_div(problem.channels, THREADS), THREADS)
    follow_previous_kernel()

    taps = math.prod(form.taps)
    filter, block = blocks_per_filter.divmod(block_index())
    channel = block * THREADS + thread_index()
    source += filter.to(i64) * filter_stride + channel.to(i64) * channel_stride
    destination += filter.to(i64) * taps * pitch_bytes + channel.to(i64) * form.type.bytes

    for first in loop(0, taps, LOADS_IN_FLIGHT, "first_tap"):
        copies = []
        for tap in (first + index for index in range(min(taps, LOADS_IN_FLIGHT))):
            address, rest, wanted = source, tap, (channel < channels) & (tap < taps)
            for size, stride in zip(form.taps[::-1], tap_strides[::-1], strict=True):
                address, rest = address + (rest % size).to(i64) * stride, rest // size
            copies.append((destination + tap.to(i64) * pitch_bytes, load(form.type, address, wanted), wanted))
        for copy in copies:
            store(*copy)


def with_packed_filters(problem: Problem) -> Problem:
    return replace(problem, weight=packed(problem.weight))

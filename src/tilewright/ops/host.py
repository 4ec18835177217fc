"""The host path: one matrix product for each tap, in fp32 through NumPy's BLAS, a tile of the output at a time."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.problem import Ints, Problem, Tensor, ceil_div
from tilewright.tiles.form import IEEE_PROMOTION_TERMS

TILE_ELEMENTS = 1 << 20


def _view(tensor: Tensor, address: int) -> NDArray[Any]:
    """The tensor's memory, with the batch axes first and the channels last."""
    span, (first, *rest) = tensor.span_bytes, tensor.axes
    axes = (*tensor.batch, first, *rest[1:], *rest[:1])
    shape, strides = [size for size, _ in axes], [stride * tensor.itemsize for _, stride in axes]
    if not span:
        return np.empty(shape, tensor.dtype)
    memory = np.asarray((ctypes.c_uint8 * len(span)).from_address(address + span.start))
    return np.ndarray(shape, tensor.dtype, memory, -span.start, strides)


def _tiles(problem: Problem) -> Iterator[tuple[slice, ...]]:
    """Boxes of (*batch, samples, *positions), grown from the last dimension until they are full."""
    room = max(TILE_ELEMENTS // max(problem.filters, min(problem.channels, IEEE_PROMOTION_TERMS)), 1)
    cuts = []
    for extent in reversed((*(size for size, _ in problem.output.batch), problem.samples, *problem.output_size)):
        size = min(extent, room)
        cuts.append([slice(start, min(start + size, extent)) for start in range(0, extent, size)])
        room //= size
    return itertools.product(*reversed(cuts))


def _seen(problem: Problem, axis: int, wanted: slice, tap: int) -> tuple[slice, slice | NDArray[np.intp]]:
    """Along one axis: the part of a tile for which a tap sees any input, and the inputs that it sees."""
    size, stride = problem.input_size[axis], problem.stride[axis]
    shift = tap * problem.dilation[axis] - problem.padding_before[axis]
    if problem.padding_mode == "zeros":
        start = max(wanted.start, ceil_div(-shift, stride))
        count = max(min(wanted.stop, ceil_div(size - shift, stride)) - start, 0)
        first = start * stride + shift
        return slice(start - wanted.start, start - wanted.start + count), slice(first, first + count * stride, stride)
    at = np.arange(wanted.start, wanted.stop) * stride + shift
    reflected, wrapped, nearest = size - 1 - abs(size - 1 - abs(at)), at % size, at.clip(0, size - 1)
    return slice(None), {"reflect": reflected, "circular": wrapped, "replicate": nearest}[problem.padding_mode]


def _add_tap(
    problem: Problem, sums: NDArray[Any], input: NDArray[Any], filters: NDArray[Any], tile: Sequence[slice], tap: Ints
) -> None:
    """`filters` is (*batch, K, C), and `input` holds only this tile's batch and samples."""
    for axis, wanted in enumerate(tile):
        before = (slice(None),) * (input.ndim - 1 - problem.rank + axis)
        outputs, inputs = _seen(problem, axis, wanted, tap[axis])
        sums, input = sums[*before, outputs], input[*before, inputs]
    batch = filters.shape[:-2]
    for first in range(0, problem.channels if sums.size else 0, IEEE_PROMOTION_TERMS):
        part = slice(first, first + IEEE_PROMOTION_TERMS)
        rows = (
            input[..., part].astype(np.float32, order="C").reshape(*batch, math.prod(input.shape[len(batch) : -1]), -1)
        )
        sums += (rows @ filters[..., part].astype(np.float32).swapaxes(-1, -2)).reshape(sums.shape)


def convolve(problem: Problem, addresses: Sequence[int]) -> None:
    input, weight, *bias, output = map(_view, problem.operands, addresses)
    batch_axes = len(problem.output.batch)
    with np.errstate(all="ignore"):
        for tile in _tiles(problem):
            sums = np.zeros(output[tile].shape, np.float32)
            for tap in np.ndindex(problem.taps):
                filters = weight[*tile[:batch_axes], :, *tap]
                _add_tap(problem, sums, input[tile[: batch_axes + 1]], filters, tile[batch_axes + 1 :], tap)
            output[tile] = sums + bias[0].astype(np.float32) if bias else sums

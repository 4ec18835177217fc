"""The host path: one matrix product for each tap, in fp32 through NumPy's BLAS, a tile of the output at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.problem import Ints, Problem, ceil_div

TILE_ELEMENTS = 1 << 20

# Long fp32 sums are taken in parts of this many terms, which keeps their error within the contract.
PART_TERMS = 4096


def _tiles(problem: Problem) -> Iterator[tuple[range, ...]]:
    """Boxes of (samples, *positions), grown from the fastest dimension until they are full."""
    extents = (problem.samples, *problem.output_size)
    room, cuts = max(TILE_ELEMENTS // max(problem.filters, min(problem.channels, PART_TERMS)), 1), []
    for extent in reversed(extents):
        size = min(extent, room)
        cuts.append([range(start, min(start + size, extent)) for start in range(0, extent, size)])
        room //= size
    return itertools.product(*reversed(cuts))


def _overlap(problem: Problem, positions: list[range], tap: Ints) -> tuple[list[slice], list[slice]] | None:
    """The part of a tile for which a tap is not in the padding, and the inputs that it sees there."""
    in_tile, in_input = [], []
    for axis, wanted in enumerate(positions):
        stride, shift = problem.stride[axis], tap[axis] * problem.dilation[axis] - problem.padding[axis][0]
        start = max(wanted.start, ceil_div(-shift, stride))
        stop = min(wanted.stop, ceil_div(problem.input_size[axis] - shift, stride))
        if start >= stop:
            return None
        in_tile.append(slice(start - wanted.start, stop - wanted.start))
        in_input.append(slice(start * stride + shift, (stop - 1) * stride + shift + 1, stride))
    return in_tile, in_input


def convolve(
    problem: Problem, output: NDArray[Any], input: NDArray[Any], weight: NDArray[Any], bias: NDArray[Any] | None = None
) -> None:
    """The arrays are the caller's. A matrix product's `weight` is therefore (C, K), unlike the problem's."""
    input, output = np.moveaxis(input, 1, -1), np.moveaxis(output, 1, -1)
    filters = (np.moveaxis(weight, (1, 0), (-2, -1)) if problem.rank else weight).astype(np.float32, order="C")
    with np.errstate(all="ignore"):
        for tile in _tiles(problem):
            box = tuple(slice(part.start, part.stop) for part in tile)
            sums = np.zeros(output[box].shape, np.float32)
            for tap in np.ndindex(problem.taps):
                if (overlap := _overlap(problem, list(tile[1:]), tap)) is None:
                    continue
                target, seen = sums[:, *overlap[0]], input[box[0], *overlap[1]]
                for first in range(0, problem.channels, PART_TERMS):
                    part = slice(first, first + PART_TERMS)
                    rows = seen[..., part].astype(np.float32, order="C").reshape(math.prod(seen.shape[:-1]), -1)
                    target += (rows @ filters[tap][part]).reshape(target.shape)
            output[box] = sums if bias is None else sums + bias.astype(np.float32)

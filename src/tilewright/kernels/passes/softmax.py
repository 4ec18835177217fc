"""A softmax over rows of any length, between the two products of an attention. It takes arrays, as `tw.jit` has them.

Tiles:    one row for each block.
Memory:   the row is read twice, the second time from the caches.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

from tilewright import lang
from tilewright.kernels.core.signature import launch_of
from tilewright.lang import Array, Launch, Value, Variable
from tilewright.problem import Tensor
from tilewright.targets import Chip
from tilewright.targets.capabilities import follow_previous_kernel

THREADS, VECTOR, VECTORS_IN_FLIGHT = 256, 8, 4

# A long row's small shares would be subnormal in fp16. Times this, even a share of 1 still fits.
SCALE = 2.0**15

# Stands for the largest of no scores, since -Inf less -Inf would be NaN.
_LEAST = -3e38


def softmax(chip: Chip, scores: Array, shares: Array) -> None:
    """`shares = SCALE * softmax(scores)`. As in PyTorch's attention, a row that is all -Inf gives zeros."""
    lang.grid(scores.shape[0], threads := min(THREADS, chip.threads))
    row, step = lang.block_index(), threads * VECTOR
    follow_previous_kernel(chip)

    def turns() -> Iterator[list[tuple[Value, list[Value]]]]:
        for first in lang.loop(0, scores.shape[1], step * VECTORS_IN_FLIGHT):
            columns = [first + lang.thread_index() * VECTOR + each * step for each in range(VECTORS_IN_FLIGHT)]
            yield [(each, scores.load_vector((row, each), VECTOR, other=-math.inf)) for each in columns]

    largest, total = Variable("largest", _LEAST), Variable("total", 0.0)
    for vectors in turns():
        values = [each for _, vector in vectors for each in vector]
        latest = reduce(lang.maximum, values, largest.frozen())
        total.set(sum((lang.exp(each - latest) for each in values), total * lang.exp(largest - latest)))
        largest.set(latest)
    overall = lang.block_max(largest)
    whole = lang.block_sum(total * lang.exp(largest - overall))
    factor = lang.select(whole == 0, 0.0, SCALE / whole)
    for vectors in turns():
        for column, values in vectors:
            shares.store_vector(
                (row, column), [(lang.exp(each - overall) * factor).to(shares.dtype) for each in values]
            )


@dataclass(frozen=True)
class SoftmaxPlan:
    """The launch that `jit` makes of `softmax`, for arrays that are only described."""

    scores: Tensor
    shares: Tensor
    chip: Chip

    @property
    def launches(self) -> list[Launch]:
        return [launch_of(softmax, self.chip, scores=self.scores, shares=self.shares)]

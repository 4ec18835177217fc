"""What a call asks for, as plain records that every package may import.

Shapes use the usual letters: N samples, C input channels and K filters. A pixel is one output position of one sample.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

Ints = tuple[int, ...]

VECTOR_BYTES = 16


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def itemsize(dtype: str) -> int:
    return np.dtype(dtype).itemsize


def channels_last(rank: int) -> Ints:
    """The dimensions of an (N, C, ...) array from the fastest to the slowest, when channels are adjacent."""
    return (1, *range(rank - 1, 1, -1), 0)


def row_major(rank: int) -> Ints:
    return tuple(reversed(range(rank)))


@dataclass(frozen=True)
class Tensor:
    """An array without its values. Strides count elements."""

    name: str
    dtype: str
    shape: Ints
    strides: Ints
    alignment_bytes: int = VECTOR_BYTES

    @classmethod
    def dense(cls, name: str, dtype: str, shape: Ints, order: Ints) -> Tensor:
        """A tensor with no gaps, whose dimensions from the fastest to the slowest are `order`."""
        strides, step = [0] * len(shape), 1
        for dimension in order:
            strides[dimension] = step
            step *= max(shape[dimension], 1)
        return cls(name, dtype, shape, tuple(strides))

    @property
    def itemsize(self) -> int:
        return itemsize(self.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.itemsize

    @property
    def span_bytes(self) -> range:
        """The offsets from the first element between which all elements lie."""
        if self.size == 0:
            return range(0)
        reaches = [(size - 1) * stride * self.itemsize for size, stride in zip(self.shape, self.strides, strict=True)]
        return range(sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + self.itemsize)

    def permuted(self, order: Ints) -> Tensor:
        return replace(self, shape=tuple(self.shape[d] for d in order), strides=tuple(self.strides[d] for d in order))

    def as_matrix(self) -> Tensor | None:
        """An (N, C, ...) tensor as (pixels, C), if its pixels are evenly spaced."""
        others = [(self.shape[d], self.strides[d]) for d in channels_last(len(self.shape))[1:] if self.shape[d] != 1]
        pitch, rows = others[0][1] if others else self.shape[1], 1
        for size, stride in others:
            if stride != pitch * rows:
                return None
            rows *= size
        return replace(self, shape=(rows, self.shape[1]), strides=(pitch, self.strides[1]))


@dataclass(frozen=True)
class Problem:
    """A convolution of `input` (N, C, ...) with `weight` (K, C, ...) into `output` (N, K, ...).

    A matrix product is the case with no spatial dimension: (M, C) times the transpose of (K, C).
    """

    input: Tensor
    weight: Tensor
    output: Tensor
    bias: Tensor | None = None
    stride: Ints = ()
    padding: tuple[tuple[int, int], ...] = ()
    dilation: Ints = ()

    @property
    def operands(self) -> tuple[Tensor, ...]:
        """The arrays in the order that a call passes them: the output comes last."""
        return (self.input, self.weight, *([self.bias] if self.bias else []), self.output)

    @property
    def rank(self) -> int:
        return len(self.stride)

    @property
    def samples(self) -> int:
        return self.input.shape[0]

    @property
    def channels(self) -> int:
        return self.input.shape[1]

    @property
    def filters(self) -> int:
        return self.weight.shape[0]

    @property
    def taps(self) -> Ints:
        return self.weight.shape[2:]

    @property
    def input_size(self) -> Ints:
        return self.input.shape[2:]

    @property
    def output_size(self) -> Ints:
        return self.output.shape[2:]

    @cached_property
    def reach(self) -> Ints:
        """The distance from the first tap to the last, in each dimension."""
        return tuple((taps - 1) * dilation for taps, dilation in zip(self.taps, self.dilation, strict=True))

    @cached_property
    def pixels(self) -> int:
        return self.samples * math.prod(self.output_size)

    @cached_property
    def terms(self) -> int:
        """The length of the sum behind each output."""
        return self.channels * math.prod(self.taps)

    @property
    def flops(self) -> int:
        return 2 * self.pixels * self.filters * self.terms

    @cached_property
    def bytes(self) -> int:
        return sum(operand.bytes for operand in self.operands)

    def simplified(self) -> Problem:
        """The same problem as a matrix product, if it is a 1x1 convolution that visits evenly spaced pixels."""
        if any(self.reach) or any(any(pad) for pad in self.padding) or self.input_size != self.output_size:
            return self
        input, output = self.input.as_matrix(), self.output.as_matrix()
        if input is None or output is None:
            return self
        return Problem(input, self.weight.permuted((0, 1)), output, self.bias)

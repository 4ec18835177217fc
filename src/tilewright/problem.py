"""What a call asks for, as plain records that every package may import.

Shapes use the usual letters: N samples, C input channels and K filters. A pixel is one output position of one sample.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import TypeVar

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

from tilewright.activations import Activation

Ints = tuple[int, ...]

# A size and a stride.
Axis = tuple[int, int]

VECTOR_BYTES = 16

# NVIDIA's fp8, and AMD's.
FP8_DTYPES, FNUZ_DTYPES = ("float8_e4m3fn", "float8_e5m2"), ("float8_e4m3fnuz", "float8_e5m2fnuz")

Record = TypeVar("Record")


def hashed_once(record: type[Record]) -> type[Record]:
    """For a large frozen record that planning looks up thousands of times."""
    of_fields = record.__hash__

    def remembered(self: Record) -> int:
        return self.__dict__.get("_hash") or self.__dict__.setdefault("_hash", of_fields(self))

    record.__hash__ = remembered  # type: ignore[method-assign, assignment]
    return record


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


@cache
def itemsize(dtype: str) -> int:
    return np.dtype(dtype).itemsize


def sum_dtype(operand_dtype: str) -> str:
    return "int32" if operand_dtype == "int8" else "float32"


def channels_last(rank: int) -> Ints:
    """The dimensions of an (N, C, ...) array from the fastest to the slowest, when channels are adjacent."""
    return (1, *range(rank - 1, 1, -1), 0)


def row_major(rank: int) -> Ints:
    return tuple(reversed(range(rank)))


def merged(axes: Iterable[Axis]) -> Axis | None:
    """Several axes, the fastest first, as one; None if their elements are not evenly spaced."""
    longer = [(size, stride) for size, stride in axes if size != 1]
    total, pitch = 1, longer[0][1] if longer else 1
    for size, stride in longer:
        if stride != pitch * total:
            return None
        total *= size
    return total, pitch


def collapsed(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """The same elements in the same order, in as few axes as will do."""
    fewer: list[Axis] = []
    for axis in axes:
        both = merged([*fewer[-1:], axis])
        fewer = [*fewer[:-1], both] if both else [*fewer, axis]
    return tuple(fewer)


@hashed_once
@dataclass(frozen=True)
class Tensor:
    """An array without its values. Strides count elements. It repeats along each `batch` axis, the fastest first.

    With a `block`, the channels (dimension 1) come in blocks of that size and stride, and their own stride holds within
    a block. With `rows`, dimension 0 is not evenly spaced, and runs through these axes instead, the fastest first.

    A slice starts `offset` elements into the array of its name. Calls add that to the address, so kernels never see it.
    """

    name: str
    dtype: str
    shape: Ints
    strides: Ints
    alignment_bytes: int = VECTOR_BYTES
    batch: tuple[Axis, ...] = ()
    block: Axis | None = None
    rows: tuple[Axis, ...] = ()
    offset: int = 0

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
    def axes(self) -> tuple[Axis, ...]:
        return tuple(zip(self.shape, self.strides, strict=True))

    @cached_property
    def size(self) -> int:
        """The count of elements, leaving out a batch's broadcast copies."""
        return math.prod(self.shape) * math.prod(size if stride else min(size, 1) for size, stride in self.batch)

    @property
    def bytes(self) -> int:
        return self.size * self.itemsize

    @property
    def span_bytes(self) -> range:
        """The offsets from the first element between which all elements lie."""
        if self.size == 0:
            return range(0)
        plain = self.unblocked()
        axes = (*self.rows, *plain.axes[bool(self.rows) :], *plain.batch)
        reaches = [(size - 1) * stride * self.itemsize for size, stride in axes]
        return range(sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches) + self.itemsize)

    def lies_as(self, other: Tensor) -> bool:
        """For tensors of one shape. A dimension of size one may have any stride."""
        return all(size == 1 or own == stride for (size, own), stride in zip(self.axes, other.strides, strict=True))

    def unblocked(self) -> Tensor:
        """One block of channels, which repeats along a last batch axis."""
        if self.block is None:
            return self
        (size, stride), (rows, (channels, channel_stride), *rest) = self.block, self.axes
        batch = (*self.batch, (ceil_div(channels, size), stride))
        return replace(self.with_axes(rows, (size, channel_stride), *rest), batch=batch, block=None)

    def with_axes(self, *axes: Axis) -> Tensor:
        return replace(self, shape=tuple(size for size, _ in axes), strides=tuple(stride for _, stride in axes))

    def permuted(self, order: Ints) -> Tensor:
        return self.with_axes(*(self.axes[dimension] for dimension in order))

    def transposed(self) -> Tensor:
        return self.permuted((1, 0, *range(2, len(self.shape))))

    def sliced(self, dimension: int, first: int, count: int, step: int = 1) -> Tensor:
        axes, stride = list(self.axes), self.strides[dimension]
        axes[dimension] = count, stride * (step if count > 1 else 1)
        alignment_bytes = math.gcd(self.alignment_bytes, first * stride * self.itemsize)
        return replace(self.with_axes(*axes), offset=self.offset + first * stride, alignment_bytes=alignment_bytes)

    def with_rows(self, axes: Iterable[Axis]) -> Tensor:
        """Dimension 0 becomes these axes, the fastest first."""
        rows = collapsed(axes)
        plain = self.with_axes((math.prod(size for size, _ in rows), rows[0][1]), *self.axes[1:])
        return replace(plain, rows=rows if len(rows) > 1 else ())

    def as_matrix(self) -> Tensor | None:
        """An (N, C, ...) tensor as (pixels, C), if its pixels are evenly spaced."""
        rows = merged([*self.axes[:1:-1], self.axes[0]])
        return self.with_axes(rows, self.axes[1]) if rows else None


@dataclass(frozen=True)
class Interleaving:
    """Filters that come in runs of so many `phases`, and deal one row of taps out among themselves.

    The row is first padded with zeros: `lead` at its start, and at its end as many as give each phase the same count.
    """

    phases: int
    lead: int

    def taps(self, stored: Ints) -> Ints:
        return *stored[:-1], ceil_div(self.lead + stored[-1], self.phases)


@dataclass(frozen=True)
class Fallback:
    """What a kernel needs to recompute a NaN from its own terms: the convolution as the caller's operands hold it.

    Unless the plan `adds_zero_terms` of its own, the only zeros that are no terms are the layer's structural padding.
    """

    layer: Problem
    adds_zero_terms: bool


@hashed_once
@dataclass(frozen=True)
class Problem:
    """A convolution of `input` (N, C, ...) with `weight` (K, C / groups, ...) into `output` (N, K, ...).

    A matrix product is the case with no spatial dimension: (M, C) times the transpose of (K, C). The three tensors have
    batch axes of the same sizes. With `splits`, each sum is left in that many parts, along a last batch axis that only
    the output has. With a `fold`, each tap of the weight stands for so many, whose channels lie side by side. If
    it is `flipped`, the weight's taps count from the last. `structural_padding` only lines up a phase of a transposed
    convolution, so its zeros are no terms of the sums.

    The output is `activation(alpha * (sum + shift) + bias + beta * residual)`, and zero in any channels that it has
    beyond K. The residual has its shape. `beta`, and an `alpha` with no dimension, stand for numbers passed by value.
    """

    input: Tensor
    weight: Tensor
    output: Tensor
    bias: Tensor | None = None
    stride: Ints = ()
    padding: tuple[tuple[int, int], ...] = ()
    dilation: Ints = ()
    padding_mode: str = "zeros"
    allows_tf32: bool = False
    splits: int = 1
    fold: Ints = ()
    alpha: Tensor | None = None
    beta: Tensor | None = None
    residual: Tensor | None = None
    activation: Activation | None = None
    groups: int = 1
    allows_fp16_sums: bool = False
    flipped: bool = False
    interleaving: Interleaving | None = None
    shift: Tensor | None = None
    structural_padding: bool = False
    fallback: Fallback | None = None

    @property
    def operands(self) -> tuple[Tensor, ...]:
        """In the order that a call passes them: the numbers come first, and the output last."""
        scale, scales = (None, self.alpha) if self.alpha and self.alpha.shape else (self.alpha, None)
        every = scale, self.beta, self.input, self.weight, self.bias, scales, self.residual, self.shift, self.output
        return tuple(filter(None, every))

    @property
    def filter_dtype(self) -> str:
        """The type in which the filters are multiplied. The two kinds of fp8 may meet as they are."""
        return self.weight.dtype if self.weight.itemsize == self.input.itemsize else self.input.dtype

    @property
    def rank(self) -> int:
        return len(self.stride)

    @property
    def samples(self) -> int:
        return self.input.shape[0]

    @property
    def channels(self) -> int:
        """Those of one group."""
        return self.input.shape[1] // self.groups

    @property
    def filters(self) -> int:
        return self.weight.shape[0]

    @property
    def group_filters(self) -> int:
        return self.filters // self.groups

    @property
    def taps(self) -> Ints:
        return self.interleaving.taps(self.weight.shape[2:]) if self.interleaving else self.weight.shape[2:]

    @property
    def input_size(self) -> Ints:
        return self.input.shape[2:]

    @property
    def output_size(self) -> Ints:
        return self.output.shape[2:]

    @property
    def padding_before(self) -> Ints:
        return tuple(before for before, _ in self.padding)

    @cached_property
    def reach(self) -> Ints:
        """The distance from the first tap to the last, in each dimension."""
        return tuple((taps - 1) * dilation for taps, dilation in zip(self.taps, self.dilation, strict=True))

    @cached_property
    def pixels(self) -> int:
        return self.samples * math.prod(self.output_size)

    @cached_property
    def batches(self) -> int:
        """How many independent problems there are: one for each place in the batch, and each split."""
        return math.prod(size for size, _ in self.output.batch)

    @cached_property
    def terms(self) -> int:
        """The length of the sum behind each output."""
        return self.channels * math.prod(self.taps)

    @cached_property
    def bytes(self) -> int:
        return sum(operand.bytes for operand in self.operands)


@hashed_once
@dataclass(frozen=True)
class WeightGradient(Problem):
    """The gradient of a `layer`'s weight, given its input and, in place of its output, that output's gradient.

    It is a batch of matrix products, one for each group, whose sums run over the pixels. The output is the dense
    weight, with a row for each filter and a column for each tap of each channel. `input` and `weight` only stand for
    the two factors: the output's gradient, and what each tap sees of each channel.
    """

    layer: Problem = field(kw_only=True)

    @classmethod
    def of(cls, layer: Problem) -> WeightGradient:
        def by_group(tensor: Tensor, size: int, stride: int, across: Axis) -> Tensor:
            batch = ((layer.groups, size * stride),) * (layer.groups > 1)
            return replace(tensor.with_axes((size, stride), across), batch=batch, block=None)

        gradient, input, rows = layer.output, layer.input, layer.group_filters
        return cls(
            by_group(
                gradient, rows, gradient.strides[1], (layer.pixels, (gradient.as_matrix() or gradient).strides[0])
            ),
            by_group(input, layer.terms, input.strides[1], (layer.pixels, 0)),
            by_group(layer.weight, rows, layer.terms, (layer.terms, 1)),
            allows_tf32=layer.allows_tf32,
            layer=layer,
        )

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return self.layer.output, self.layer.input, self.output


def layer_of(problem: Problem) -> Problem:
    """The convolution whose window a kernel slides: a weight gradient's layer, and otherwise the problem itself."""
    return problem.layer if isinstance(problem, WeightGradient) else problem

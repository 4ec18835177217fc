"""An array's type, shape and strides without its values, and the arithmetic on those."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import TypeVar

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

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

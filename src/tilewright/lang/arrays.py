"""Arrays as typed views, indexed by element: a kernel's arguments, and those in a block's shared memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from tilewright.lang.machine import Machine, per_lane
from tilewright.lang.memory import load, store
from tilewright.lang.primitives import select
from tilewright.lang.resources import parameter, shared
from tilewright.lang.tracer import TraceError
from tilewright.lang.tree import Operation, Pointer
from tilewright.lang.types import SCALARS, Type, boolean, i32, i64
from tilewright.lang.values import Int, Number, Value, constant, operand, perform, type_of
from tilewright.lang.vectors import VECTORS, pack, unpack

VECTOR_BYTES = max(VECTORS)

Index: TypeAlias = "Int | tuple[Int, ...]"


class ArrayType(NamedTuple):
    """What a kernel is compiled for, of an array. Its sizes, and all strides but a last one of 1, are arguments.

    Where that stride is 1, each row starts and ends at a multiple of `vector_bytes`.
    """

    dtype: Type
    ndim: int
    has_unit_stride: bool
    vector_bytes: int


@cache
def _check(what: str) -> Operation:
    """Only the emulator makes this check. It has no effect, so it is never printed."""

    def meaning(machine: Machine, index: Any, size: Any, multiple: Any, mask: Any) -> None:
        indices = per_lane(machine, index)[machine.active & mask]
        if (outside := (indices < 0) | (indices >= size)).any():
            machine.fault("out of bounds", f"index {indices[outside][0]} is outside {what}, whose size is {size}")
        if (uneven := indices % multiple != 0).any():
            machine.fault("misaligned", f"a vector of {multiple} elements starts at {indices[uneven][0]} in {what}")

    return Operation("check_index", None, meaning, pure=True)


class Array:
    """Elements of one `dtype`, with a `shape` and `strides` that count elements. `start` is the first one's address."""

    def __init__(
        self, name: str, dtype: Type, start: Value, shape: Sequence[Int], strides: Sequence[Int], vector_bytes: int
    ) -> None:
        self.name, self.dtype, self.shape, self.strides = name, dtype, tuple(shape), tuple(strides)
        self.start, self.vector_bytes = start, vector_bytes
        self.is_written = False

    def __repr__(self) -> str:
        return f"<{self.name}: {self.dtype} in {len(self.shape)} dimensions>"

    @property
    def is_global(self) -> bool:
        return self.start.type == i64

    def _indices(self, index: Index) -> list[Value]:
        indices = index if isinstance(index, tuple) else (index,)
        if len(indices) != len(self.shape):
            raise TraceError(f"{self.name} has {len(self.shape)} dimensions, but is given {len(indices)} indices")
        if not all(type_of(each) in (i32, i64) for each in indices):
            raise TraceError(f"an index of {self.name} must be an i32 or an i64")
        return [each if isinstance(each, Value) else constant(each, i32) for each in indices]

    def _address(self, indices: Sequence[Value], mask: Value | bool, count: int = 1) -> Value:
        """Of so many elements that start at a multiple of their `count`."""
        address = self.start
        for axis, (index, size, stride) in enumerate(zip(indices, self.shape, self.strides, strict=True)):
            limits = operand(size, i32), operand(count if axis == len(indices) - 1 else 1, i32)
            check = _check(f"dimension {axis} of {self.name}")
            perform(check, operand(index, index.type), *limits, operand(mask, boolean))
            address += index.to(address.type) * (stride * self.dtype.bytes)
        return address

    def _element(self, value: Number) -> Value:
        if isinstance(value, Value) and value.type != self.dtype:
            raise TraceError(f"{self.name} holds {self.dtype}, not {value.type}: convert with .to({self.name}.dtype)")
        return value if isinstance(value, Value) else constant(value, self.dtype)

    def _or_other(self, value: Value, mask: Value | bool, other: Number) -> Value:
        # A load whose mask is false gives zero by itself.
        is_zero = isinstance(other, int) and other == 0
        return value if is_zero or mask is True else select(mask, value, self._element(other))

    def _vectors(self, index: Index, count: int, mask: Value | bool) -> Iterator[tuple[int, Value, Value]]:
        """Cuts a run of elements into the widest accesses that are aligned: each one's length, address and mask."""
        if not isinstance(count, int) or count < 1 or not self.shape:
            raise TraceError(f"a vector needs a dimension to lie along, and a Python number of elements, not {count!r}")
        *outer, column = self._indices(index)
        size = self.dtype.bytes
        length = math.gcd(count, self.vector_bytes // size) if size <= 4 else 1
        for first in range(0, count, length):
            inside = (column + first < constant(self.shape[-1], i32).to(column.type)) & mask
            yield length, self._address([*outer, column + first], inside, count if first == 0 else 1), inside

    def load(self, index: Index, mask: Value | bool = True, other: Number = 0) -> Value:
        """One element. Where the mask is false, nothing is read and the result is `other`."""
        return self._or_other(load(self.dtype, self._address(self._indices(index), mask), mask), mask, other)

    def store(self, index: Index, value: Number, mask: Value | bool = True) -> None:
        self.is_written = True
        store(self._address(self._indices(index), mask), self._element(value), mask)

    def load_vector(self, index: Index, count: int, mask: Value | bool = True, other: Number = 0) -> list[Value]:
        """So many elements along the last dimension, from a multiple of `count`. Those past its end are `other` too."""
        values = []
        for length, address, inside in self._vectors(index, count, mask):
            loaded = load(VECTORS[length * self.dtype.bytes] if length > 1 else self.dtype, address, inside)
            values += [self._or_other(each, inside, other) for each in unpack(loaded, self.dtype)]
        return values

    def store_vector(self, index: Index, values: Sequence[Number], mask: Value | bool = True) -> None:
        """The counterpart of `load_vector`. Values past the end of the last dimension are not stored."""
        self.is_written, elements = True, [self._element(each) for each in values]
        for length, address, inside in self._vectors(index, len(elements), mask):
            store(address, pack([elements.pop(0) for _ in range(length)]), inside)


def array_argument(name: str, type: ArrayType) -> Array:
    """Declares the address, the sizes and the strides of the array that each call passes under this name."""

    def size(axis: int) -> Value:
        return parameter(f"{name}_size_{axis}", lambda arrays: arrays[name].shape[axis])

    def stride(axis: int) -> Value:
        if type.has_unit_stride and axis == type.ndim - 1:
            return constant(1, i64)
        return parameter(f"{name}_stride_{axis}", lambda arrays: arrays[name].strides[axis], i64)

    start, axes = parameter(name, lambda _: Pointer(name), i64), range(type.ndim)
    return Array(name, type.dtype, start, [*map(size, axes)], [*map(stride, axes)], type.vector_bytes)


class SharedArray(Array):
    """A dense array in the block's shared memory, whose last dimension is the fastest."""

    def __init__(self, name: str, dtype: Type, shape: int | Sequence[int]) -> None:
        sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
        if dtype not in SCALARS or not sizes or not all(isinstance(size, int) and size > 0 for size in sizes):
            raise TraceError(f"a shared array needs a type of element and positive Python numbers, not {dtype, shape}")
        strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
        start = shared(name, math.prod(sizes) * dtype.bytes, VECTOR_BYTES)
        super().__init__(name, dtype, start, sizes, strides, math.gcd(VECTOR_BYTES, sizes[-1] * dtype.bytes))

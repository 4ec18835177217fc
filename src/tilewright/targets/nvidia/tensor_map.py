"""Tensor maps: what TMA knows of an array, and which elements one copy moves.

Dimensions run from the fastest to the slowest. CUDA Driver API: "Tensor Map Object Management".
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tilewright.lang import Type
from tilewright.problem import Ints
from tilewright.targets.nvidia.swizzle import SPANS_BYTES

TENSOR_MAP = Type("TensorMap", "struct alignas(64) TensorMap { char opaque[128]; };", object)
# That struct's size and alignment. It is aligned in constant memory, where Hopper's arguments start at this address.
RECORD_BYTES, FIRST_ARGUMENT_ADDRESS = (128, 64), 0x210

ALIGNMENT_BYTES = 16
MAX_RANK = 5
MAX_BOX = 256
MAX_TRAVERSAL_STRIDE = 8
MAX_STRIDE_BYTES = 2**40

# The bits that hold an im2col corner (signed) or a tap's offset (unsigned), by the number of spatial dimensions.
IM2COL_BITS = {1: 16, 2: 8, 3: 5}

Coordinates = NDArray[np.int64]


@dataclass(frozen=True)
class TensorMap:
    """A copy moves a box. In shared memory it is dense, and swizzled by the length of its rows.

    `strides_bytes` leaves out the first dimension, whose elements are adjacent. With `rounds_to_tf32`, fp32
    elements are rounded as they are loaded, where the tensor cores would cut them short.
    """

    operand: str
    itemsize: int
    shape: Ints
    strides_bytes: Ints
    box: Ints
    rounds_to_tf32: bool = field(default=False, kw_only=True)
    offset_bytes: int = field(default=0, kw_only=True)
    address: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        if self.row_bytes not in SPANS_BYTES or max(self.box) > MAX_BOX:
            raise ValueError(f"TMA cannot move a box of {self.box} elements of {self.itemsize} bytes")
        if any(stride % ALIGNMENT_BYTES or not 0 <= stride < MAX_STRIDE_BYTES for stride in self.strides_bytes):
            raise ValueError(f"TMA cannot step through {self.operand} by {self.strides_bytes} bytes")

    @property
    def row_bytes(self) -> int:
        return self.box[0] * self.itemsize

    def at(self, address: int) -> Self:
        return replace(self, address=address + self.offset_bytes)

    def rows(self, start: Ints) -> Coordinates:
        """For each row of the box at `start`, its coordinates in all dimensions but the first."""
        steps = np.unravel_index(np.arange(math.prod(self.box[1:])), self.box[1:], order="F")
        return np.stack(steps, axis=1) + start[1:]


@dataclass(frozen=True)
class Im2colMap(TensorMap):
    """A copy moves `box[0]` channels of `box[1]` pixels, walking over rows and samples as a convolution does.

    In each spatial dimension the walk goes from `lower` to the last index plus `upper`, in steps of `traversal`.
    """

    lower: Ints
    upper: Ints
    traversal: Ints

    def rows(self, start: Ints) -> Coordinates:
        carry = np.arange(self.box[1])
        columns = []
        walks = zip(start[1:-1], self.shape[1:-1], self.lower, self.upper, self.traversal, strict=True)
        for first, size, lower, upper, step in walks:
            positions = (size - 1 + upper - lower) // step + 1
            carry, position = np.divmod(carry + (first - lower) // step, positions)
            columns.append(lower + position * step)
        return np.stack([*columns, start[-1] + carry], axis=1)

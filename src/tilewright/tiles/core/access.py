"""How a tensor lies in global memory, without its sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from tilewright.lang import VECTORS, Int, Type, Value, element_type
from tilewright.problem import VECTOR_BYTES, Tensor
from tilewright.tiles.core.tensor_maps import can_describe


def run_bytes(tensor: Tensor, dimension: int) -> int:
    axes = [*tensor.axes, *tensor.batch]
    length, step = axes.pop(dimension)
    offsets = [length, *(stride for size, stride in axes if size > 1)] if step == 1 else [1]
    return math.gcd(VECTOR_BYTES, tensor.alignment_bytes, *(offset * tensor.itemsize for offset in offsets))


@dataclass(frozen=True)
class Access:
    """How threads best reach an (N, C, ...) tensor: by 16-byte vectors of channels, or else by less, with neighbouring
    lanes along the channels or along the rows."""

    type: Type
    along: Literal["vectors", "channels", "rows"]
    suits_tma: bool
    # Aligned runs of so many bytes are adjacent: along one group's channels, along all channels, and along the rows.
    vector_bytes: int
    channel_run_bytes: int
    row_run_bytes: int
    block: int | None
    # How many axes dimension 0 runs through, if it is not evenly spaced.
    row_axes: int
    rank: int
    batch_axes: int

    @classmethod
    def of(cls, tensor: Tensor, group_channels: int = 0, **rest: Any) -> Self:
        """If the channels are in groups, tiles start at multiples of `group_channels`. `rest` is a subclass's own."""
        type, plain, block = element_type(tensor.dtype), tensor.unblocked(), tensor.block[0] if tensor.block else None
        (channels, channel_stride), others = plain.axes[1], (plain.axes[0], *plain.axes[2:])
        channel_run_bytes = math.gcd(run_bytes(plain, 1), tensor.shape[1] * type.bytes)
        vector_bytes = math.gcd(channel_run_bytes, group_channels * type.bytes)
        nearest = channels > 1 and all(abs(channel_stride) <= abs(stride) for size, stride in others if size > 1)
        return cls(
            type,
            "vectors" if vector_bytes == VECTOR_BYTES else "channels" if nearest or block else "rows",
            can_describe(tensor) and group_channels % (block or VECTOR_BYTES // type.bytes) == 0,
            vector_bytes,
            channel_run_bytes,
            run_bytes(plain, len(plain.shape) - 1),
            block,
            len(tensor.rows),
            len(tensor.shape) - 2,
            len(tensor.batch),
            **rest,
        )

    def vector(self, most: int = VECTOR_BYTES) -> Type:
        """The widest type in which whole runs of `most` channels can move."""
        size_bytes = math.gcd(self.vector_bytes, most * self.type.bytes)
        return self.type if size_bytes == self.type.bytes else VECTORS[size_bytes]

    def map_coordinates(self, channel: Value, others: Sequence[Int]) -> list[Int]:
        """In a tensor map, where blocks of channels come last."""
        return [channel % self.block, *others, channel // self.block] if self.block else [channel, *others]

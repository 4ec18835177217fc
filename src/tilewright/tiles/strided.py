"""A tensor in global memory as threads address it, and loading it 16 bytes at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from tilewright.lang import Type, Value, i64, load, pack, parameter, pointer, u32x4, unpack
from tilewright.problem import VECTOR_BYTES, Problem, Tensor
from tilewright.tiles.form import Access


class Strided:
    """Strides are in bytes and pointer-wide, so no size is a special case. The spatial ones come fastest first."""

    def __init__(self, name: str, tensor: Callable[[Problem], Tensor], rank: int, batch_axes: int = 0) -> None:
        def stride(label: str, index: int) -> Value:
            def value(problem: Problem) -> int:
                described = tensor(problem)
                return (described.axes + described.batch)[index][1] * described.itemsize

            return parameter(f"{name}_{label}_bytes", value, i64)

        self._start = pointer(name, lambda problem: tensor(problem).name)
        self.row, self.channel = stride("row", 0), stride("channel", 1)
        self.spatial = [stride("whd"[axis], rank + 1 - axis) for axis in range(rank)]
        self._batch = [stride("batch", rank + 2 + axis) for axis in range(batch_axes)]

    def start(self, batch: Sequence[Value] = ()) -> Value:
        return sum((at.to(i64) * stride for at, stride in zip(batch, self._batch, strict=False)), self._start)

    def moved(self, address: Value, position: Sequence[Value]) -> Value:
        return sum((at.to(i64) * stride for at, stride in zip(position, self.spatial, strict=True)), address)

    def at_channel(self, address: Value, channel: Value) -> Value:
        return address + channel.to(i64) * self.channel


def chunk_channels(type: Type) -> int:
    return VECTOR_BYTES // type.bytes


def load_chunk(
    access: Access,
    type: Type,
    address: Value,
    channel_bytes: Value,
    wanted: Value | bool,
    remaining: Value | None,
    load_element: Callable[[Type, Value, Value | bool], Value] = load,
) -> list[Value]:
    """Starts loading the channels that will fill 16 bytes as `type`: one vector, or each alone.

    If `remaining` is given, only that many channels exist. Those not loaded are zeros.
    """

    def exists(index: int) -> Value | bool:
        return wanted if remaining is None else (remaining > index) & wanted

    if access.along == "vectors" and access.type == type:
        return [load(u32x4, address, exists(0))]
    # Stepping the address leaves the compiler no multiples of the stride to keep in registers.
    addresses = itertools.accumulate([channel_bytes] * (chunk_channels(type) - 1), initial=address)
    return [load_element(access.type, each, exists(index)) for index, each in enumerate(addresses)]


def finish_chunk(loaded: Sequence[Value], type: Type, prepare: Callable[[Value], Value] | None) -> Value:
    """The 16 bytes. This waits for the loads, so other work should come between the two."""
    if loaded[0].type == u32x4 and prepare is None:
        return loaded[0]
    values = unpack(loaded[0], type) if loaded[0].type == u32x4 else loaded
    return pack([prepare(value.to(type)) if prepare else value.to(type) for value in values])

"""A tensor in global memory as threads address it, and loading it 16 bytes at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter

from tilewright.lang import Int, Type, Value, constant, i64, load, pack, parameter, pointer, u32, u32x4, unpack
from tilewright.problem import VECTOR_BYTES, Problem
from tilewright.tiles.core.access import Access
from tilewright.tiles.core.divide import Divisor, unravel
from tilewright.tiles.core.spec import WeightSpec


class Strided:
    """Strides are in bytes and pointer-wide, so no size is a special case. The spatial ones come fastest first."""

    def __init__(self, field: str, access: Access) -> None:
        """`field` is the problem's, such as "input" or "unsummed.weight"."""
        tensor, name, rank = attrgetter(field), field.replace(".", "_"), access.rank

        def stride(label: str, index: int) -> Value:
            def value(problem: Problem) -> int:
                described = tensor(problem).unblocked()
                return (described.axes + described.batch)[index][1] * described.itemsize

            return parameter(f"{name}_{label}_bytes", value, i64)

        self.access, self._start = access, pointer(name, lambda problem: tensor(problem).name)
        self.row, self.channel = stride("row", 0), stride("channel", 1)
        self.spatial = [stride("whd"[axis], rank + 1 - axis) for axis in range(rank)]
        self._batch = [stride("batch", rank + 2 + axis) for axis in range(access.batch_axes)]
        if access.block:
            self.block = stride("block", -1)

    @classmethod
    def weight(cls, spec: WeightSpec) -> Strided:
        weight = cls("weight", spec)
        if spec.flipped:
            weight._start = weight.moved(weight._start, [constant(count - 1, i64) for count in spec.stored_taps[::-1]])
            weight.spatial = [-stride for stride in weight.spatial]
        return weight

    def start(self, batch: Sequence[Value] = ()) -> Value:
        return sum((at.to(i64) * stride for at, stride in zip(batch, self._batch, strict=False)), self._start)

    def moved(self, address: Value, position: Sequence[Value]) -> Value:
        return sum((at.to(i64) * stride for at, stride in zip(position, self.spatial, strict=True)), address)

    def at_row(self, row: Value, batch: Sequence[Value] = ()) -> Value:
        """Where a sample, or a filter, begins."""
        return self.start(batch) + row.to(i64) * self.row

    def pixel(self, batch: Sequence[Value], sample: Value, position: Sequence[Value]) -> Value:
        return self.moved(self.at_row(sample, batch), position)

    def at_channel(self, address: Value, channel: Value) -> Value:
        if block := self.access.block:
            address, channel = address + (channel // block).to(i64) * self.block, channel % block
        return address + channel.to(i64) * self.channel

    def walk(self, address: Value, channel: Int, width: int) -> Iterator[Value]:
        """The addresses of a channel, and of those after it in steps of `width`. A Python number must be 0."""
        if self.access.block:
            assert isinstance(channel, Value)
            return (self.at_channel(address, channel + offset) for offset in itertools.count(0, width))
        # Stepping the address leaves the compiler no multiples of the stride to keep in registers.
        first = self.at_channel(address, channel) if isinstance(channel, Value) else address
        return itertools.accumulate(itertools.repeat(self.channel * width), initial=first)


def nested_row_bytes(field: str, axes: int, row: Value) -> Value:
    """The offset of a row of a problem's `field`, such as "epilogue.bias", whose rows run through so many axes."""
    tensor, name = attrgetter(field), field.rpartition(".")[-1]

    def size(axis: int) -> Divisor:
        return Divisor.declare(f"{name}_rows", lambda problem: tensor(problem).rows[axis][0], row.type)

    def stride(axis: int) -> Value:
        return parameter(f"{name}_rows_bytes", lambda p: tensor(p).rows[axis][1] * tensor(p).itemsize, i64)

    digits = unravel(row, [size(axis) for axis in range(axes - 1)])
    return sum((digit.to(i64) * stride(axis) for axis, digit in enumerate(digits)), constant(0, i64))


def stored_tap(weight: WeightSpec, filter: Value, tap: Value) -> tuple[Value, Value]:
    """Where an interleaved filter's tap lies in the stored row, if it does. Both count from the last."""
    interleaving, stored_taps = weight.interleaving, weight.stored_taps
    assert interleaving is not None
    phases, (*_, count) = interleaving.phases, interleaving.taps(stored_taps)
    at = tap * phases - filter % phases + (stored_taps[-1] - 1 + interleaving.lead - (count - 1) * phases)
    return at, (at >= 0) & (at < stored_taps[-1])


def chunk_channels(type: Type) -> int:
    return VECTOR_BYTES // type.bytes


def load_unit(access: Access, type: Type) -> Type:
    """What one load brings of a chunk that is wanted as `type`: all of it, a word, or one channel."""
    if access.type != type or access.along == "rows":
        return access.type
    return u32x4 if access.along == "vectors" else u32 if type.bytes < 4 <= access.vector_bytes else type


def load_chunks(
    tensor: Strided,
    type: Type,
    address: Value,
    channel: Int,
    count: int,
    wanted: Value | bool,
    remaining: Value | None,
    load_one: Callable[[Type, Value, Value | bool], Value] = load,
) -> list[list[Value]]:
    """Starts loading, from `channel` on, what will fill `count` times 16 bytes as `type`.

    If `remaining` is given, only that many channels exist. Those not loaded are zeros.
    """
    unit, size = load_unit(tensor.access, type), chunk_channels(type)
    width = unit.bytes // tensor.access.type.bytes
    addresses = tensor.walk(address, channel, width)

    def load_at(index: int) -> Value:
        exists = wanted if remaining is None else (remaining > index) & wanted
        return (load if unit == u32x4 else load_one)(unit, next(addresses), exists)

    return [[load_at(first + index) for index in range(0, size, width)] for first in range(0, count * size, size)]


def finish_chunk(loaded: Sequence[Value], type: Type, prepare: Callable[[Value], Value] | None) -> Value:
    """The 16 bytes. This waits for the loads, so other work should come between the two."""
    if loaded[0].type in (u32, u32x4) and prepare is None:
        return pack(loaded)
    values = unpack(loaded[0], type) if loaded[0].type == u32x4 else loaded
    return pack([prepare(value.to(type)) if prepare else value.to(type) for value in values])

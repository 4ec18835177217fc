"""The portable loop's operands, each a map from (group, row, place along the sum) to an address and a mask.

The sum runs over taps and, faster, over 16-byte chunks of channels.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Protocol

from tilewright.lang import Int, Type, Value, Variable, constant, i32, i64, parameter, select, u32
from tilewright.problem import Ints, Problem, WgradGemm, ceil_div
from tilewright.tiles.core.divide import Divisor, unravel
from tilewright.tiles.core.input_view import InputView
from tilewright.tiles.core.pixels import Pixel, Pixels
from tilewright.tiles.core.schedule import Tile
from tilewright.tiles.core.spec import InputSpec, WeightSpec, WindowSpec
from tilewright.tiles.core.strided import Strided, chunk_channels

MASK_BITS = 32


def sum_sizes(problem: Problem, type: Type) -> Ints:
    """The digits of an index along the sum, fastest first: the chunk of channels, and then the tap.

    A weight gradient has the chunk of a row of pixels, the rest of their position, and then the sample.
    """
    if isinstance(problem, WgradGemm):
        *outer, width = problem.layer.output_size
        return ceil_div(width, chunk_channels(type)), *outer[::-1], problem.layer.samples
    return ceil_div(problem.weight.shape[1], chunk_channels(type)), *problem.taps[::-1]


class Cursor:
    """A place along the sum, as digits and as a byte offset. Both advance by precomputed steps, with carries."""

    def __init__(self, sizes: Callable[[Problem], Ints], strides: Sequence[Value], start: Value, step: int) -> None:
        def size(problem: Problem, digit: int) -> int:
            return max(sizes(problem)[digit], 1)

        def step_digit(digit: int) -> Value:
            def value(problem: Problem) -> int:
                carried = step // math.prod(size(problem, faster) for faster in range(digit))
                return carried % size(problem, digit) if digit < len(strides) - 1 else carried

            return parameter("step_digit", value, start.type)

        def divisor(digit: int) -> Divisor:
            return Divisor.declare("digit_size", lambda problem: size(problem, digit), start.type)

        self._sizes = [divisor(digit) for digit in range(len(strides) - 1)]
        self._steps = [step_digit(digit) for digit in range(len(strides))]
        self._last_size = parameter(
            "last_digit_size", lambda problem: sizes(problem)[-1] * all(sizes(problem)), start.type
        )
        self.digits = [Variable("digit", digit) for digit in unravel(start, self._sizes)]
        self.offset = Variable("offset", _dot(self.digits, strides))
        self._step_bytes = _dot(self._steps, strides).named("step_bytes")
        self._carry_bytes = [
            (slower - size.value.to(i64) * stride).named("carry_bytes")
            for size, stride, slower in zip(self._sizes, strides, strides[1:], strict=False)
        ]

    def exists(self) -> Value:
        return self.digits[-1] < self._last_size

    def advance(self) -> None:
        offset = self.offset + self._step_bytes
        carry: Int = 0
        for digit, step, size, carry_bytes in zip(
            self.digits, self._steps, self._sizes, self._carry_bytes, strict=False
        ):
            moved = digit + step + carry
            wraps = moved >= size.value
            digit.set(select(wraps, moved - size.value, moved))
            offset, carry = offset + select(wraps, carry_bytes, 0), wraps.to(digit.type)
        self.digits[-1].set(self.digits[-1] + self._steps[-1] + carry)
        self.offset.set(offset)


class PatchCursor:
    """The same for a sum that runs over one step's channels, then over so many `taps`, and then on in the channels."""

    def __init__(self, chunks: Value, chunk_bytes: int, taps: int, chunk: Value, tap: Value, step: int) -> None:
        self._chunks, self._chunk_bytes, self._taps, self._step = chunks, chunk_bytes, taps, step
        self.digits = [Variable("chunk", chunk), Variable("tap", tap)]

    @property
    def offset(self) -> Value:
        chunk, tap = self.digits
        return (tap * self._chunks + chunk).to(u32).to(i64) * self._chunk_bytes

    def exists(self) -> Value:
        return self.digits[0] < self._chunks

    def advance(self) -> None:
        chunk, tap = self.digits
        wraps = tap == self._taps - 1
        chunk.set(select(wraps, chunk + self._step, chunk))
        tap.set(select(wraps, 0, tap + 1))


def _dot(digits: Sequence[Value], strides: Sequence[Value]) -> Value:
    return sum((digit.to(i64) * stride for digit, stride in zip(digits, strides, strict=True)), constant(0, i64))


AnyCursor = Cursor | PatchCursor

# From a cursor, to the address of one row's chunk and whether it is to be read.
Row = Callable[[AnyCursor], tuple[Value, Value | bool]]


class Operand(Protocol):
    """A map from (group, row, place along the sum) to an address and a mask."""

    # What the values become in shared memory.
    type: Type
    channels: Value

    @property
    def tensor(self) -> Strided: ...

    def cursor(self, start: Value, step: int) -> AnyCursor: ...

    def row(self, tile: Tile, index: Value, below: int) -> Row:
        """The row `index + below` of a tile."""

    def channel(self, tile: Tile, cursor: AnyCursor) -> Int:
        """How many channels past a row's address its chunk begins."""


def _chunk_stride(tensor: Strided, type: Type) -> Value:
    """Chunks that lie in blocks are not evenly spaced, and are placed one by one instead."""
    access, channels = tensor.access, 0 if tensor.access.block else chunk_channels(type)
    return constant(channels * access.type.bytes, i64) if access.along == "vectors" else tensor.channel * channels


class Filters:
    """Filters that come in vectors are a matrix, in which each tap follows the one before. Others may lie anyhow."""

    def __init__(self, spec: WeightSpec, type: Type, index_type: Type) -> None:
        self.type, self.tensor = type, Strided.weight(spec)
        self._filters = parameter("filters", lambda problem: problem.filters)
        self.channels = parameter("terms", lambda problem: problem.weight.shape[1], index_type)

    def cursor(self, start: Value, step: int) -> AnyCursor:
        stride = _chunk_stride(self.tensor, self.type)
        if self.tensor.access.along == "vectors":
            return Cursor(lambda problem: (math.prod(sum_sizes(problem, self.type)),), [stride], start, step)
        return Cursor(lambda problem: sum_sizes(problem, self.type), [stride, *self.tensor.spatial], start, step)

    def row(self, tile: Tile, index: Value, below: int) -> Row:
        # A thread's rows then share one pointer, and differ by multiples of an argument.
        filter, pitch = tile.first_filter + index, self.tensor.row
        start = self.tensor.at_row(filter, tile.batch)
        return lambda cursor: (start + cursor.offset + pitch * below, filter < self._filters - below)

    def channel(self, tile: Tile, cursor: AnyCursor) -> Int:
        return 0


class PatchFilters(Filters):
    """A matrix of filters in the order that a patch needs. A tile's steps count patches, of so many `taps` each."""

    def __init__(self, spec: WeightSpec, type: Type, taps: int) -> None:
        super().__init__(spec, type, i32)
        self._patch_taps, self._taps = taps, math.prod(spec.stored_taps)

    def cursor(self, start: Value, step: int) -> PatchCursor:
        chunks = parameter("chunks", lambda problem: sum_sizes(problem, self.type)[0])
        first = start // step * self._patch_taps
        chunk, size_bytes = (
            first // self._taps * step + start % step,
            chunk_channels(self.type) * self.tensor.access.type.bytes,
        )
        return PatchCursor(chunks, size_bytes, self._taps, chunk, first % self._taps, step)


def has_tap_masks(window: WindowSpec) -> bool:
    return window.padding_mode == "zeros" and sum(window.taps) <= MASK_BITS


class Image:
    """What the taps see from each output pixel. With no taps, it is a matrix."""

    def __init__(self, spec: InputSpec, type: Type, pixels: Pixels) -> None:
        self._spec, self.type, self._pixels, self.tensor = spec, type, pixels, InputView(spec)
        self.channels = parameter("channels", lambda problem: problem.channels, spec.window.index_type)
        self._window, self._by_masks = self.tensor.window, has_tap_masks(spec.window)

    def cursor(self, start: Value, step: int) -> Cursor:
        # Without masks the taps are placed row by row, and add nothing to the offset.
        taps = [
            stride * step.to(i64) * int(self._by_masks)
            for stride, step in zip(self.tensor.spatial, self._window.dilation, strict=True)
        ]
        strides = [_chunk_stride(self.tensor, self.type), *taps]
        return Cursor(lambda problem: sum_sizes(problem, self.type), strides, start, step)

    def _sample(self, tile: Tile, pixel: Pixel) -> Value:
        start, first = self.tensor.at_row(pixel.sample, tile.batch), tile.first_channel
        return self.tensor.at_channel(start, first) if isinstance(first, Value) and not self._spec.block else start

    def _matrix_row(self, tile: Tile, index: Value, below: int) -> Row:
        """A thread's rows share one pointer, as those of the filters do."""
        start = self._sample(tile, self._pixels.pixel(tile.pixels, index)) + self.tensor.row * below
        exists = self._pixels.pixel(tile.pixels, index + below).exists
        return lambda cursor: (start + cursor.offset, exists)

    def row(self, tile: Tile, index: Value, below: int) -> Row:
        if not self._spec.rank:
            return self._matrix_row(tile, index, below)
        sample = self._sample(tile, pixel := self._pixels.pixel(tile.pixels, index + below))
        corner = self._window.corner(pixel.position)
        if self._by_masks:
            return self._masked_row(sample, corner, pixel.exists)
        return lambda cursor: self.tensor.seen(sample + cursor.offset, corner, cursor.digits[1:], pixel.exists)

    def channel(self, tile: Tile, cursor: AnyCursor) -> Int:
        blocked = self.tensor.access.block
        return cursor.digits[0].to(i32) * chunk_channels(self.type) + tile.first_channel if blocked else 0

    def _masked_row(self, sample: Value, corner: list[Value], exists: Value) -> Row:
        """One bit for each tap of each dimension says whether it is inside the input."""
        taps, mask = self._spec.window.taps[::-1], constant(0, u32)
        fields = [sum(taps[:axis]) for axis in range(len(taps))]
        for axis, at in enumerate(corner):
            for tap in range(taps[axis]):
                inside = self._window.resolve(axis, at + self._window.dilation[axis] * tap)[1]
                mask |= (exists & inside).to(u32) << fields[axis] + tap
        mask, start = mask.named("tap_mask"), self.tensor.moved(sample, corner).named("corner")

        def locate(cursor: AnyCursor) -> tuple[Value, Value]:
            needed = constant(0, u32)
            for field, tap in zip(fields, cursor.digits[1:], strict=True):
                needed |= (1 << field) << (tap.to(u32) & MASK_BITS - 1)
            return start + cursor.offset, mask & needed == needed

        return locate

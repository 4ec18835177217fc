"""Copies a box of a 16-bit tensor of any strides into dense channels-last scratch, with zeros where the tensor ends.

Tiles:    a run of the box's pixels, by up to 64 channels, for each block.
Memory:   one tile, pixel by pixel. Neighbouring lanes load neighbouring pixels, and store neighbouring channels.
Barriers: one, between the loads and the stores.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from tilewright.kernels.core.plan import Pass, traced
from tilewright.kernels.passes.cost import pass_cost
from tilewright.lang import (
    Launch,
    Value,
    block_index,
    grid,
    i64,
    load,
    parameter,
    pointer,
    shared,
    store,
    sync_block,
    thread_index,
    u32x4,
)
from tilewright.problem import Ints, Tensor, ceil_div, channels_last
from tilewright.targets import Chip
from tilewright.targets.capabilities import follow_previous_kernel
from tilewright.tiles.core.access import Access
from tilewright.tiles.core.box_memory import CHANNELS, COLUMNS, SharedBox
from tilewright.tiles.core.divide import Divisor, unravel
from tilewright.tiles.core.strided import Strided, chunk_channels, finish_chunk, load_chunks

THREADS, MOST_THREAD_CHANNELS = 256, 32
TILE_CHANNELS = (8, 16, 32, 64)


@dataclass(frozen=True)
class Copy:
    """The box has the output's shape, and starts at this index of the input, which may lie outside it."""

    input: Tensor
    output: Tensor
    origin: Ints

    @property
    def pixels(self) -> int:
        return self.output.size // self.output.shape[1]

    @property
    def tile_channels(self) -> int:
        return next((each for each in TILE_CHANNELS if each >= self.output.shape[1]), TILE_CHANNELS[-1])


def to_channels_last(access: Access, channels: int, chip: Chip) -> None:
    type, own_channels = access.type, min(channels, MOST_THREAD_CHANNELS)
    pixels, width = THREADS * own_channels // channels, chunk_channels(type)
    box = SharedBox(type, (channels, pixels), CHANNELS, staggered=COLUMNS)
    source, destination = Strided("input", access), pointer("output", lambda copy: copy.output.name)
    grid(lambda copy: math.prod(map(ceil_div, (copy.pixels, copy.output.shape[1]), (pixels, channels))), THREADS)

    def along(axis: int) -> tuple[Divisor, Value, Value]:
        extent = Divisor.declare("box", lambda copy: copy.output.shape[axis])
        return extent, parameter("origin", lambda c: c.origin[axis]), parameter("size", lambda c: c.input.shape[axis])

    extents, origin, sizes = zip(*map(along, [*range(access.rank + 1, 1, -1), 0]), strict=True)
    box_channels, channel_origin, input_channels = along(1)
    box_pixels = parameter("pixels", lambda copy: copy.pixels)
    channel_tile, pixel_tile = Divisor.declare("tiles", lambda c: ceil_div(c.pixels, pixels)).divmod(block_index())
    tile, thread = shared("tile", box.bytes), thread_index()
    follow_previous_kernel(chip)

    pixel, channel = thread % pixels, thread // pixels * own_channels
    index = [at + start for at, start in zip(unravel(pixel_tile * pixels + pixel, extents[:-1]), origin, strict=True)]
    wanted = pixel_tile * pixels + pixel < box_pixels
    for at, size in zip(index, sizes, strict=True):
        wanted &= (at >= 0) & (at < size)
    first, address = channel_origin + channel_tile * channels + channel, source.pixel((), index[-1], index[:-1])
    loaded = load_chunks(source, type, address, first, own_channels // width, wanted, input_channels - first)
    for number, chunk in enumerate(loaded):
        store(tile + box.offset((channel + number * width, pixel)), finish_chunk(chunk, type, None))
    sync_block()

    for vector in (thread + each for each in range(0, pixels * channels // width, THREADS)):
        pixel, channel = vector // (channels // width), vector % (channels // width) * width
        row, column = pixel_tile * pixels + pixel, channel_tile * channels + channel
        values = load(u32x4, tile + box.offset((channel, pixel)))
        inside = (row < box_pixels) & (column < box_channels.value)
        store(destination + (row * box_channels.value + column).to(i64) * type.bytes, values, inside)


def step(scratch: Tensor, copy_of: Callable[[int], Copy], chip: Chip) -> Pass:
    """`copy_of` takes the number of a chunk."""

    def launch(chunk: int) -> Launch:
        copy = copy_of(chunk)
        structure = Access.of(copy.input), copy.tile_channels, chip
        return traced(to_channels_last, *structure).bind(copy)

    return Pass(pass_cost("to_channels_last", scratch.bytes, chip), launch, scratch)


def copy_for(tensor: Tensor, name: str) -> Tensor:
    return Tensor.dense(name, tensor.dtype, tensor.shape, channels_last(len(tensor.shape)))


def of_samples(tensor: Tensor, copy: Tensor, first: int, chip: Chip) -> Pass:
    """Fills the copy with whole samples, from the `first` on."""
    return step(copy, lambda _: Copy(tensor, copy, (first, *(0 for _ in copy.shape[1:]))), chip)

"""The loader for inputs that TMA cannot read: warps gather a patch from any strides, with the padding mode applied.

A thread takes one place of the patch, and loads all of the step's channels there before it stores any. Neighbouring
lanes take neighbouring places, which in a channels-first tensor are neighbouring addresses.
"""

from __future__ import annotations

import itertools

from tilewright.lang import (
    Value,
    Variable,
    constant,
    i64,
    load,
    loop,
    otherwise,
    parameter,
    select,
    store,
    thread_index,
    when,
)
from tilewright.targets.nvidia.mma import round_to_tf32, tf32
from tilewright.targets.nvidia.threads import LANES
from tilewright.tiles.bands import Bands
from tilewright.tiles.form import Form
from tilewright.tiles.layouts import DepthMajor, chunk_address
from tilewright.tiles.pixels import Pixel
from tilewright.tiles.ring import Stage
from tilewright.tiles.schedule import Tile
from tilewright.tiles.strided import Strided, chunk_channels, finish_chunk, load_chunk
from tilewright.tiles.taps import Tap
from tilewright.tiles.window import Window


class Gatherer:
    """`warp` is this one's index among the `warps` that gather."""

    blocks = 1

    def __init__(self, form: Form, depth: int, places: int, bands: Bands, warp: Value, warps: int) -> None:
        self._form, self._type, self._bands, self._window = form, form.input.type, bands, Window(form)
        self.layout = DepthMajor(places, depth, form.itemsize)
        self._input = Strided("input", lambda problem: problem.input, form.rank)
        self._channels = parameter("channels", lambda problem: problem.channels)
        self._round_places = warps * LANES
        # The warps take 32 places each in rotation, carrying on from patch to patch, so that none has more to do.
        self._next = Variable("next_places", warp * LANES)

    def load(self, stage: Stage, tile: Tile, channel: Value, patch: Tap) -> None:
        bands = self._bands
        end = bands.patch_places + (LANES - 1) & -LANES
        for first in loop(self._next, end, self._round_places, "first_place"):
            index = first + thread_index() % LANES
            place = bands.place(tile.pixels, index)
            with when(index < bands.patch_places):
                if self._form.fold:
                    self._store(stage, index, self._folded_chunks(place, patch))
                else:
                    self._copy_channels(stage, index, place, channel, patch)
            self._next.set(first + self._round_places)
        self._next.set(self._next - end)

    def _address(self, place: Pixel, patch: Tap, within_fold: tuple[int, ...]) -> tuple[Value, Value]:
        window, position, wanted = self._window, [], place.exists
        for axis, at in enumerate(window.corner(place.position)):
            index, inside = window.resolve(axis, at + patch[axis] * window.dilation[axis] + within_fold[axis])
            position.append(index)
            wanted &= inside
        return self._input.moved(self._input.start() + place.sample.to(i64) * self._input.row, position), wanted

    def _copy_channels(self, stage: Stage, index: Value, place: Pixel, channel: Value, patch: Tap) -> None:
        address, wanted = self._address(place, patch, (0,) * len(patch))
        step = self._input.channel
        address += channel.to(i64) * step

        def copy(remaining: Value | None) -> None:
            chunks = [
                load_chunk(
                    self._form.input,
                    self._type,
                    address + step * first,
                    step,
                    True,
                    None if remaining is None else remaining - first,
                )
                for first in range(0, self.layout.depth, chunk_channels(self._type))
            ]
            self._store(stage, index, chunks)

        # Branching once here leaves the usual case with no mask on any of its loads.
        remaining = select(wanted, self._channels - channel, 0)
        with when(remaining >= self.layout.depth):
            copy(None)
        with otherwise():
            with when(wanted):
                copy(remaining)
            with otherwise():
                self._store(stage, index, self._padded([]))

    def _folded_chunks(self, place: Pixel, patch: Tap) -> list[list[Value]]:
        """A thin input's few channels, for each of the taps that are folded into one."""
        form, values = self._form, []
        offsets = [
            range(0, dilation, dilation // taps) for taps, dilation in zip(form.fold, form.dilation, strict=True)
        ]
        for within_fold in itertools.product(*offsets):
            address, wanted = self._address(place, patch, within_fold[::-1])
            values += [
                load(self._type, address + self._input.channel * c, wanted) for c in range(form.thin_channels or 0)
            ]
        return self._padded(values)

    def _padded(self, values: list[Value]) -> list[list[Value]]:
        values, width = (
            values + [constant(0, self._type)] * (self.layout.depth - len(values)),
            chunk_channels(self._type),
        )
        return [values[first : first + width] for first in range(0, len(values), width)]

    def _store(self, stage: Stage, index: Value, chunks: list[list[Value]]) -> None:
        prepare = round_to_tf32 if self._form.product_type == tf32 else None
        row_bytes = self.layout.depth * self.layout.itemsize
        for number, loaded in enumerate(chunks):
            address = chunk_address(stage[self].address, row_bytes, index, number)(0)
            store(address, finish_chunk(loaded, self._type, prepare))

"""The loader for inputs that TMA cannot read: warps gather a patch from any strides, with the padding mode applied.

A thread takes a few places of the patch, and loads all of the step's channels there before it stores any: memory's
latency is the limit, so it keeps as many loads in flight as its registers hold. Neighbouring lanes take neighbouring
places, which in a channels-first tensor are neighbouring addresses.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from tilewright.lang import (
    Int,
    Type,
    Value,
    Variable,
    constant,
    i32,
    loop,
    otherwise,
    pack,
    parameter,
    select,
    store,
    thread_index,
    u32,
    when,
)
from tilewright.problem import Problem
from tilewright.targets.nvidia.halves import same_halves
from tilewright.targets.nvidia.loads import load_with_neighbours
from tilewright.targets.nvidia.mma import round_to_tf32
from tilewright.targets.nvidia.threads import LANES
from tilewright.tiles.core.input_view import InputView
from tilewright.tiles.core.pixels import Pixel
from tilewright.tiles.core.schedule import Tile
from tilewright.tiles.core.smem_layouts import KMajor, chunk_address
from tilewright.tiles.core.spec import InputSpec, spec_of
from tilewright.tiles.core.strided import chunk_channels, finish_chunk, load_chunks, load_unit
from tilewright.tiles.sm90.bands import Bands
from tilewright.tiles.sm90.pipeline import Stage
from tilewright.tiles.sm90.taps import Tap

# A gathering thread's registers for its loops, and for each of its runs besides the loads.
LOOP_REGISTERS, RUN_REGISTERS = 28, 6
MAX_RUNS = 4

# For a run of neighbouring places: the loaded values of each chunk, and whether to store those and not zeros.
Loaded = tuple[list[list[Value]], Value]


def can_load_pairs(problem: Problem) -> bool:
    """Whether the 16-bit inputs come in aligned pairs along the rows. One pair then fills a register."""
    input = problem.input
    even = all(count % 2 == 0 for count in (input.shape[-1], *(stride for size, stride in input.axes[:-1] if size > 1)))
    adjacent = input.strides[-1] == problem.stride[-1] == 1 and problem.padding_mode == "zeros" and not problem.fold
    return (
        input.itemsize == 2
        and input.alignment_bytes >= 4
        and even
        and adjacent
        and spec_of(problem).input.along == "rows"
    )


def loads_per_run(spec: InputSpec, depth: int) -> int:
    if spec.fold:
        return math.prod(spec.fold) * (spec.thin_channels or 0)
    return depth * spec.type.bytes // load_unit(spec, spec.type).bytes


def runs_per_thread(spec: InputSpec, depth: int, run: int, registers: int) -> int:
    each = loads_per_run(spec, depth) * (4 if spec.along == "vectors" and not spec.fold else 1)
    # Packing single elements, or rounding them to TF32, takes registers of its own.
    each += each // 2 if run == 1 and not spec.fold else 0
    return max(min((registers - LOOP_REGISTERS) // (each + RUN_REGISTERS), MAX_RUNS), 1)


class Gatherer:
    """A thread takes `runs` runs of `run` places at a time. `warp` counts among the `warps` that gather."""

    blocks = 1

    def __init__(
        self, spec: InputSpec, is_tf32: bool, layout: KMajor, bands: Bands, run: int, runs: int, warp: Value, warps: int
    ) -> None:
        self._spec, self._type, self._bands, self._input = spec, spec.type, bands, InputView(spec)
        self.layout, self._run, self._warp_places, self._warps = layout, run, runs * run * LANES, warps
        self._prepare = round_to_tf32 if is_tf32 else None
        self._channels = parameter("channels", lambda problem: problem.channels)
        # The warps take their places in rotation, carrying on from patch to patch, so that none has more to do.
        self._next = Variable("next_share", warp)

    def load(self, stage: Stage, tile: Tile, channel: Value, patch: Tap) -> None:
        shares = (self._bands.patch_places + (self._warp_places - 1)) // self._warp_places
        for share in loop(self._next, shares, self._warps, "share"):
            first = share * self._warp_places + thread_index() % LANES * self._run
            if self._spec.fold:
                self._copy(stage, tile, first, lambda place: self._folded_taps(place, patch))
            else:
                # Only the last step's loads need a mask for their channel.
                remaining = self._channels - channel
                load_step = partial(self._step_channels, patch=patch, channel=channel + tile.first_channel)
                with when(remaining >= self.layout.depth):
                    self._copy(stage, tile, first, partial(load_step, remaining=None))
                with otherwise():
                    self._copy(stage, tile, first, partial(load_step, remaining=remaining))
            self._next.set(share + self._warps)
        self._next.set(self._next - shares)

    def _copy(self, stage: Stage, tile: Tile, first: Value, load_run: Callable[[Pixel], Loaded]) -> None:
        loaded = {}
        for below in range(0, self._warp_places, LANES * self._run):
            place, in_patch = self._bands.place(tile.pixels, first + below), first + below < self._bands.patch_places
            loaded[below] = load_run(replace(place, exists=place.exists & in_patch)), in_patch
        row_bytes, zeros = self.layout.depth * self.layout.itemsize, pack([constant(0, u32)] * 4)
        address, sides = partial(chunk_address, stage[self].address, row_bytes), self._sides()
        for below, ((chunks, wanted), in_patch) in loaded.items():
            stores = [(side, *each) for side in sides for each in enumerate(chunks)]
            with when(wanted):
                for side, number, chunk in stores:
                    store(address(first + side, number)(below), self._finish(chunk, side))
            with when(in_patch & ~wanted):
                for side, number, _ in stores:
                    store(address(first + side, number)(below), zeros)

    def _sides(self) -> Sequence[Int]:
        """The order in which a lane stores its run's places. Even places lie in only half of the banks, so of the
        eight lanes that store together, four begin with the odd one."""
        if self._run == 1:
            return [0]
        odd_first = thread_index() >> 2 & 1
        return odd_first, 1 - odd_first

    def _finish(self, chunk: Sequence[Value], side: Int) -> Value:
        if isinstance(side, Value):
            return pack([same_halves(*words, side) for words in zip(chunk[::2], chunk[1::2], strict=True)])
        return finish_chunk(chunk, self._type, self._prepare)

    def _address(self, place: Pixel, patch: Tap, within_fold: tuple[int, ...]) -> tuple[Value, Value]:
        corner = [at + by for at, by in zip(self._input.window.corner(place.position), within_fold, strict=True)]
        return self._input.seen(self._input.at_row(place.sample), corner, patch, place.exists)

    def _step_channels(self, place: Pixel, patch: Tap, channel: Value, remaining: Value | None) -> Loaded:
        address, wanted = self._address(place, patch, (0,) * len(patch))
        # A place in the padding loads the first pixel and drops it, which is cheaper than a mask on every load.
        address, count = select(wanted, address, self._input.start()), self.layout.depth // chunk_channels(self._type)

        def load_run(type: Type, address: Value, mask: Value | bool) -> Value:
            return load_with_neighbours(type if self._run == 1 else u32, address, mask)

        return load_chunks(self._input, self._type, address, channel, count, True, remaining, load_run), wanted

    def _folded_taps(self, place: Pixel, patch: Tap) -> Loaded:
        """A thin input's few channels, for each of the taps that are folded into one."""
        spec, values, width = self._spec, [], chunk_channels(self._type)
        offsets = [
            range(0, dilation, dilation // taps) for taps, dilation in zip(spec.fold, spec.window.dilation, strict=True)
        ]
        for within_fold in itertools.product(*offsets):
            address, wanted = self._address(place, patch, within_fold[::-1])
            for channel in range(spec.thin_channels or 0):
                at = self._input.at_channel(address, constant(channel, i32))
                values.append(load_with_neighbours(self._type, at, wanted))
        values += [constant(0, self._type)] * (self.layout.depth - len(values))
        return [values[first : first + width] for first in range(0, len(values), width)], place.exists

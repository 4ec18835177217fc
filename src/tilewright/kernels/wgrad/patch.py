"""A weight gradient on the tensor cores, from one patch of inputs for all the taps, in any layout.

Each product has 16 channels of one tap, or 8 of two taps, against 8 filters, and sums over 16 pixels. Narrow groups are
taken a cell at a time, as if they were one group, and what lies off the diagonal is dropped. A bias's gradient
takes one more product for each 8 filters, with ones in place of the inputs.

Tiles:    some channels by some filters for each block, with all their taps. Each warp has a rectangle of those, and
          streams down the patch: each row that it fetches serves every row of the filter.
Memory:   a box of the output's gradient, and its patch of inputs, pixel by pixel.
Barriers: one after the copies, and one before the next box's.
"""

from __future__ import annotations

import itertools
from dataclasses import replace
from functools import cache

from tilewright.kernels.core.algorithm import algorithm
from tilewright.kernels.proposers.wgrad import WgradInChunks
from tilewright.kernels.wgrad import common
from tilewright.kernels.wgrad.patch_configs import DEPTH, Config, Geometry, cell_of, configs, weight_tiles, work
from tilewright.lang import (
    Int,
    Registers,
    Value,
    about,
    block_index,
    constant,
    f32,
    loop,
    minimum,
    pack,
    parameter,
    thread_index,
    u32,
    unpack,
    warp_index,
)
from tilewright.problem import layer_of
from tilewright.targets import Chip
from tilewright.targets.capabilities import follow_previous_kernel
from tilewright.targets.nvidia import mma, stmatrix
from tilewright.targets.nvidia.mma import SQUARE
from tilewright.tiles.core.box_memory import CHANNELS
from tilewright.tiles.core.divide import Divisor, unravel
from tilewright.tiles.core.promotion import clear
from tilewright.tiles.core.thread_map import digits
from tilewright.tiles.direct.box_sums import BoxSums, WgradSpec
from tilewright.tiles.direct.boxes import sweeps, three_sweeps


class WarpSums:
    """A warp's sums, by their first (channel, tap column, tap row, tap slice, filter), and any bias's by filter."""

    def __init__(self, spec: WgradSpec, config: Config, geometry: Geometry, chip: Chip) -> None:
        self._config, self._geometry, self._chip = config, geometry, chip
        self._sweeps = across, down, deep = three_sweeps(spec.layer.window)
        # From a product's first 8 rows to its others, in channels and in tap columns.
        self._second = (0, 1) if config.warp_channels == SQUARE else (SQUARE, 0)
        self._operands = list(
            itertools.product(range(0, config.warp_channels, DEPTH), range(0, across.taps, 1 + self._second[1]))
        )
        rest = itertools.product(range(down.taps), range(deep.taps), range(0, config.warp_filters, SQUARE))
        self._sums = {(*a, *b): Registers("sums", f32, 4) for b in rest for a in self._operands}
        bias_filters = range(0, config.warp_filters, SQUARE) if spec.sums_bias else ()
        self._bias_sums = {filter: Registers("bias_sums", f32, 4) for filter in bias_filters}
        clear([*self._sums.values(), *self._bias_sums.values()])
        self._lane = thread_index() % chip.lanes

    def add_strip(self, inputs_at: Value, gradients_at: Value) -> None:
        """Adds 16 pixels of each row. The addresses are those of the warp's first channel and filter there."""
        (across, down, deep), rows, second = self._sweeps, self._geometry.rows, self._second
        patch, box = (factor.memory for factor in self._geometry.factors)
        line, odd, late = self._lane % SQUARE, self._lane // SQUARE % 2, self._lane // DEPTH
        half_columns, half_rows = (0, rows) if self._geometry.stacked else (SQUARE, 0)
        inputs_at += patch.offset((0, (line + late * half_columns) * across.spacing, late * half_rows * down.spacing))
        # The tap that rounds an odd row of them off repeats the last.
        paired_at, single_at = (
            patch.around(inputs_at, (each * second[0], self._config.lead + each * second[1])) for each in (odd, 0)
        )
        gradients_at += box.offset((0, odd * half_columns, odd * half_rows + late * (rows > 1)))
        gradients_at += box.offset((0, line) if box.along == CHANNELS else (line,))
        fetch = stmatrix.load_transposed if box.along == CHANNELS else mma.load_matrices

        @cache
        def two_rows(filter: int, first: int) -> list[Value]:
            return unpack(fetch(gradients_at + box.offset((filter, 0, first))), u32)

        for input_row, tap_slice, (channel, column) in itertools.product(
            range(down.span(rows)), range(deep.taps), self._operands
        ):
            address = paired_at if column + second[1] < across.taps else single_at
            inputs = unpack(stmatrix.load_transposed(address((channel, column, input_row, tap_slice))), u32)
            for row, filter in itertools.product(range(rows), range(0, self._config.warp_filters, SQUARE)):
                place = channel, column, input_row - row * down.spacing, tap_slice
                if sums := self._sums.get((*place, filter)):
                    gradients = two_rows(filter, row & -2)[row % 2 * 2 :][:2]
                    mma.multiply_words(patch.type, self._chip.generation, sums, inputs, gradients)
                    if self._bias_sums and not any(place):
                        ones = [unpack(pack([constant(1, patch.type)] * 2), u32)[0]] * len(inputs)
                        mma.multiply_words(patch.type, self._chip.generation, self._bias_sums[filter], ones, gradients)

    def store(self, summing: BoxSums, first_channel: Value, first_filter: Value, filter_stop: Value) -> None:
        (across, down, _), (lane_channel, lane_filter) = self._sweeps, mma.lane_origin(self._lane)

        def locate(filter: Int, channel: Int, tap: Int) -> tuple[Value, Value]:
            own = first_filter + lane_filter + filter
            within = summing.within_group(own, first_channel + lane_channel + channel)
            return summing.locate(own, within, tap), (own < filter_stop) & (within >= 0) & (within < summing.channels)

        registers = {}
        for (channel, column, row, tap_slice, filter), sums in self._sums.items():
            for half, each in itertools.product(range(2), range(2)):
                if (tap := column + half * self._second[1]) < across.taps:
                    number = (tap_slice * down.taps + row) * across.taps + tap
                    registers[filter + each, channel + half * self._second[0], number] = sums, 2 * half + each
        summing.store({place: sums[index] for place, (sums, index) in sorted(registers.items())}, locate)

    def store_bias(self, summing: BoxSums, has_first_channel: Value, first_filter: Value, filter_stop: Value) -> None:
        """All rows of the products with ones are equal, and so are those of all warps with the same filters."""
        lane_channel, lane_filter = mma.lane_origin(self._lane)
        first, stores = first_filter + lane_filter, has_first_channel & (lane_channel == 0)
        each_sum = ((first + at + each, sums[each]) for at, sums in self._bias_sums.items() for each in range(2))
        summing.store_bias((filter, stores & (filter < filter_stop), total) for filter, total in each_sum)


@algorithm(
    configs,
    work,
    replace(common.WGRAD, bias_parts=lambda problem, config: 1),
    WgradInChunks(common.WGRAD),
    spec=WgradSpec.of,
)
def patch_gradient(spec: WgradSpec, config: Config, chip: Chip) -> None:
    geometry, across = Geometry(spec.layer, config, chip, spec.sums_bias), sweeps(spec.layer.window)[0]
    patch, box = (factor.memory for factor in geometry.factors)
    geometry.launch()

    def tile_count(axis: int) -> Divisor:
        return Divisor.declare("weight_tiles", lambda layer: weight_tiles(layer, config)[axis])

    with about(layer_of):
        channel_tile, filter_tile, cell_tile, split = unravel(block_index(), [tile_count(axis) for axis in range(3)])
        cell_channels = parameter("cell_channels", lambda layer: cell_of(layer)[0])
        cell_filters = parameter("cell_filters", lambda layer: cell_of(layer)[1])
    first_cell = cell_tile * config.cells
    first_channel = first_cell * cell_channels + channel_tile * config.channels
    first_filter = first_cell * cell_filters + filter_tile * config.filters

    along_channels, along_filters, cell = digits(warp_index().named("warp"), geometry.warps)
    channel = cell * config.channels + along_channels * config.warp_channels
    filter = cell * config.filters + along_filters * config.warp_filters
    summing = BoxSums(spec, config, geometry.factors, split, chip)
    filter_stop = minimum((first_cell + cell + 1) * cell_filters, summing.filters)
    follow_previous_kernel(chip)

    for _ in summing.rounds():
        sums = WarpSums(spec, config, geometry, chip)
        for _ in summing.boxes([first_channel, first_filter]):
            for column in loop(0, config.columns, DEPTH, "column"):
                inputs_at = summing.addresses[0] + patch.offset((channel, column * across.spacing))
                sums.add_strip(inputs_at, summing.addresses[1] + box.offset((filter, column)))
        sums.store(summing, first_channel + channel, first_filter + filter, filter_stop)
        if spec.sums_bias:
            sums.store_bias(summing, channel_tile + along_channels == 0, first_filter + filter, filter_stop)

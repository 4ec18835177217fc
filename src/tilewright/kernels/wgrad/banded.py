"""A large depthwise filter's gradient on the tensor cores, in two dimensions with stride 1.

It is kernels/direct/banded.py with the taps and the outputs exchanged: a row of the output's gradient is the banded
matrix, whose entry (i, s) is the gradient that reaches input column i through tap s. Multiplied by the input's rows
from that one down, it adds to every tap at once.

Tiles:    a few filters for each block, and one for each warp. Boxes cut the output's rows and the input's columns.
Memory:   the inputs with their halo above and below, and the gradients with theirs left and right, plane by plane.
Barriers: one after the copies, and one before the next box's.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial

from tilewright.kernels.core.algorithm import Unsuitable, algorithm
from tilewright.kernels.direct import common as direct
from tilewright.kernels.direct.banded import LEAST_TAPS, MOST_SIDE_TAPS, has_nonfinite_entry
from tilewright.kernels.direct.cost import BoxWork
from tilewright.kernels.wgrad import common
from tilewright.lang import (
    Int,
    Registers,
    Value,
    f32,
    load,
    loop,
    minimum,
    pack,
    select,
    thread_index,
    warp_index,
)
from tilewright.problem import Problem, WeightGradient, round_up
from tilewright.targets import Chip
from tilewright.targets.capabilities import follow_previous_kernel, warp_instruction
from tilewright.targets.nvidia.mma import SIDE, SQUARE
from tilewright.tiles.core.box_memory import COLUMNS, ROWS
from tilewright.tiles.core.promotion import clear
from tilewright.tiles.core.spec import PROMOTION_TERMS, InputSpec, KernelSpec, spec_of
from tilewright.tiles.direct.box_loaders import column_run
from tilewright.tiles.direct.box_sums import BoxSums, Factor, WgradSpec, gradient_spec
from tilewright.tiles.direct.boxes import BoxTiling


@dataclass(frozen=True)
class Config(BoxTiling):
    # The gradients' columns before those that the last tap needs. They serve the taps that round the filter off.
    lead: int


def _inputs(problem: WeightGradient) -> Problem:
    layer = problem.layer
    output = replace(layer.output, shape=(*layer.output.shape[:3], layer.input_size[1]))
    return replace(layer, output=output, padding=(layer.padding[0], (0, 0)))


def _gradients(problem: WeightGradient) -> Problem:
    layer = problem.layer
    return replace(layer, input=layer.output, padding=((0, 0), (layer.reach[1] - layer.padding_before[1], 0)))


class Geometry(common.Geometry):
    """The patches, the threads and the registers that follow from a config."""

    def __init__(self, layer: KernelSpec, config: Config, chip: Chip) -> None:
        (tap_rows, taps), sizes = layer.window.taps, config.sizes(layer.window)
        self.threads = config.filters * chip.lanes
        factor = partial(Factor, sizes=sizes, threads=self.threads, along=COLUMNS, staggered=ROWS)
        inputs = InputSpec.through(layer.input, replace(layer.window, taps=(tap_rows, 1)))
        self.factors = [
            factor(inputs, _inputs, repeats=layer.multiplier),
            factor(gradient_spec(layer, (1, taps)), _gradients, lead=config.lead),
        ]
        self.rows, self.columns = range(0, tap_rows, SIDE), range(0, taps, SIDE)
        self.sums = len(self.rows) * len(self.columns) * SIDE * SIDE // chip.lanes
        self.fit(config, self.sums + 80, chip)


def configs(problem: WeightGradient, chip: Chip) -> Iterator[Config]:
    layer, spec = common.check_supported(problem)
    direct.check_product_types(spec, chip)
    if layer.channels != 1 or layer.stride != (1, 1) or layer.dilation != (1, 1) or layer.padding_mode != "zeros":
        raise Unsuitable("it takes only 2-D depthwise layers with zero padding, and no stride or dilation")
    if not spec.group or layer.terms < LEAST_TAPS or max(layer.taps) > MOST_SIDE_TAPS:
        raise Unsuitable(f"it takes groups with {LEAST_TAPS} taps or more, up to {MOST_SIDE_TAPS} a side")
    if max(layer.padding[1]) > layer.reach[1]:
        raise Unsuitable("it never reads the gradients of outputs that see only padding")
    sides = (
        direct.least_wasteful((16, 32, 48, 64), layer.input_size[1]),
        direct.least_wasteful((7, 14, 16, 28, 32), layer.output_size[0]),
    )
    possible = common.can_promote(problem, PROMOTION_TERMS)
    for filters, columns, rows in itertools.product((4, 8, 16), *sides) if possible else ():
        before, run = _gradients(problem).padding_before[1], column_run(gradient_spec(spec), columns)
        config = Config(filters, columns, rows, round_up(before + -layer.taps[1] % SIDE, run) - before)
        if Geometry(spec, config, chip).blocks_per_sm:
            yield config


def work(problem: WeightGradient, config: Config, chip: Chip) -> BoxWork:
    geometry = Geometry(spec_of(problem.layer), config, chip)
    fetches, squares = len(geometry.rows) * config.columns // SIDE, (config.columns + geometry.columns.stop) // SQUARE
    arithmetic, reads = config.rows * (squares + 6), config.rows * (4 * fetches + 2 * squares)
    return geometry.work(problem, chip, arithmetic, reads, products=config.rows * fetches * len(geometry.columns))


@algorithm(configs, work, common.WGRAD, spec=WgradSpec.of)
def banded_gradient(spec: WgradSpec, config: Config, chip: Chip) -> None:
    geometry, instruction = Geometry(spec.layer, config, chip), warp_instruction(chip, spec.layer.product.types)
    (tap_rows, taps), (patch, table) = spec.layer.window.taps, (factor.memory for factor in geometry.factors)
    geometry.launch()
    split, tile = geometry.split_and_tile()
    summing = BoxSums(spec, config, geometry.factors, split, chip)

    filter, lane = warp_index().named("filter"), thread_index() % chip.lanes
    (lane_row, lane_column), (source_row, source_chunk) = instruction.lane_origin(lane), instruction.a_source(lane)
    # The rows that round the filter off repeat its last.
    inputs_at = {
        row: summing.addresses[0]
        + patch.offset((filter, source_chunk * SQUARE, minimum(source_row + row, tap_rows - 1)))
        for row in geometry.rows
    }
    diagonal_at = summing.addresses[1] + table.offset((filter, lane_column - lane_row + config.lead + taps - 1))
    corners = itertools.product(geometry.columns, geometry.rows)
    sums = {corner: Registers("sums", f32, instruction.registers) for corner in corners}
    follow_previous_kernel(chip)

    def add_row(output_row: Value) -> None:
        @cache
        def square(diagonal: int) -> Value:
            places = (diagonal_at + table.offset((0, diagonal + each, output_row)) for each in range(2))
            return pack([load(table.type, place) for place in places])

        for column, row in itertools.product(range(0, config.columns, SIDE), geometry.rows):
            inputs = instruction.fetch(inputs_at[row] + patch.offset((0, column, output_row)))
            for tap in geometry.columns:
                matrix = [square(column + down - tap - across) for across in (0, SQUARE) for down in (0, SQUARE)]
                instruction.multiply(sums[tap, row], inputs, pack(matrix))

    def weights() -> Iterator[tuple[tuple[int, int], Value]]:
        for ((tap, row), registers), index in itertools.product(sums.items(), range(instruction.registers)):
            down, across = instruction.register_offset(index)
            yield (tap + across, row + down), registers[index]

    def locate(tap: Int, row: Int) -> tuple[Value, Value]:
        own, own_row, own_tap = tile * config.filters + filter, lane_row + row, lane_column + tap
        wanted = (own < summing.filters) & (own_row < tap_rows) & (own_tap < taps)
        return summing.locate(own, 0, own_row * taps + own_tap), wanted

    for _ in summing.rounds():
        clear(list(sums.values()))
        for _ in summing.boxes([tile * config.filters] * 2):
            for output_row in loop(0, config.rows, name="row"):
                add_row(output_row)
        spoiled = has_nonfinite_entry(sums, instruction)
        # The patch has no padding at its sides. A sum that is NaN gets recomputed, here or when the parts are added.
        summing.store({place: select(spoiled, math.nan, total) for place, total in weights()}, locate)

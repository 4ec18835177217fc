"""A depthwise layer's weight gradient by plain FMA, in one to three dimensions, for any type.

Tiles:    a few filters for each block. A thread sums one row of one filter, sliding along a few outputs at a time.
Memory:   a box of the output's gradient, and its patch of inputs, both pixel by pixel.
Barriers: one after the copies, and one before the next box's.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from tilewright.kernels.core.algorithm import Unsuitable, algorithm
from tilewright.kernels.direct import common as direct
from tilewright.kernels.direct.cost import BoxWork
from tilewright.kernels.wgrad import common
from tilewright.lang import Int, Value, Variable, f32, load, loop, minimum, multiply_add, thread_index
from tilewright.problem import WeightGradient, layer_of, round_up
from tilewright.targets import Chip
from tilewright.targets.capabilities import follow_previous_kernel
from tilewright.tiles.core.box_memory import CHANNELS, COLUMNS, SharedBox
from tilewright.tiles.core.spec import IEEE_PROMOTION_TERMS, KernelSpec, spec_of
from tilewright.tiles.core.thread_map import digits
from tilewright.tiles.direct.box_loaders import input_lead
from tilewright.tiles.direct.box_sums import BoxSums, Factor, WgradSpec, gradient_spec, gradient_view
from tilewright.tiles.direct.boxes import BoxTiling, sweeps

# The outputs that a thread holds at once.
RUN = 8
MOST_THREADS = 512


@dataclass(frozen=True)
class Config(BoxTiling):
    lead: int


class Geometry(common.Geometry):
    """The patches, the threads and the registers that follow from a config."""

    def __init__(self, layer: KernelSpec, config: Config, chip: Chip) -> None:
        self.across, self.workers = sweeps(layer.window)[0], (config.filters, *layer.window.taps[-2::-1])
        self.threads, sizes = round_up(math.prod(self.workers), chip.lanes), config.sizes(layer.window)
        factor = partial(Factor, sizes=sizes, threads=self.threads, along=CHANNELS, staggered=COLUMNS)
        self.factors = [
            factor(layer.input, layer_of, lead=config.lead, repeats=layer.multiplier),
            factor(gradient_spec(layer), gradient_view),
        ]
        self.sums = self.across.taps
        self.fit(config, self.sums + self.across.span(RUN) + 80, chip)


def configs(problem: WeightGradient, chip: Chip) -> Iterator[Config]:
    layer, spec = common.check_supported(problem)
    if layer.channels != 1 or not spec.group:
        raise Unsuitable("it takes only depthwise layers")
    width, height, *_ = *direct.extents(layer), 1
    sides = (
        direct.least_wasteful((4, 8, 16, 32, 64, 128), layer.filters, slack=1.35),
        direct.least_wasteful((8, 16, 32, 64), width),
        direct.least_wasteful((1, 4, 7, 8), height),
    )
    for filters, columns, rows in (
        itertools.product(*sides) if common.can_promote(problem, IEEE_PROMOTION_TERMS) else ()
    ):
        config = Config(filters, columns, rows, input_lead(layer, columns))
        if filters * math.prod(layer.taps[:-1]) <= MOST_THREADS and Geometry(spec, config, chip).blocks_per_sm:
            yield config


def work(problem: WeightGradient, config: Config, chip: Chip) -> BoxWork:
    geometry, outputs = Geometry(spec_of(problem.layer), config, chip), config.columns * config.rows
    reads = outputs * (1 + geometry.across.span(RUN) / RUN)
    return geometry.work(problem, chip, outputs * geometry.sums + reads, reads, products=0)


def _read(patch: SharedBox, first: Value, count: int) -> list[Value]:
    return [load(patch.type, first + patch.offset((0, column))).to(f32) for column in range(count)]


@algorithm(configs, work, common.WGRAD, spec=partial(WgradSpec.of, period=IEEE_PROMOTION_TERMS))
def depthwise_gradient(spec: WgradSpec, config: Config, chip: Chip) -> None:
    geometry = Geometry(spec.layer, config, chip)
    across, (patch, box) = geometry.across, (factor.memory for factor in geometry.factors)
    geometry.launch()
    split, tile = geometry.split_and_tile()
    summing = BoxSums(spec, config, geometry.factors, split, chip)

    # The threads that round the last warp off repeat the work of the last one before them.
    workers, thread = math.prod(geometry.workers), thread_index()
    filter, *tap_row = digits(minimum(thread, workers - 1), geometry.workers)
    inputs_at = summing.addresses[0] + patch.offset((filter, config.lead, *tap_row))
    gradients_at = summing.addresses[1] + box.offset((filter,))
    down = sweeps(spec.layer.window)[1].spacing if tap_row else 0
    own, first_tap = tile * config.filters + filter, thread // config.filters * across.taps
    follow_previous_kernel(chip)

    def locate(tap: Int) -> tuple[Value, Value]:
        return summing.locate(own, 0, first_tap + tap), (own < summing.filters) & (thread < workers)

    for _ in summing.rounds():
        sums = [Variable("sum", 0.0) for _ in range(across.taps)]
        for _ in summing.boxes([tile * config.filters] * 2):
            for row in loop(0, config.rows, name="row"):
                for column in loop(0, config.columns, RUN, "column"):
                    corner = patch.offset((0, column * across.spacing, row * down))
                    inputs = _read(patch, inputs_at + corner, across.span(RUN))
                    for index, gradient in enumerate(_read(box, gradients_at + box.offset((0, column, row)), RUN)):
                        for total, seen in zip(sums, inputs[index * across.spacing :], strict=False):
                            total.set(multiply_add(seen, gradient, total))
        summing.store({(tap,): total for tap, total in enumerate(sums)}, locate)

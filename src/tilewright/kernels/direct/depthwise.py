"""Direct depthwise convolution, in one to three dimensions, for any type, stride, dilation and multiplier.
It takes all the phases of a transposed layer at once.

Tiles:    a box for each block (see tiles/direct/boxes.py). Each thread sums a small box of its own, with its
          channels' taps in registers, and reads each of its inputs once. Its vectors run along the channels, or in a
          channels-first tensor along the rows.
Memory:   the box's patch of inputs, that of the next sample, and a table of its taps.
Barriers: one after each sample's copies, and two more if the sums leave through the patch's memory.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from functools import cache

from tilewright.kernels.core.algorithm import algorithm
from tilewright.kernels.direct.depthwise_configs import Config, Geometry, configs, work
from tilewright.kernels.proposers.fprop import Fprop
from tilewright.lang import Int, Value, Variable, loop, minimum, thread_index
from tilewright.targets import Chip
from tilewright.tiles.core.box_memory import CHANNELS
from tilewright.tiles.core.spec import KernelSpec
from tilewright.tiles.core.thread_map import digits
from tilewright.tiles.direct import inner_products
from tilewright.tiles.direct.block import BoxBlock
from tilewright.tiles.direct.box_writers import Runs
from tilewright.tiles.epilogue.fallback import Reach

# A thread's sums, by their (filter, column, row).
Sums = dict[tuple[int, int, int], Variable]


def _steps(count: int, step: int) -> Iterable[Int]:
    return [0] if count <= step else loop(0, count, step, "tap")


def _read_row(geometry: Geometry, config: Config, address: Value) -> list[list[Value]]:
    """A thread's inputs in one row of the patch, by channel and column, in the type that they are multiplied in."""
    patch, width = geometry.patch.memory, geometry.read_width
    if geometry.along == CHANNELS:
        pixels = (address + patch.offset((0, column)) for column in range(geometry.input_columns))
        lines = zip(*(patch.read(pixel, config.thread_filters, width) for pixel in pixels), strict=True)
        return [[value.to(geometry.table.type) for value in line] for line in lines]
    return [
        [value.to(geometry.table.type) for value in patch.read(address, geometry.input_columns, width)[config.lead :]]
    ]


def _add_rows(
    spec: KernelSpec, geometry: Geometry, config: Config, sums: Sums, inputs_at: Value, taps_at: Value
) -> None:
    """Adds the products of `tap_rows` rows of the filter."""
    (across, down, _), table = geometry.sweeps, geometry.table
    add = inner_products.in_fp16 if spec.product.fp16_sums else inner_products.in_fp32
    # The sums of one row and one phase have the same taps, and advance together.
    phases = (range(phase, config.thread_columns, across.factor) for phase in range(across.factor))
    lines = [[(filter, column) for column in columns for filter in range(config.thread_filters)] for columns in phases]
    terms = [across.places(column) for column in range(config.thread_columns)]
    each_line = list(itertools.product(range(config.thread_rows), lines))
    totals = [[sums[*place, row].frozen() for place in line] for row, line in each_line]

    @cache
    def taps(row: int) -> list[tuple[Value, ...]]:
        places = (taps_at + table.offset((0, column, row)) for column in range(across.taps))
        return list(zip(*(table.read(at, config.thread_filters, config.thread_filters) for at in places), strict=True))

    for input_row in range(geometry.input_rows):
        values = _read_row(geometry, config, inputs_at + geometry.patch.memory.offset((0, 0, input_row)))
        for index, (row, line) in enumerate(each_line):
            if 0 <= (tap_row := down.tap_at(row, input_row)) < geometry.tap_rows:
                seen = [[values[filter][place] for place in terms[column].values()] for filter, column in line]
                weights = [[taps(tap_row)[filter][tap] for tap in terms[column]] for filter, column in line]
                totals[index] = add(totals[index], seen, weights)
    for (row, line), own in zip(each_line, totals, strict=True):
        for place, total in zip(line, own, strict=True):
            sums[*place, row].set(total)


def _multiply(spec: KernelSpec, geometry: Geometry, config: Config, inputs_at: Value, taps_at: Value) -> Runs:
    patch, table = geometry.patch.memory, geometry.table
    places = itertools.product(range(config.thread_filters), range(config.thread_columns), range(config.thread_rows))
    sums = {place: Variable("sum", 0.0) for place in places}
    for slice_tap in _steps(geometry.sweeps[2].taps, 1):
        for tap_row in _steps(geometry.sweeps[1].taps, geometry.tap_rows):
            first = 0, 0, tap_row, slice_tap
            _add_rows(spec, geometry, config, sums, inputs_at + patch.offset(first), taps_at + table.offset(first))

    runs: dict[tuple[int, ...], list[Value]] = {}
    for place, total in sums.items():
        start = [0 if axis == geometry.along else at for axis, at in enumerate((*place, 0))]
        runs.setdefault(tuple(start[: spec.rank + 1]), []).append(total)
    return runs


@algorithm(configs, work, Fprop(takes_upsampled=True), specialist=True)
def depthwise(spec: KernelSpec, config: Config, chip: Chip) -> None:
    geometry = Geometry(spec, config, chip)
    block, patch, table, along = BoxBlock(spec, geometry, chip), geometry.patch.memory, geometry.table, geometry.along

    # The threads that round the last warp off repeat the work of the last one before them.
    worker, workers = minimum(thread_index(), math.prod(geometry.workers) - 1), geometry.workers
    own = digits(worker, workers[along:] + workers[:along])
    origin = [own[axis - along] * side for axis, side in enumerate(geometry.tile)]
    corner = [origin[CHANNELS], *(sweep.start(at) for at, sweep in zip(origin[1:], geometry.sweeps, strict=False))]

    block.start_loads()
    for buffer, box in block:
        runs = _multiply(spec, geometry, config, buffer + patch.offset(corner), block.taps + table.offset(origin[:1]))
        block.store(buffer, box, origin, runs, Reach())

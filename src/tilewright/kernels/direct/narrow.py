"""Groups of up to 32 channels on the tensor cores, in two dimensions, with the filters in registers.

Narrower groups are merged side by side into block-diagonal ones. It takes the phases of a transposed layer with a
stride of 2 at once.

Tiles:    a box of a few groups for each block, with 16 columns of each phase. Each warp has 16 of one group's filters,
          and streams down the patch: each row that it fetches serves every row of the filter.
Memory:   the patch, pixel by pixel, and that of the next sample. The filters come straight from global memory.
Barriers: one after each sample's copies, and two more if the sums leave through the patch's memory.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.kernels.core.algorithm import Unsuitable, algorithm
from tilewright.kernels.direct import common
from tilewright.kernels.direct.cost import BoxWork
from tilewright.kernels.passes.repack import Packing, block_diagonal
from tilewright.kernels.proposers.fprop import Fprop
from tilewright.lang import (
    Registers,
    Value,
    constant,
    f32,
    i32,
    i64,
    load,
    minimum,
    pack,
    parameter,
    thread_index,
    u32,
    warp_index,
)
from tilewright.problem import Problem, ceil_div, round_up
from tilewright.targets import Chip
from tilewright.targets.capabilities import warp_instruction
from tilewright.targets.nvidia.mma import SIDE, SQUARE
from tilewright.tiles.core.box_memory import CHANNELS, COLUMNS, SharedBox
from tilewright.tiles.core.promotion import clear
from tilewright.tiles.core.settings import SameBits, Variant
from tilewright.tiles.core.spec import KernelSpec, spec_of
from tilewright.tiles.core.strided import Strided
from tilewright.tiles.direct.block import BoxBlock, BoxGeometry
from tilewright.tiles.direct.box_loaders import Patch, column_run, input_lead
from tilewright.tiles.direct.box_writers import Runs
from tilewright.tiles.direct.boxes import BoxTiling, sweeps
from tilewright.tiles.epilogue.fallback import Reach

MOST_CHANNELS, MOST_FILTER_REGISTERS = 32, 100

# The adjacent filters that each lane ends up with.
RUN = 4


@dataclass(frozen=True)
class Config(BoxTiling):
    # The patch's unused columns on the left, which bring its start to a whole vector of the input.
    lead: int
    samples: Variant[SameBits[int]]
    # The groups that act as one. Their zeros are made as the filters load, which saves repacking them.
    merged: int


@common.remembered
class Geometry(BoxGeometry):
    """The patch, the threads and the registers that follow from a config."""

    def __init__(self, spec: KernelSpec, config: Config, chip: Chip) -> None:
        assert spec.group is not None
        self.channels, self.filters = (config.merged * each for each in spec.group)
        across, down = sweeps(spec.window)
        self.groups, self.group_warps = config.filters // self.filters, ceil_div(self.filters, SIDE)
        self.along, self.staged, run = CHANNELS, spec.output.along == "rows", column_run(spec.input, config.columns)
        columns = round_up(config.lead + across.span(config.columns), run)
        sizes = self.groups * self.channels, columns, down.span(config.rows)
        memory = SharedBox(spec.input.type, sizes, CHANNELS, staggered=COLUMNS, parted=across.spacing % 2 == 0)
        self.patch = Patch(spec.input, memory, self.groups * self.group_warps * chip.lanes, run, config.lead, 1)
        self.filter_registers = 4 * math.prod(spec.window.taps) * ceil_div(self.channels, SIDE)
        registers = (
            self.filter_registers + config.rows * config.columns * SIDE // chip.lanes + 56 + 24 * (across.spacing > 1)
        )
        self.fit(spec, config, config.samples, registers + 8 * (config.samples > 1), chip)


def _loads_in_pairs(spec: KernelSpec) -> bool:
    return spec.weight.channel_run_bytes >= u32.bytes


def _merged_groups(problem: Problem, spec: KernelSpec) -> int:
    """As many as fill a warp's filters."""
    count = max(SIDE // max(problem.channels, problem.group_filters), 1)
    return count if _loads_in_pairs(spec) and problem.channels % 2 == 0 else 1


def configs(problem: Problem, chip: Chip) -> Iterator[Config]:
    spec = common.check_for_tensor_cores(problem, chip)
    if spec.output.padded_filters:
        raise Unsuitable("it cannot write an output's padding channels")
    merged = _merged_groups(problem, spec)
    channels, filters = merged * problem.channels, merged * problem.group_filters
    if channels % SQUARE or filters % RUN or max(channels, filters) > MOST_CHANNELS:
        raise Unsuitable(f"its groups cannot be packed to a multiple of {SQUARE} channels, up to {MOST_CHANNELS}")
    across, down = sweeps(spec.window)
    if max(across.factor, down.factor) > 2:
        raise Unsuitable("it has registers for only two phases along each axis")
    sizes = (
        common.least_wasteful((1, 2, 3, 4, 8), ceil_div(problem.groups, merged)),
        common.least_wasteful((2, 4) if problem.upsampling else (2, 4, 7, 8), common.extents(problem)[1]),
    )
    lead = input_lead(problem, columns := SIDE * across.factor)
    for groups, rows, samples in itertools.product(*sizes, common.sample_counts(problem, chip)):
        config = Config(groups * filters, columns, rows, lead, samples, merged)
        geometry = Geometry(spec, config, chip)
        if geometry.filter_registers <= MOST_FILTER_REGISTERS and common.fits(problem, geometry):
            yield config


def packing(problem: Problem, config: Config, chip: Chip) -> Packing | None:
    return None if _loads_in_pairs(spec_of(problem)) else block_diagonal(problem, 1)


def work(problem: Problem, config: Config, chip: Chip) -> BoxWork:
    geometry = Geometry(spec_of(problem), config, chip)
    across, down = sweeps(spec_of(problem).window)
    fetches = geometry.patch.memory.sizes[-1] * across.span(across.factor) * ceil_div(geometry.channels, SIDE)
    words, stores = geometry.filter_registers, 2 * config.rows * across.factor
    products = config.rows * words / 4 / down.factor
    return common.work(problem, geometry, chip, 0, 4 * fetches, products, filter_loads=words, direct_stores=stores)


def _load_filters(
    spec: KernelSpec, geometry: Geometry, first: Value, remaining: Value, lane_row: Value, lane_column: Value
) -> dict[tuple[int, int, int], Value]:
    """A lane's share of 16 filters, by (channel, column, row). They are shuffled so that its sums will be adjacent.

    column of the product, or `lane_row`    0  1  2  3  4  5  6  7
    its filter in the first product         0  1  4  5  8  9 12 13
    its filter in the second                2  3  6  7 10 11 14 15
    lane % 4 that gets its sums             0  0  1  1  2  2  3  3
    """
    assert spec.group is not None
    weight = Strided.weight(spec.weight)
    group_channels, group_filters = spec.group
    filters = {}
    own = [lane_row // 2 * RUN + 2 * half + lane_row % 2 for half in range(2)]
    # Where each filter's own channels begin, as this lane counts them.
    leads = [(first + each) % geometry.filters // group_filters * group_channels - lane_column for each in own]
    starts = [
        weight.at_row(first + each) - (lead * spec.itemsize).to(i64) for each, lead in zip(own, leads, strict=True)
    ]
    for channel, row, column in itertools.product(range(0, geometry.channels, SIDE), *map(range, spec.window.taps)):
        tap = weight.spatial[0] * column + weight.spatial[1] * row
        filters[channel, column, row] = pack(
            [
                load(u32, start + tap + at * spec.itemsize, (each < remaining) & ((at - lead).to(u32) < group_channels))
                for start, each, lead in zip(starts, own, leads, strict=True)
                for at in (channel, channel + SQUARE)
            ]
        )
    return filters


def _multiply(
    spec: KernelSpec, config: Config, chip: Chip, first_channel: Value, filters: dict[tuple[int, int, int], Value]
) -> Runs:
    """`first_channel` is the address of that of the warp's group, in the patch."""
    geometry, instruction = Geometry(spec, config, chip), warp_instruction(chip, spec.product.types)
    patch, (across, down) = geometry.patch.memory, sweeps(spec.window)
    source_row, source_chunk = instruction.a_source(thread_index() % chip.lanes)
    each_product = itertools.product(range(config.rows), range(across.factor))
    sums = {(row, phase): Registers("sums", f32, instruction.registers) for row, phase in each_product}
    clear(list(sums.values()))
    for channel in range(0, geometry.channels, SIDE):
        # Past the group's last channel the filters are zeros, and the square before is fetched again.
        own = channel + source_chunk * (SQUARE if channel + SQUARE < geometry.channels else 0)
        inputs_at = patch.around(first_channel, (own, source_row * across.spacing))
        for input_row, column in itertools.product(range(patch.sizes[-1]), range(across.span(across.factor))):
            inputs = instruction.fetch(inputs_at((0, config.lead + column, input_row)))
            for (row, phase), own_sums in sums.items():
                if (tap := (channel, across.tap_at(phase, column), down.tap_at(row, input_row))) in filters:
                    instruction.multiply(own_sums, inputs, filters[tap])

    runs: dict[tuple[int, ...], list[Value]] = {}
    for (row, phase), index in itertools.product(sums, range(instruction.registers)):
        column = instruction.register_offset(index)[0] * across.factor + phase
        runs.setdefault((0, column, row), []).append(sums[row, phase][index])
    return runs


def adds_zero_terms(problem: Problem, config: Config) -> bool:
    """Zeros are multiplied off the diagonal of merged groups, and past a group's last channel."""
    return config.merged > 1 or problem.channels % SIDE != 0


@algorithm(configs, work, Fprop(packing, adds_zero_terms=adds_zero_terms, takes_upsampled=True))
def narrow(spec: KernelSpec, config: Config, chip: Chip) -> None:
    block = BoxBlock(spec, geometry := Geometry(spec, config, chip), chip)
    patch, box_filter = geometry.patch.memory, block.first.first[CHANNELS]

    warp, lane = warp_index().named("warp"), thread_index() % chip.lanes
    lane_row, lane_column = warp_instruction(chip, spec.product.types).lane_origin(lane)
    group = warp // geometry.group_warps
    first_filter = group * geometry.filters + warp % geometry.group_warps * SIDE
    filter_stop = (group + 1) * geometry.filters
    remaining = minimum(filter_stop, parameter("filters", lambda p: p.filters) - box_filter) - first_filter

    block.start_loads(box_filter // geometry.filters * geometry.channels)
    filters = _load_filters(spec, geometry, box_filter + first_filter, remaining, lane_row, lane_column)
    for buffer, box in block:
        runs = _multiply(spec, config, chip, buffer + patch.offset((group * geometry.channels,)), filters)
        origin = first_filter + lane_column // 2 * RUN, lane_row * spec.window.factors[0], constant(0, i32)
        block.store(buffer, box, origin, runs, Reach(CHANNELS, RUN), filter_stop)

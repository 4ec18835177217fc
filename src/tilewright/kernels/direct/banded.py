"""Large depthwise filters on the tensor cores, in two dimensions with stride 1.

A row of the filter turns input rows into output rows by a banded (Toeplitz) matrix, whose entry (i, o) is the tap
i - o. So a plane's sums are, for each row of the filter, its patch moved up by that row times that matrix. Blocks of
the matrix that are all zeros are skipped. For a row of three taps:

    output     0   1   2   3
    input 0   t0   .   .   .
          1   t1  t0   .   .
          2   t2  t1  t0   .
          3    .  t2  t1  t0

Tiles:    a box of a few channels for each block, through several samples in turn. Each warp has one channel's plane.
Memory:   the patch, plane by plane, that of the next sample, and a table of each filter row between zeros. Each lane
          reads its entries of the matrices from the table, and holds them for all the samples if they are few. The
          sums leave through the patch's memory.
Barriers: one after each sample's copies, two in the epilogue, and one before entries are read to be held.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache

from tilewright.kernels.core.algorithm import Unsuitable, algorithm
from tilewright.kernels.direct import common
from tilewright.kernels.direct.cost import BoxWork
from tilewright.kernels.proposers.fprop import Fprop, always
from tilewright.lang import (
    Int,
    Registers,
    Value,
    constant,
    f32,
    load,
    loop,
    multiply_add,
    pack,
    thread_index,
    u32,
    warp_index,
)
from tilewright.problem import Problem, round_up
from tilewright.targets import Chip
from tilewright.targets.capabilities import warp_instruction
from tilewright.targets.nvidia.mma import SIDE, SQUARE
from tilewright.targets.nvidia.threads import any_lane
from tilewright.targets.warp_instruction import WarpInstruction
from tilewright.tiles.core.box_memory import COLUMNS, ROWS, SharedBox
from tilewright.tiles.core.promotion import clear
from tilewright.tiles.core.settings import SameBits, Variant
from tilewright.tiles.core.spec import KernelSpec, spec_of
from tilewright.tiles.direct.block import BoxBlock, BoxGeometry
from tilewright.tiles.direct.box_copy import finish_copies
from tilewright.tiles.direct.box_loaders import Patch, column_run, input_lead
from tilewright.tiles.direct.boxes import BoxTiling
from tilewright.tiles.epilogue.fallback import Reach, is_nan

LEAST_TAPS, MOST_SIDE_TAPS = 25, 64

# The registers that a lane can spare for its entries of every filter row's matrix.
MOST_HELD_WORDS = 84

# A lane's share of each block of a matrix, by the block's first input and output columns.
Matrix = dict[tuple[int, int], Value]


@dataclass(frozen=True)
class Config(BoxTiling):
    samples: Variant[SameBits[int]]
    # The patch's columns, and how many of them come before the first tap. Where the box spans the image, the padding
    # on both sides is left out, and the lead is negative.
    patch_columns: int
    lead: int


@common.remembered
class Geometry(BoxGeometry):
    """The patch, the threads and the registers that follow from a config."""

    def __init__(self, spec: KernelSpec, config: Config, chip: Chip) -> None:
        (self.tap_rows, self.taps), self.along = spec.window.taps, COLUMNS
        sizes = config.filters, config.patch_columns, config.rows + self.tap_rows - 1
        memory, run = SharedBox(spec.input.type, sizes, COLUMNS, staggered=ROWS), column_run(spec.input, config.columns)
        self.patch = Patch(spec.input, memory, config.filters * chip.lanes, run, config.lead, spec.multiplier)

        # A square's entries are the taps up to 7 either side of that on its diagonal.
        corners = itertools.product(range(0, config.patch_columns, SQUARE), range(0, config.columns, SQUARE))
        self.diagonals = {i - o - config.lead for i, o in corners} & set(range(1 - SQUARE, self.taps + SQUARE - 1))
        self.matrix_blocks = [
            (i, o)
            for i, o in itertools.product(range(0, config.patch_columns, SIDE), range(0, config.columns, SIDE))
            if -SIDE < i - o - config.lead < self.taps + SIDE - 1
        ]
        self.omits_padding = config.lead < 0 or config.patch_columns < config.lead + config.columns + self.taps - 1
        self.table_lead = SQUARE - 1 - min(self.diagonals, default=0)
        table_columns = self.table_lead + max(self.diagonals, default=0) + SQUARE
        self.table: SharedBox = SharedBox(spec.input.type, (config.filters, table_columns, self.tap_rows), COLUMNS)
        words = self.tap_rows * len(self.diagonals)
        self.held_words = words if config.samples > 1 and words <= MOST_HELD_WORDS else 0
        registers = max(config.rows * config.columns // chip.lanes + 72 + self.held_words, 96)
        self.fit(spec, config, config.samples, registers, chip)


def _patch_columns(problem: Problem, spec: KernelSpec, columns: int) -> tuple[int, int]:
    before, width = problem.padding_before[-1], problem.input_size[-1]
    lead = input_lead(problem, columns)
    general = round_up(lead + columns + spec.window.taps[-1] - 1, SIDE), lead
    spans = columns >= problem.output_size[-1] and spec.window.dilation[-1] == 1 and spec.window.padding_mode == "zeros"
    # A tap that is not finite must show in some sum, so each must be an entry of the matrix.
    has_every_tap = before < columns and spec.window.taps[-1] - before <= round_up(width, SIDE)
    return min(general, (round_up(width, SIDE), -before)) if spans and has_every_tap else general


def configs(problem: Problem, chip: Chip) -> Iterator[Config]:
    spec = common.check_for_tensor_cores(problem, chip)
    if problem.channels != 1 or problem.stride != (1, 1):
        raise Unsuitable("it takes only depthwise convolutions with stride 1")
    if problem.terms < LEAST_TAPS or max(problem.taps) > MOST_SIDE_TAPS:
        raise Unsuitable(
            f"it takes filters of {LEAST_TAPS} taps or more, up to {MOST_SIDE_TAPS} a side, not {spec.window.taps}"
        )
    sides = (common.least_wasteful((16, 32, 48, 64), extent, slack=1.35) for extent in common.extents(problem))
    for filters, columns, rows, samples in itertools.product((4, 8, 16), *sides, (1, 2, 4)):
        config = Config(filters, columns, rows, samples, *_patch_columns(problem, spec, columns))
        geometry = Geometry(spec, config, chip)
        if samples <= problem.samples and common.fits(problem, geometry):
            yield config


def work(problem: Problem, config: Config, chip: Chip) -> BoxWork:
    geometry, strips = Geometry(spec_of(problem), config, chip), config.rows // SIDE
    squares = len(geometry.diagonals) / (config.samples if geometry.held_words else 1)
    fetches = 4 * strips * config.patch_columns // SIDE + 2 * squares
    arithmetic, reads = geometry.tap_rows * (squares + 6), geometry.tap_rows * fetches
    products = geometry.tap_rows * strips * len(geometry.matrix_blocks)
    return common.work(problem, geometry, chip, arithmetic, reads, products)


def _matrix_blocks(geometry: Geometry, config: Config, taps_at: Value) -> Matrix:
    """A lane's share of one filter row's matrix. `taps_at` is where its first entry is, if a diagonal is tap 0."""
    type = geometry.table.type

    @cache
    def square(diagonal: int) -> Value:
        if diagonal not in geometry.diagonals:
            return constant(0, u32)
        return pack([load(type, taps_at + (diagonal + each) * type.bytes) for each in range(2)])

    return {
        (i, o): pack([square(i + down - o - across - config.lead) for across in (0, SQUARE) for down in (0, SQUARE)])
        for i, o in geometry.matrix_blocks
    }


def has_nonfinite_entry(sums: Mapping[tuple[int, int], Registers], instruction: WarpInstruction) -> Value:
    """Whether the warp's matrices may hold an Inf or NaN, which padding that a patch leaves out would make NaNs of.

    The sums go by (column, row). Such an entry spoils a whole column of them, so each lane looks at its first row.
    """
    top = [index for index in range(instruction.registers) if instruction.register_offset(index)[0] == 0]
    totals = [registers[index] for (_, row), registers in sums.items() if row == 0 for index in top]
    return any_lane(
        is_nan(functools.reduce(lambda probe, total: multiply_add(total, 0.0, probe), totals[1:], totals[0] * 0.0))
    )


@algorithm(configs, work, Fprop(adds_zero_terms=always), specialist=True)
def banded(spec: KernelSpec, config: Config, chip: Chip) -> None:
    geometry, instruction = Geometry(spec, config, chip), warp_instruction(chip, spec.product.types)
    block, patch, table = BoxBlock(spec, geometry, chip), geometry.patch.memory, geometry.table

    channel, lane = warp_index().named("channel"), thread_index() % chip.lanes
    (lane_row, lane_column), (source_row, source_chunk) = instruction.lane_origin(lane), instruction.a_source(lane)
    inputs_offset = patch.offset((channel, source_chunk * SQUARE, source_row))
    # A lane's entries of the matrix lie as its sums do, transposed.
    taps_at = block.taps + table.offset((channel, lane_column - lane_row + geometry.table_lead))

    def read(tap_rows: Iterable[Int]) -> Iterator[tuple[Int, Matrix]]:
        return ((row, _matrix_blocks(geometry, config, taps_at + table.offset((0, 0, row)))) for row in tap_rows)

    block.start_loads()
    held: list[tuple[Int, Matrix]] = []
    if geometry.held_words:
        finish_copies(chip)
        held += read(range(geometry.tap_rows))

    for buffer, box in block:
        corners = itertools.product(range(0, config.columns, SIDE), range(0, config.rows, SIDE))
        sums = {corner: Registers("sums", f32, instruction.registers) for corner in corners}
        clear(list(sums.values()))
        for tap_row, matrix in held or read(loop(0, geometry.tap_rows, name="tap_row")):
            moved_up = buffer + inputs_offset + patch.offset((0, 0, tap_row))
            for row, column in itertools.product(range(0, config.rows, SIDE), sorted({i for i, _ in matrix})):
                inputs = instruction.fetch(moved_up + patch.offset((0, column, row)))
                for output in (o for i, o in matrix if i == column):
                    instruction.multiply(sums[output, row], inputs, matrix[column, output])

        runs: dict[tuple[int, ...], list[Value]] = {}
        for ((column, row), registers), index in itertools.product(sums.items(), range(0, instruction.registers, 2)):
            down, across = instruction.register_offset(index)
            runs[0, column + across, row + down] = [registers[index], registers[index + 1]]
        spoiled = geometry.omits_padding and has_nonfinite_entry(sums, instruction)
        block.stage_and_store(buffer, box, (channel, lane_column, lane_row), runs, Reach(COLUMNS, SIDE), spoiled)

"""Middling depthwise filters on the tensor cores, for channels-last images, which need no transposing here.

As in banded.py a row of the filter is a banded matrix, but of two channels at once, since that is what a register of a
channels-last pixel holds. Four neighbouring lanes have four neighbouring pixels, in and out, and the product does the
sliding between them. The instruction's 16 rows are 16 such quads. With stride 1, the matrix for a row of taps is:

    output pixel        0   1   2   3     Lane 4q + i has input pixel i of quad q, and sums output pixel i of quad q.
    input pixel 0      t0   .   .   .
                1      t1  t0   .   .     Each entry stands for a 2x2 diagonal block, since a pixel has two channels.
                2      t2  t1  t0   .     Lane 4q + i holds the entry in row i and column q // 2, masked to channel
                3      t3  t2  t1  t0     q % 2.
    next quad's 0      t4  t3  t2  t1

Tiles:    a box for each block. Each warp has 8 channels, and each lane a few rows of two columns.
Memory:   the patch, pixel by pixel, that of the next sample, and a table of the taps. The sums leave through the patch.
Barriers: one after each sample's copies, and two in the epilogue.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from tilewright.kernels.core.algorithm import Unsuitable, algorithm
from tilewright.kernels.direct import common
from tilewright.kernels.direct.cost import BoxWork
from tilewright.kernels.proposers.fprop import Fprop, always
from tilewright.lang import (
    Registers,
    Value,
    constant,
    f32,
    load,
    parameter,
    select,
    sync_warp,
    thread_index,
    u32,
    u32x4,
    unpack,
    warp_index,
)
from tilewright.problem import Problem, ceil_div
from tilewright.targets import Chip
from tilewright.targets.nvidia import mma
from tilewright.tiles.core.box_memory import CHANNELS, COLUMNS, SharedBox
from tilewright.tiles.core.promotion import clear
from tilewright.tiles.core.settings import SameBits, Variant
from tilewright.tiles.core.spec import KernelSpec, spec_of
from tilewright.tiles.direct.block import BoxBlock, BoxGeometry
from tilewright.tiles.direct.box_loaders import Patch
from tilewright.tiles.direct.box_writers import Runs
from tilewright.tiles.direct.boxes import BoxTiling, sweeps
from tilewright.tiles.epilogue.fallback import Reach

QUAD, QUADS, PAIRS = 4, 16, 4
WARP_FILTERS = 2 * PAIRS
LEAST_TAPS, MOST_SIDE_TAPS = 16, 9


@dataclass(frozen=True)
class Config(BoxTiling):
    thread_rows: SameBits[int]
    samples: Variant[SameBits[int]]


@common.remembered
class Geometry(BoxGeometry):
    """The patch, the threads and the registers that follow from a config."""

    def __init__(self, spec: KernelSpec, config: Config, chip: Chip) -> None:
        across, down = sweeps(spec.window)
        self.along, self.quads_across = CHANNELS, config.columns // QUAD
        self.warp_rows = QUADS // self.quads_across * config.thread_rows
        threads = config.filters // WARP_FILTERS * (config.rows // self.warp_rows) * chip.lanes
        self.input_quads, self.input_rows = ceil_div(across.span(QUAD), QUAD), down.span(config.thread_rows)
        columns = (config.columns - QUAD) * across.spacing + self.input_quads * QUAD
        memory = SharedBox(spec.input.type, (config.filters, columns, down.span(config.rows)), CHANNELS, COLUMNS)
        self.table: SharedBox = SharedBox(spec.input.type, (config.filters, across.taps, down.taps), CHANNELS, COLUMNS)
        self.patch = Patch(spec.input, memory, threads, 1, 0, spec.multiplier)
        live_rows = min(config.thread_rows * down.spacing, down.taps)
        held = PAIRS * (4 * config.thread_rows + (live_rows + 3) * self.input_quads)
        # The assembler starts every row's loads at once. Where those would spill, a fence holds the later ones back.
        self.fenced_rows = range(5, self.input_rows if held > 128 and down.spacing == 1 else 0, 5)
        registers = max(held + 56, 80 * self.input_quads - 24) + 8 * (config.samples > 1)
        self.fit(spec, config, config.samples, registers, chip)


def configs(problem: Problem, chip: Chip) -> Iterator[Config]:
    spec = common.check_for_tensor_cores(problem, chip)
    if problem.channels != 1 or spec.input.along == "rows" or max(problem.stride) > 2:
        raise Unsuitable("it takes only depthwise convolutions with adjacent channels, and strides up to 2")
    if problem.terms < LEAST_TAPS or max(problem.taps) > MOST_SIDE_TAPS:
        raise Unsuitable(
            f"it takes filters of {LEAST_TAPS} taps or more, up to {MOST_SIDE_TAPS} a side, not {spec.window.taps}"
        )
    (width, height), counts = common.extents(problem), common.sample_counts(problem, chip)
    for filters, columns in itertools.product(
        common.least_wasteful((16, 32, 48, 64), problem.filters), common.least_wasteful((8, 16, 32, 64), width)
    ):
        for thread_rows, warps_down, samples in itertools.product((1, 2, 3, 4, 7), (1, 2, 4), counts):
            rows = QUADS * QUAD // columns * thread_rows * warps_down
            config = Config(filters, columns, rows, thread_rows, samples)
            geometry = Geometry(spec, config, chip)
            covers = ceil_div(height, rows) * rows <= 1.25 * height or thread_rows * warps_down == 1
            if covers and geometry.threads <= 512 and common.fits(problem, geometry):
                yield config


def work(problem: Problem, config: Config, chip: Chip) -> BoxWork:
    geometry, tap_rows = Geometry(spec_of(problem), config, chip), problem.taps[0]
    arithmetic = PAIRS * geometry.input_quads * tap_rows
    reads = geometry.input_quads * (8 * geometry.input_rows + 2 * tap_rows)
    products = PAIRS * config.thread_rows * tap_rows * geometry.input_quads / 4
    return common.work(problem, geometry, chip, arithmetic, reads, products)


def _quad_corner(geometry: Geometry, config: Config, quad: Any) -> tuple[Any, Any]:
    return quad % geometry.quads_across * QUAD, quad // geometry.quads_across * config.thread_rows


def _multiply(
    spec: KernelSpec, config: Config, chip: Chip, inputs_at: Value, entries: list[tuple[Value, Value]]
) -> Runs:
    """For each quad of inputs, `entries` has the address of this lane's tap in the first row, and its mask."""
    geometry, (across, down) = Geometry(spec, config, chip), sweeps(spec.window)
    patch, second = geometry.patch.memory, _quad_corner(geometry, config, QUADS // 2)
    halves = 0, patch.offset((0, second[0] * across.spacing, second[1] * down.spacing))

    @cache
    def matrices(tap_row: int) -> list[list[Value]]:
        """By input quad and by pair."""
        chunks = ((load(u32x4, at + geometry.table.offset((0, 0, tap_row))), mask) for at, mask in entries)
        return [[word & mask for word in unpack(chunk, u32)] for chunk, mask in chunks]

    # A product's operand needs neighbouring registers. The assembler would copy each word there anew for every use, but
    # the result of an instruction that it cannot see through is put there once.
    zero = parameter("zero", lambda problem: 0, u32)
    sums = {place: Registers("sums", f32, 4) for place in itertools.product(range(PAIRS), range(config.thread_rows))}
    clear(list(sums.values()))
    for input_row in range(geometry.input_rows):
        if input_row in geometry.fenced_rows:
            sync_warp()
        corners = (
            patch.offset((0, each * QUAD, input_row)) + half for each in range(geometry.input_quads) for half in halves
        )
        inputs = [[word | zero for word in unpack(load(u32x4, inputs_at + corner), u32)] for corner in corners]
        for (pair, output_row), registers in sums.items():
            if 0 <= (tap_row := input_row - output_row * down.spacing) < down.taps:
                a, b = ([words[pair] for words in side] for side in (inputs, matrices(tap_row)))
                mma.multiply_words(spec.input.type, chip.generation, registers, a, b)

    return {
        (0, second[0] * half, second[1] * half + output_row): [
            sums[pair, output_row][2 * half + each] for pair in range(PAIRS) for each in range(2)
        ]
        for half, output_row in itertools.product(range(2), range(config.thread_rows))
    }


@algorithm(configs, work, Fprop(adds_zero_terms=always), specialist=True)
def paired(spec: KernelSpec, config: Config, chip: Chip) -> None:
    geometry, (across, down) = Geometry(spec, config, chip), sweeps(spec.window)
    block, patch, table = BoxBlock(spec, geometry, chip), geometry.patch.memory, geometry.table

    warp, lane, warps_across = warp_index().named("warp"), thread_index() % chip.lanes, config.filters // WARP_FILTERS
    filter, quad, within = warp % warps_across * WARP_FILTERS, lane // QUAD, lane % QUAD
    column, row = _quad_corner(geometry, config, quad)
    row += warp // warps_across * geometry.warp_rows
    corner = patch.offset((filter, column * across.spacing + within, row * down.spacing))
    block.start_loads()

    # A lane's entries of the matrix lead from the input `within` each quad to one channel of one output.
    own_channel, entries = constant(0xFFFF, u32) << (quad % 2 * 16).to(u32), []
    for start in range(0, geometry.input_quads * QUAD, QUAD):
        tap = start + within - quad // 2 * across.spacing
        exists = (tap >= 0) & (tap < across.taps)
        entries.append((block.taps + table.offset((filter, select(exists, tap, 0))), select(exists, own_channel, 0)))

    for buffer, box in block:
        runs = _multiply(spec, config, chip, buffer + corner, entries)
        block.stage_and_store(buffer, box, (filter, column + within, row), runs, Reach(CHANNELS, 2))

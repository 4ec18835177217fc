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
import math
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
    shared,
    thread_index,
    u32,
    u32x4,
    unpack,
    warp_index,
)
from tilewright.problem import Problem, ceil_div
from tilewright.targets import Chip
from tilewright.targets.capabilities import follow_previous_kernel
from tilewright.targets.nvidia import mma
from tilewright.tiles.core.box_memory import CHANNELS, COLUMNS, SharedBox
from tilewright.tiles.core.promotion import clear
from tilewright.tiles.core.settings import SameBits, Variant
from tilewright.tiles.core.spec import KernelSpec, spec_of
from tilewright.tiles.direct.box_fallback import exact_staged
from tilewright.tiles.direct.box_loaders import load_patch, load_taps, patch_thread_map
from tilewright.tiles.direct.box_writers import Runs, StagedWriter, staging
from tilewright.tiles.direct.boxes import Box, BoxTiling, own_box, sweeps
from tilewright.tiles.direct.patches import Patches, buffers_bytes
from tilewright.tiles.epilogue.fallback import Reach

QUAD, QUADS, PAIRS = 4, 16, 4
WARP_FILTERS = 2 * PAIRS
LEAST_TAPS, MOST_SIDE_TAPS = 16, 9


@dataclass(frozen=True)
class Config(BoxTiling):
    thread_rows: SameBits[int]
    samples: Variant[SameBits[int]]


@common.remembered
class Geometry:
    """What follows from a config."""

    def __init__(self, spec: KernelSpec, config: Config, chip: Chip) -> None:
        across, down = sweeps(spec)
        self.quads_across = config.columns // QUAD
        self.warp_rows = QUADS // self.quads_across * config.thread_rows
        self.threads = config.filters // WARP_FILTERS * (config.rows // self.warp_rows) * chip.lanes
        self.input_quads, self.input_rows = ceil_div(across.span(QUAD), QUAD), down.span(config.thread_rows)
        columns = (config.columns - QUAD) * across.spacing + self.input_quads * QUAD
        self.patch = SharedBox(spec.input.type, (config.filters, columns, down.span(config.rows)), CHANNELS, COLUMNS)
        self.table = SharedBox(spec.input.type, (config.filters, across.taps, down.taps), CHANNELS, COLUMNS)
        self.thread_map = patch_thread_map(spec, self.patch, 1, spec.multiplier, self.threads)
        self.buffer_bytes = max(self.patch.bytes, staging(spec, config, CHANNELS).bytes)
        live_rows = min(config.thread_rows * down.spacing, down.taps)
        held = PAIRS * (4 * config.thread_rows + (live_rows + 3) * self.input_quads)
        registers = max(held + 56, 80 * self.input_quads - 24) + 8 * (config.samples > 1)
        shared_bytes = buffers_bytes(config.samples, self.buffer_bytes) + self.table.bytes
        self.blocks_per_sm = chip.blocks_per_sm(self.threads, registers, shared_bytes)


def configs(problem: Problem, chip: Chip) -> Iterator[Config]:
    spec = common.check_for_tensor_cores(problem, chip)
    if problem.channels != 1 or spec.input.along == "rows" or max(problem.stride) > 2:
        raise Unsuitable("it takes only depthwise convolutions with adjacent channels, and strides up to 2")
    if problem.terms < LEAST_TAPS or max(problem.taps) > MOST_SIDE_TAPS:
        raise Unsuitable(
            f"it takes filters of {LEAST_TAPS} taps or more, up to {MOST_SIDE_TAPS} a side, not {spec.taps}"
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
            if covers and geometry.threads <= 512 and common.fits(problem, config, geometry):
                yield config


def work(problem: Problem, config: Config, chip: Chip) -> BoxWork:
    geometry, tap_rows = Geometry(spec_of(problem), config, chip), problem.taps[0]
    return common.work(
        problem,
        config,
        geometry,
        chip,
        direct_stores=None,
        arithmetic=PAIRS * geometry.input_quads * tap_rows,
        shared_accesses=geometry.input_quads * (8 * geometry.input_rows + 2 * tap_rows),
        other_loads=ceil_div(math.prod(geometry.table.sizes), geometry.threads) / config.samples,
        samples=config.samples,
        products=PAIRS * config.thread_rows * tap_rows * geometry.input_quads / 4,
    )


def _quad_corner(geometry: Geometry, config: Config, quad: Any) -> tuple[Any, Any]:
    return quad % geometry.quads_across * QUAD, quad // geometry.quads_across * config.thread_rows


def _multiply(
    spec: KernelSpec, config: Config, chip: Chip, inputs_at: Value, entries: list[tuple[Value, Value]]
) -> Runs:
    """For each quad of inputs, `entries` has the address of this lane's tap in the first row, and its mask."""
    geometry, (across, down) = Geometry(spec, config, chip), sweeps(spec)
    patch, second = geometry.patch, _quad_corner(geometry, config, QUADS // 2)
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
    geometry, (across, down) = Geometry(spec, config, chip), sweeps(spec)
    patch, table, threads = geometry.patch, geometry.table, geometry.threads
    common.launch(config, geometry, config.samples)
    first = own_box(spec, config)

    warp, lane, warps_across = warp_index().named("warp"), thread_index() % chip.lanes, config.filters // WARP_FILTERS
    filter, quad, within = warp % warps_across * WARP_FILTERS, lane // QUAD, lane % QUAD
    column, row = _quad_corner(geometry, config, quad)
    row += warp // warps_across * geometry.warp_rows
    corner = patch.offset((filter, column * across.spacing + within, row * down.spacing))
    follow_previous_kernel(chip)

    def copy(buffer: Value, box: Box) -> None:
        load_patch(spec, patch, buffer, geometry.thread_map, box, chip, box.first[CHANNELS], spec.multiplier)

    patches = Patches(first, config.samples, geometry.buffer_bytes, copy, chip)
    taps = shared("taps", table.bytes)
    load_taps(spec, table, taps, threads, first, chip)

    # A lane's entries of the matrix lead from the input `within` each quad to one channel of one output.
    own_channel, entries = constant(0xFFFF, u32) << (quad % 2 * 16).to(u32), []
    for start in range(0, geometry.input_quads * QUAD, QUAD):
        tap = start + within - quad // 2 * across.spacing
        exists = (tap >= 0) & (tap < across.taps)
        entries.append((taps + table.offset((filter, select(exists, tap, 0))), select(exists, own_channel, 0)))

    for buffer, box in patches:
        runs = _multiply(spec, config, chip, buffer + corner, entries)
        writer, origin = StagedWriter(spec, config, CHANNELS, buffer, threads), (filter, column + within, row)
        writer.stage(origin, runs)
        exact_staged(spec, writer, box, origin, runs, Reach(CHANNELS, 2))
        writer.store_staged(box)

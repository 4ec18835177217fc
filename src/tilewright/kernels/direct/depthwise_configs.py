"""The depthwise kernel's host side: the configs that fit a problem, and the work that each does."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.kernels.core.algorithm import Unsuitable
from tilewright.kernels.direct import common
from tilewright.kernels.direct.cost import BoxWork
from tilewright.lang import f16, f32
from tilewright.problem import VECTOR_BYTES, Ints, Problem, ceil_div, round_up
from tilewright.targets import Chip
from tilewright.tiles.core.box_memory import CHANNELS, COLUMNS, SharedBox
from tilewright.tiles.core.settings import SameBits, Variant
from tilewright.tiles.core.spec import IEEE_PROMOTION_TERMS, KernelSpec, spec_of
from tilewright.tiles.direct.block import BoxGeometry
from tilewright.tiles.direct.box_loaders import Patch, column_run, input_lead
from tilewright.tiles.direct.box_writers import vector_width
from tilewright.tiles.direct.boxes import BoxTiling, three_sweeps

# fp32 holds sums of so many int8 products exactly.
MAX_INT8_TERMS = 1024
MAX_ROW_TAPS = 128

# Larger filters are taken a row at a time. clang starts every load of an unrolled run at once, and then spills them.
MAX_UNROLLED_TAPS = {"nvidia": 81, "amd": 9, "vortex": 9}
MAX_UNROLLED_PRODUCTS = {"nvidia": 3200, "amd": 320, "vortex": 320}

# A thread's (filters, columns, rows), where its vectors run along the channels and where they run along the rows.
_THREAD_TILES = {
    CHANNELS: [(2, 7, 4), (2, 7, 2), (4, 7, 2), (4, 7, 1), (8, 7, 1), (2, 4, 4), (4, 4, 2), (8, 4, 1), (8, 2, 2),
               (2, 8, 1), (1, 3, 1)],
    COLUMNS: [(1, 8, 7), (1, 8, 4), (1, 8, 2), (1, 4, 7), (1, 4, 4), (1, 16, 1), (1, 8, 1), (1, 3, 1)],
}  # fmt: skip
# An upsampled layer has few inputs to hold, and so has room for these too.
_UPSAMPLED_TILES = {CHANNELS: [(4, 4, 4), (8, 4, 2)], COLUMNS: []}
_BLOCK_FILTERS = {CHANNELS: (8, 16, 32, 48, 64, 128), COLUMNS: (1, 2, 4, 8, 16, 32, 64)}
_THREADS_ACROSS, _THREADS_DOWN = (1, 2, 4, 7, 8, 14, 16, 32, 64, 128), (1, 2, 4, 7, 8)


@dataclass(frozen=True)
class Config(BoxTiling):
    thread_filters: SameBits[int]
    thread_columns: SameBits[int]
    thread_rows: SameBits[int]
    # The patch's unused columns on the left, which bring its start to a whole vector of the input.
    lead: int
    staged: Variant[SameBits[bool]]
    samples: Variant[SameBits[int]]


@common.remembered
class Geometry(BoxGeometry):
    """The patch, the threads and the registers that follow from a config."""

    def __init__(self, spec: KernelSpec, config: Config, chip: Chip) -> None:
        self.along, self.staged = _vector_axis(spec), config.staged
        self.tile = (config.thread_filters, config.thread_columns, config.thread_rows, 1)[: spec.rank + 1]
        self.workers = tuple(map(ceil_div, config.sizes(spec.window), self.tile))
        self.sweeps = three_sweeps(spec.window)
        across, down, _ = self.sweeps
        self.tap_rows = down.taps if _unrolls_rows(spec, chip) else 1
        self.input_rows = down.span(config.thread_rows) - (down.taps - self.tap_rows)
        self.input_columns = config.lead + across.span(config.thread_columns)
        # How a thread's reads along the patch's lines are aligned.
        step = across.start(config.thread_columns) if self.along == COLUMNS else config.thread_filters
        self.read_width = math.gcd(VECTOR_BYTES // spec.itemsize, step)

        run = column_run(spec.input, config.columns)
        whole = max(run, self.read_width if self.along == COLUMNS else 1)
        spans = round_up(config.lead + across.span(config.columns), whole), down.span(config.rows), self.sweeps[2].taps
        memory = SharedBox(spec.input.type, (config.filters, *spans[: spec.rank]), self.along)
        threads = round_up(math.prod(self.workers), chip.lanes)
        self.patch = Patch(spec.input, memory, threads, run, config.lead, spec.multiplier)
        tap_type = f16 if spec.product.fp16_sums else f32
        self.table: SharedBox = SharedBox(tap_type, (config.filters, *spec.window.taps[::-1]), CHANNELS, COLUMNS)

        live_rows = min(self.tap_rows, config.thread_rows * down.spacing)
        held = math.prod(self.tile) + config.thread_filters * (live_rows * across.taps + self.input_columns)
        registers = max(held + 36, 80 if config.staged else 64) + 16 * (spec.output.residual is not None)
        self.fit(spec, config, config.samples, registers + 8 * (config.samples > 1), chip)

    @property
    def products(self) -> int:
        """Those of one thread that are unrolled."""
        phases = math.prod(sweep.factor for sweep in self.sweeps)
        return math.prod(self.tile) * self.sweeps[0].taps * self.tap_rows // phases


def _unrolls_rows(spec: KernelSpec, chip: Chip) -> bool:
    return math.prod(spec.window.taps[-2:]) <= MAX_UNROLLED_TAPS[chip.vendor]


def _vector_axis(spec: KernelSpec) -> int:
    return COLUMNS if spec.input.along == "rows" else CHANNELS


def _block_sides(extent: int, side: int, counts: Ints) -> list[int]:
    """Multiples of a thread's side that waste little. Of those that span the extent, only the least."""
    spanning = round_up(extent, side)
    sides = {min(side * count, spanning) for count in counts}
    return common.least_wasteful(sorted(sides), extent)


def configs(problem: Problem, chip: Chip) -> Iterator[Config]:
    spec = common.check_supported(problem)
    if problem.channels != 1:
        raise Unsuitable(f"it takes only groups of one channel, not of {problem.channels}")
    if (
        problem.terms > (MAX_INT8_TERMS if problem.input.dtype == "int8" else IEEE_PROMOTION_TERMS)
        or spec.window.taps[-1] > MAX_ROW_TAPS
    ):
        raise Unsuitable(f"a filter of {spec.window.taps} is too large for it")
    along, (across, down, deep) = _vector_axis(spec), three_sweeps(spec.window)
    if deep.factor > 1 or (down.factor > 1 and not _unrolls_rows(spec, chip)):
        raise Unsuitable("it takes phases together only along the axes whose taps it unrolls")
    width, height, *_ = *common.extents(problem), 1
    for tile in _THREAD_TILES[along] + (_UPSAMPLED_TILES[along] if problem.upsampling else []):
        if tile[2] > height or tile[1] % across.factor or tile[2] % down.factor:
            continue
        sides = (
            common.least_wasteful(_BLOCK_FILTERS[along], problem.filters),
            _block_sides(width, tile[1], _THREADS_ACROSS),
            _block_sides(height, tile[2], _THREADS_DOWN),
        )
        for filters, columns, rows in itertools.product(*sides):
            workers = filters * columns * rows // math.prod(tile)
            # A tiny problem has no box that keeps a whole block busy.
            largest = (filters, columns, rows) == tuple(side[-1] for side in sides)
            if workers <= 512 and (workers >= 96 or largest):
                yield from _fittings(problem, spec, (filters, columns, rows, *tile), chip)


def _fittings(problem: Problem, spec: KernelSpec, sizes: Ints, chip: Chip) -> Iterator[Config]:
    filters, columns, rows, *tile = sizes
    along, lead = _vector_axis(spec), input_lead(problem, columns)
    crosswise = (spec.output.along == "rows") != (along == COLUMNS)
    narrow = along == COLUMNS and vector_width(spec, spec.output, COLUMNS, tile[1]) < tile[1]
    store_variants = (True,) if crosswise else (False, True) if narrow else (False,)
    for staged, samples in itertools.product(store_variants, common.sample_counts(problem, chip)):
        config = Config(filters, columns, rows, tile[0], tile[1], tile[2], lead, staged, samples)
        geometry = Geometry(spec, config, chip)
        if (
            geometry.products <= MAX_UNROLLED_PRODUCTS[chip.vendor]
            and math.prod(geometry.table.sizes) <= common.MAX_COPIES * geometry.threads
            and common.fits(problem, geometry)
        ):
            yield config


def work(problem: Problem, config: Config, chip: Chip) -> BoxWork:
    spec = spec_of(problem)
    geometry = Geometry(spec, config, chip)
    rounds, outputs = problem.terms // (geometry.sweeps[0].taps * geometry.tap_rows), math.prod(geometry.tile)
    inputs = rounds * geometry.input_rows * geometry.input_columns * config.thread_filters
    products, run = rounds * geometry.products, geometry.tile[geometry.along]
    width = vector_width(spec, spec.output, geometry.along, run)
    arithmetic = products / 2 + 2 * products / problem.taps[-1] if spec.product.fp16_sums else products + inputs
    reads = inputs / geometry.read_width + problem.terms * ceil_div(config.thread_filters, 4)
    return common.work(
        problem, geometry, chip, arithmetic, reads, direct_stores=outputs // width, scattered=width < run
    )

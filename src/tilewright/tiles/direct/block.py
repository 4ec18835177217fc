"""The skeleton of every direct kernel: a block copies a box's patch and taps, multiplies them, and stores the sums.

    block = BoxBlock(spec, geometry, chip)
    block.start_loads()
    for buffer, box in block:
        block.store(buffer, box, origin, multiply(buffer, block.taps), reach)

A block may take the same box in a few samples. Each patch is then copied while the one before is multiplied.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Sequence

from tilewright.lang import Int, Value, Variable, f32, grid, load, loop, minimum, parameter, shared, store, when
from tilewright.problem import Problem, ceil_div, round_up
from tilewright.targets import Chip
from tilewright.targets.capabilities import follow_previous_kernel
from tilewright.tiles.core.box_memory import CHANNELS, SharedBox, moved
from tilewright.tiles.core.pixels import Pixel
from tilewright.tiles.core.spec import KernelSpec
from tilewright.tiles.direct.box_copy import finish_copies
from tilewright.tiles.direct.box_loaders import Patch, load_taps
from tilewright.tiles.direct.box_writers import Runs, RunWriter, StagedWriter, staging
from tilewright.tiles.direct.boxes import Box, BoxTiling, box_grid, gaps, output_extents, own_box
from tilewright.tiles.epilogue.fallback import Reach, Sums, are_suspect, each_sum, exact_sum, is_in_doubt, recomputed
from tilewright.tiles.epilogue.terms import OutputTerms, Sum

# Copies whose rows straddle these lines of shared memory made 3x3 depthwise layers 10% slower on an H100.
LINE_BYTES = 128


class BoxGeometry:
    """What a direct kernel works out from its config. A subclass sets the fields, and then calls `fit`."""

    patch: Patch
    # The axis along which a thread's sums come in runs, and whether they leave through the patch's memory.
    along: int
    staged: bool = True
    # A depthwise filter's taps in shared memory, whose rows begin with so many zeros.
    table: SharedBox | None = None
    table_lead: int = 0

    def fit(self, spec: KernelSpec, tiling: BoxTiling, samples: int, registers: int, chip: Chip) -> None:
        self.tiling, self.samples, self.threads = tiling, samples, self.patch.thread_map.threads
        size_bytes = max(self.patch.memory.bytes, staging(spec, tiling, self.along).bytes if self.staged else 0)
        self.pitch_bytes = round_up(size_bytes, LINE_BYTES)
        self.buffers_bytes = size_bytes + (self.pitch_bytes if samples > 1 else 0)
        shared_bytes = self.buffers_bytes + (self.table.bytes if self.table else 0)
        self.blocks_per_sm = chip.blocks_per_sm(self.threads, registers, shared_bytes)

    def blocks(self, problem: Problem) -> int:
        return math.prod(box_grid(problem, self.tiling)) * ceil_div(problem.samples, self.samples)


def _by_place(runs: Runs, along: int) -> Sums:
    return {moved(offset, along, at): value for offset, run in runs.items() for at, value in enumerate(run)}


class BoxBlock:
    """One block of a direct kernel. `first` is its box in the first of its samples."""

    def __init__(self, spec: KernelSpec, geometry: BoxGeometry, chip: Chip) -> None:
        self._spec, self._geometry, self._chip = spec, geometry, chip
        grid(geometry.blocks, geometry.threads, blocks_per_sm=geometry.blocks_per_sm)
        own = own_box(spec.window, geometry.tiling)
        self.first = Box(own.first, own.sample * geometry.samples, own.thread)
        self._buffers = shared("patches", geometry.buffers_bytes, LINE_BYTES)
        self.taps = shared("taps", geometry.table.bytes if geometry.table else 0)

    def start_loads(self, first_channel: Value | None = None) -> None:
        """Starts copying the first patch and any taps. A depthwise patch's channels are numbered as the filters."""
        geometry, first, chip = self._geometry, self.first, self._chip
        self._first_channel = first.first[CHANNELS] if first_channel is None else first_channel
        follow_previous_kernel(chip)
        geometry.patch.load(self._buffers, first, self._first_channel, chip)
        if geometry.table:
            load_taps(self._spec.weight, geometry.table, self.taps, geometry.threads, first, chip, geometry.table_lead)

    def __iter__(self) -> Iterator[tuple[Value, Box]]:
        """Each box with its patch, once every copy that the block has started is done."""
        geometry, first = self._geometry, self.first
        if geometry.samples == 1:
            finish_copies(self._chip)
            yield self._buffers, first
            return
        count = minimum(parameter("samples", lambda problem: problem.samples) - first.sample, geometry.samples)
        for turn in loop(0, count, name="turn"):
            finish_copies(self._chip)
            with when(turn + 1 < count):
                following = self._buffers + (turn + 1 & 1) * geometry.pitch_bytes
                geometry.patch.load(
                    following, first.in_sample(first.sample + turn + 1), self._first_channel, self._chip
                )
            yield self._buffers + (turn & 1) * geometry.pitch_bytes, first.in_sample(first.sample + turn)

    def store(
        self, buffer: Value, box: Box, origin: Sequence[Value], runs: Runs, reach: Reach, filter_stop: Int | None = None
    ) -> None:
        """Recomputes in registers any sums in doubt, and stores those before the box's filter `filter_stop`."""
        spec, geometry, along = self._spec, self._geometry, self._geometry.along
        writer = self._staged_writer(buffer) if geometry.staged else RunWriter(spec, geometry.tiling, along)
        if spec.fallback:
            sum_at = functools.partial(self._sum_at, box, origin)
            exact = recomputed(spec.fallback, OutputTerms, _by_place(runs, along), sum_at, reach)
            runs = {first: [exact[moved(first, along, at)] for at in range(len(run))] for first, run in runs.items()}
        writer.store(box, origin, runs, filter_stop)

    def stage_and_store(
        self, buffer: Value, box: Box, origin: Sequence[Value], runs: Runs, reach: Reach, spoiled: Value | bool = False
    ) -> None:
        """For kernels with no register to spare: doubtful sums, or all if `spoiled`, are recomputed once staged."""
        writer, sums = self._staged_writer(buffer), _by_place(runs, self._geometry.along)
        writer.stage(origin, runs)
        if fallback := self._spec.fallback:
            with when(are_suspect(fallback, sums, reach) | spoiled):
                terms = OutputTerms(fallback)
                culprit = Variable("culprit", terms.middle)
                for _, offsets in each_sum(sums):
                    own, address = self._sum_at(box, origin, terms, offsets), writer.address(origin, offsets)
                    with when(own.wanted & (is_in_doubt(fallback, load(f32, address)) | spoiled)):
                        store(address, exact_sum(own, culprit))
        writer.store_staged(box)

    def _staged_writer(self, buffer: Value) -> StagedWriter:
        return StagedWriter(self._spec, self._geometry.tiling, self._geometry.along, buffer, self._geometry.threads)

    def _sum_at(self, box: Box, origin: Sequence[Value], terms: OutputTerms, offsets: Sequence[Int]) -> Sum:
        # Unless they seem to depend on the sample, the compiler works these out beforehand, and holds them throughout.
        window, origin = self._spec.window, [own + (box.sample >> 31) for own in origin]
        each_axis = zip(box.first, origin, offsets, gaps(window), strict=True)
        filter, *position = (first + (own + offset) * gap for first, own, offset, gap in each_axis)
        inside = (at < extent for at, extent in zip(position, output_extents(window)[1:], strict=True))
        return terms.of((), Pixel(position, box.sample, functools.reduce(operator.and_, inside)), filter)

"""What a box's sums need, brought to shared memory: the patch of inputs with its halo, and depthwise filters' taps."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.lang import Int, Value, constant, i64, parameter, u32
from tilewright.problem import Problem
from tilewright.targets import Chip
from tilewright.tiles.core.box_memory import CHANNELS, COLUMNS, SharedBox
from tilewright.tiles.core.input_view import InputView
from tilewright.tiles.core.spec import InputSpec, WeightSpec, spec_of
from tilewright.tiles.core.strided import Strided
from tilewright.tiles.core.thread_map import ThreadMap, TransposingThreadMap
from tilewright.tiles.direct.box_copy import Locate, copy_in
from tilewright.tiles.direct.boxes import Box, Sweep, sweeps

# A thread that transposes loads so many channels, and stores them together.
TRANSPOSED_CHANNELS = 4


def column_run(spec: InputSpec, columns: int) -> int:
    """How many neighbouring columns one load can bring, for boxes so wide."""
    sweep = sweeps(spec.window)[0]
    if spec.along != "rows" or spec.window.padding_mode != "zeros" or not sweep.is_dense:
        return 1
    return math.gcd(spec.row_run_bytes // spec.type.bytes, sweep.start(columns))


def input_lead(problem: Problem, columns: int) -> int:
    """The unused columns that bring the start of a patch of the input to a whole vector."""
    spec = spec_of(problem).input
    return -(problem.padding_before[-1] // spec.window.factors[0]) % column_run(spec, columns)


def _evenly_spaced(first: Int, count: Int, stride: Value) -> Locate:
    def locate(index: Value, distance: int) -> tuple[Value, Value]:
        at = index + first
        # As an unsigned number, a negative index is too large as well.
        inside = (at + distance).to(u32) < (count.to(u32) if isinstance(count, Value) else count)
        return at.to(i64) * stride + stride * distance, inside

    return locate


class Patch:
    """A box's inputs with their halo in shared `memory`, and how so many `threads` copy them there.

    It begins `lead` columns before the box's first tap: a negative lead leaves out padding. It has each channel
    `repeats` times over, and one load brings a `run` of neighbouring columns.
    """

    def __init__(self, spec: InputSpec, memory: SharedBox, threads: int, run: int, lead: int, repeats: int) -> None:
        self.spec, self.memory, self._lead, self._repeats = spec, memory, lead, repeats
        if spec.along != "rows":
            width = math.gcd(spec.channel_run_bytes // spec.type.bytes, memory.sizes[CHANNELS]) if repeats == 1 else 1
            self.thread_map = ThreadMap(memory.sizes, CHANNELS, width, threads)
        elif memory.along == COLUMNS or run == 1:
            self.thread_map = ThreadMap(memory.sizes, COLUMNS, run, threads)
        else:
            depth = math.gcd(memory.sizes[CHANNELS], TRANSPOSED_CHANNELS)
            self.thread_map = TransposingThreadMap(memory.sizes, COLUMNS, run, threads, depth)

    def load(self, address: Value, box: Box, first_channel: Value, chip: Chip) -> None:
        """Starts the copy. `finish_copies` completes it."""
        spec, input, zero = self.spec, InputView(self.spec), constant(0, i64)
        channels = parameter("input_channels", lambda problem: problem.input.shape[1])

        def channel(index: Value, distance: int) -> tuple[Value, Value]:
            at = (first_channel + index + distance) // self._repeats
            return input.at_channel(zero, at), at < channels

        def spatial(axis: int, sweep: Sweep) -> Locate:
            lead = 0 if axis else self._lead * sweep.dilation
            first, padding = box.first[1 + axis] * sweep.stride, input.window.padding[axis]
            corner = first // sweep.factor - padding // sweep.factor - lead
            if spec.window.padding_mode == "zeros" and sweep.is_dense:
                return _evenly_spaced(corner, input.window.input_size[axis], input.spatial[axis])
            return lambda index, distance: input.along(axis, corner + sweep.distance(index + distance))

        plain = self._repeats == 1 and not spec.block
        locators = [_evenly_spaced(first_channel, channels, input.channel) if plain else channel]
        locators += [spatial(*each) for each in enumerate(sweeps(spec.window))]
        copy_in(self.memory, address, spec.type, input.at_row(box.sample), locators, self.thread_map, box.thread, chip)


def load_taps(
    spec: WeightSpec, table: SharedBox, address: Value, threads: int, box: Box, chip: Chip, lead: int
) -> None:
    """Each row of the table begins `lead` columns before the filter's, and has zeros where the filter has no tap."""
    weight, thread_map = Strided.weight(spec), ThreadMap(table.sizes, COLUMNS, 1, threads)
    firsts: Sequence[Int] = box.first[CHANNELS], -lead, 0, 0
    counts: Sequence[Int] = parameter("filters", lambda problem: problem.filters), *spec.stored_taps[::-1]
    locators = [_evenly_spaced(*each) for each in zip(firsts, counts, (weight.row, *weight.spatial), strict=False)]
    copy_in(table, address, spec.type, weight.start(), locators, thread_map, box.thread, chip)

"""What a box's sums need, brought to shared memory: the patch of inputs with its halo, and depthwise filters' taps."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.lang import Int, Value, constant, i64, parameter, u32
from tilewright.problem import Problem
from tilewright.targets import Chip
from tilewright.tiles.core.box_memory import CHANNELS, COLUMNS, SharedBox
from tilewright.tiles.core.spec import KernelSpec, spec_of
from tilewright.tiles.core.strided import Strided
from tilewright.tiles.core.thread_map import ThreadMap, TransposingThreadMap
from tilewright.tiles.core.window import Window
from tilewright.tiles.direct.box_copy import Locate, copy_in
from tilewright.tiles.direct.boxes import Box, Sweep, sweeps

# A thread that transposes loads so many channels, and stores them together.
TRANSPOSED_CHANNELS = 4


def column_run(spec: KernelSpec, columns: int) -> int:
    """How many neighbouring columns one load can bring, for boxes so wide."""
    sweep = sweeps(spec)[0]
    if spec.input.along != "rows" or spec.padding_mode != "zeros" or not sweep.is_dense:
        return 1
    return math.gcd(spec.input.row_run_bytes // spec.itemsize, columns * sweep.stride)


def input_lead(problem: Problem, columns: int) -> int:
    """The unused columns that bring the start of a patch of the input to a whole vector."""
    return -problem.padding_before[-1] % column_run(spec_of(problem), columns)


def patch_thread_map(spec: KernelSpec, patch: SharedBox, run: int, repeats: int, threads: int) -> ThreadMap:
    """The patch has each channel `repeats` times over."""
    if spec.input.along == "rows":
        if patch.along == COLUMNS or run == 1:
            return ThreadMap(patch.sizes, COLUMNS, run, threads)
        depth = math.gcd(patch.sizes[CHANNELS], TRANSPOSED_CHANNELS)
        return TransposingThreadMap(patch.sizes, COLUMNS, run, threads, depth)
    width = math.gcd(spec.input.channel_run_bytes // spec.itemsize, patch.sizes[CHANNELS]) if repeats == 1 else 1
    return ThreadMap(patch.sizes, CHANNELS, width, threads)


def _evenly_spaced(first: Int, count: Int, stride: Value) -> Locate:
    def locate(index: Value, distance: int) -> tuple[Value, Value]:
        at = index + first
        # As an unsigned number, a negative index is too large as well.
        inside = (at + distance).to(u32) < (count.to(u32) if isinstance(count, Value) else count)
        return at.to(i64) * stride + stride * distance, inside

    return locate


def load_patch(
    spec: KernelSpec,
    patch: SharedBox,
    address: Value,
    thread_map: ThreadMap,
    box: Box,
    chip: Chip,
    first_channel: Value,
    repeats: int = 1,
    lead: int = 0,
) -> None:
    """The patch begins `lead` columns before the box's first tap. A negative lead leaves out padding."""
    input, window, zero = Strided("input", spec.input, spec.rank), Window(spec), constant(0, i64)
    channels = parameter("input_channels", lambda problem: problem.input.shape[1])

    def channel(index: Value, distance: int) -> tuple[Value, Value]:
        at = (first_channel + index + distance) // repeats
        return input.at_channel(zero, at), at < channels

    def spatial(axis: int, sweep: Sweep) -> Locate:
        corner = box.first[1 + axis] * sweep.stride - window.padding[axis] - (0 if axis else lead * sweep.dilation)
        if spec.padding_mode == "zeros" and sweep.is_dense:
            return _evenly_spaced(corner, window.input_size[axis], input.spatial[axis])

        def locate(index: Value, distance: int) -> tuple[Value, Value | bool]:
            at, exists = window.resolve(axis, corner + sweep.distance(index + distance))
            return at.to(i64) * input.spatial[axis], exists

        return locate

    plain = repeats == 1 and not spec.input.block
    locators = [_evenly_spaced(first_channel, channels, input.channel) if plain else channel]
    locators += [spatial(*each) for each in enumerate(sweeps(spec))]
    copy_in(
        patch,
        address,
        spec.input.type,
        input.start() + box.sample.to(i64) * input.row,
        locators,
        thread_map,
        box.thread,
        chip,
    )


def load_taps(
    spec: KernelSpec, table: SharedBox, address: Value, threads: int, box: Box, chip: Chip, lead: int = 0
) -> None:
    """Each row of the table begins `lead` columns before the filter's, and has zeros where the filter has no tap."""
    weight = Strided.weight(spec.weight, spec.taps, spec.flipped)

    firsts: Sequence[Int] = box.first[CHANNELS], -lead, 0, 0
    counts: Sequence[Int] = parameter("filters", lambda problem: problem.filters), *spec.taps[::-1]
    locators = [_evenly_spaced(*each) for each in zip(firsts, counts, (weight.row, *weight.spatial), strict=False)]
    copy_in(
        table,
        address,
        spec.weight.type,
        weight.start(),
        locators,
        ThreadMap(table.sizes, COLUMNS, 1, threads),
        box.thread,
        chip,
    )

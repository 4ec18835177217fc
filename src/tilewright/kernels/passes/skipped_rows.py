"""Follows a mainloop that has skipped the rows of taps which see only padding, and stores the NaNs that it missed.

A padded zero times an Inf or NaN is NaN. So a block scans one row of one filter. A warp that finds a weight which is
not finite stores NaN in each of that filter's outputs from which the row sees padding. In 3-D, read slices for rows.
"""

from __future__ import annotations

import math

from tilewright.kernels.core.plan import Pass, traced
from tilewright.lang import (
    Variable,
    block_index,
    constant,
    f32,
    grid,
    loop,
    multiply_add,
    parameter,
    store,
    thread_index,
    unpack,
    when,
)
from tilewright.problem import Problem, ceil_div
from tilewright.targets import Chip
from tilewright.targets.capabilities import follow_previous_kernel
from tilewright.targets.nvidia.threads import any_lane
from tilewright.tiles.core.pixels import LinearPixels
from tilewright.tiles.core.spec import KernelSpec, spec_of
from tilewright.tiles.core.strided import Strided, chunk_channels, finish_chunk, load_chunks
from tilewright.tiles.core.thread_map import digits
from tilewright.tiles.core.window import Window
from tilewright.tiles.epilogue.epilogue import Epilogue
from tilewright.tiles.epilogue.fallback import is_nan

THREADS, CHUNKS_IN_FLIGHT = 128, 4


def skipped_rows(spec: KernelSpec, chip: Chip) -> None:
    rows, row_taps = spec.window.taps[0], spec.window.taps[:0:-1]
    type, width = spec.weight.type, chunk_channels(spec.weight.type)
    weight, output, window = Strided.weight(spec.weight), Strided("output", spec.output), Window(spec.window)
    runs, epilogue = LinearPixels(spec.window, chip.lanes), Epilogue(spec.output)
    channels = parameter("channels", lambda problem: problem.channels)
    chunks = parameter("row_chunks", lambda problem: ceil_div(problem.channels, width) * math.prod(row_taps))
    grid(lambda problem: problem.filters * rows, THREADS)
    filter, row, thread = block_index() // rows, block_index() % rows, thread_index()

    # Each weight times zero, added up. The mainloop has waited for whatever wrote them, so this may overlap its end.
    probe = Variable("probe", 0.0)
    for first in loop(0, chunks, THREADS * CHUNKS_IN_FLIGHT, "first_chunk"):
        loaded = []
        for index in (first + thread + each * THREADS for each in range(CHUNKS_IN_FLIGHT)):
            *tap, chunk = digits(index, (*row_taps, 1))
            address = weight.moved(weight.at_row(filter), [*tap, row])
            loaded += load_chunks(weight, type, address, chunk * width, 1, True, channels - chunk * width)
        for value in (each for chunk in loaded for each in unpack(finish_chunk(chunk, type, None), type)):
            probe.set(multiply_add(value.to(f32), 0.0, probe))

    follow_previous_kernel(chip)
    with when(any_lane(is_nan(probe))):
        value = epilogue.apply(constant(math.nan, f32), epilogue.terms(filter), None).to(spec.output.type)
        for tile in loop(0, parameter("tiles", runs.count), name="tile"):
            pixel = runs.pixel(tile, thread % chip.lanes)
            _, inside = window.resolve(spec.rank - 1, window.corner(pixel.position)[-1] + row * window.dilation[-1])
            address = output.at_channel(output.pixel((), pixel.sample, pixel.position), filter)
            store(address, value, pixel.exists & ~inside)


def step(problem: Problem, chip: Chip) -> Pass:
    """It is estimated to take no time, since the cost model does not count the larger saving that it pays for."""
    return Pass(lambda: 0, lambda _: traced(skipped_rows, spec_of(problem), chip).bind(problem))

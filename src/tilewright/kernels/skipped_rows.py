"""Follows a mainloop that has skipped the rows of taps which see only padding, and stores the NaNs that it missed.

A padded zero times an Inf or NaN is NaN. So a block scans one row of one filter, and if a weight there is not finite,
it stores NaN in each of that filter's outputs from which the row sees padding. In three dimensions, rows are slices.
"""

from __future__ import annotations

from tilewright.lang import (
    Variable,
    block_index,
    f32,
    grid,
    i64,
    load,
    loop,
    multiply_add,
    parameter,
    shared,
    store,
    sync_block,
    thread_index,
    u32x4,
    unpack,
    when,
)
from tilewright.targets import Chip
from tilewright.targets.capabilities import follow_previous_kernel
from tilewright.tiles.epilogue import Epilogue
from tilewright.tiles.fallback import is_nan
from tilewright.tiles.form import Form
from tilewright.tiles.pixels import Runs
from tilewright.tiles.spread import digits
from tilewright.tiles.strided import Strided
from tilewright.tiles.window import Window

THREADS, LOADS_IN_FLIGHT = 128, 16


def skipped_rows(form: Form, chip: Chip) -> None:
    rows, row_taps = form.taps[0], form.taps[:0:-1]
    weight, output, window = Strided.weight(form.weight, form.taps, False), Strided.output(form), Window(form)
    runs, epilogue = Runs(form, THREADS), Epilogue(form)
    row_weights = parameter("row_weights", lambda problem: problem.terms // rows)
    grid(lambda problem: problem.filters * rows, THREADS)
    filter, row, thread = block_index() // rows, block_index() % rows, thread_index()
    probes = shared("probes", THREADS * f32.bytes)
    follow_previous_kernel(chip)

    # Each weight times zero, added up.
    probe = Variable("probe", 0.0)
    for first in loop(0, row_weights, THREADS * LOADS_IN_FLIGHT, "first_weight"):
        values = []
        for index in (first + thread + each * THREADS for each in range(LOADS_IN_FLIGHT)):
            *tap, channel = digits(index, (*row_taps, 1))
            address = weight.moved(weight.start() + filter.to(i64) * weight.row, [*tap, row])
            values.append(load(form.weight.type, weight.at_channel(address, channel), index < row_weights))
        for value in values:
            probe.set(multiply_add(value.to(f32), 0.0, probe))
    store(probes + thread * f32.bytes, probe)
    sync_block()
    total = sum(
        each for at in range(0, THREADS * f32.bytes, u32x4.bytes) for each in unpack(load(u32x4, probes + at), f32)
    )

    with when(is_nan(total)):
        value = epilogue.apply(total, epilogue.terms(filter), None).to(form.output.type)
        for tile in loop(0, parameter("tiles", runs.count), name="tile"):
            pixel = runs.pixel(tile, thread)
            _, inside = window.resolve(form.rank - 1, window.corner(pixel.position)[-1] + row * window.dilation[-1])
            address = output.at_channel(output.pixel((), pixel.sample, pixel.position), filter)
            store(address, value, pixel.exists & ~inside)

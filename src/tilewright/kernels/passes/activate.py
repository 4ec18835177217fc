"""An activation as a pass, for a kernel whose epilogue cannot sum over the channels or store a second output.

Tiles:    a pixel for each run of `lanes` lanes, which take its vectors of channels in turns.
Memory:   each sum over the channels reads the pixel again, from L1. The preactivation may be the output itself.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from tilewright.kernels.core.plan import Pass, traced
from tilewright.kernels.passes.cost import pass_cost
from tilewright.lang import (
    Launch,
    Value,
    Variable,
    block_index,
    f32,
    grid,
    load,
    loop,
    pack,
    parameter,
    select,
    store,
    thread_index,
    unpack,
)
from tilewright.lang.reductions import lanes_sum
from tilewright.problem import Problem, ceil_div
from tilewright.targets import Chip
from tilewright.targets.capabilities import follow_previous_kernel
from tilewright.tiles.core.access import Access
from tilewright.tiles.core.divide import Divisor, unravel
from tilewright.tiles.core.pixels import LinearPixels
from tilewright.tiles.core.spec import KernelSpec, spec_of
from tilewright.tiles.core.strided import Strided
from tilewright.tiles.epilogue.epilogue import Epilogue, Terms

THREADS, LANE_VECTORS = 256, 4


def _width(source: Access, output: Access) -> int:
    """The channels in a vector."""
    return min(source.vector_bytes, output.vector_bytes) // output.type.bytes


def activate(spec: KernelSpec, lanes: int, chip: Chip) -> None:
    assert spec.output.preactivation
    threads, type, width = min(THREADS, chip.threads), spec.output.type, _width(spec.output.preactivation, spec.output)
    runs, epilogue = LinearPixels(spec.window, threads // lanes), Epilogue(spec.output)
    source, output = Strided("preactivation", spec.output.preactivation), Strided("output", spec.output)
    channels = parameter("channels", lambda problem: problem.output.shape[1])
    filters = parameter("filters", lambda problem: problem.filters)
    grid(lambda problem: runs.count(problem) * problem.batches, threads)

    def batch_size(axis: int) -> Divisor:
        return Divisor.declare("batch", lambda problem: problem.output.batch[axis][0])

    sizes = [Divisor.declare("runs", runs.count), *map(batch_size, range(spec.output.batch_axes))]
    run, *batch = unravel(block_index(), sizes[:-1])
    pixel, vector = runs.pixel(run, thread_index() // lanes), spec.output.vector(most=width)
    read, written = (each.pixel(batch, pixel.sample, pixel.position) for each in (source, output))
    follow_previous_kernel(chip)

    def vectors() -> Iterator[tuple[Value, Value, list[tuple[Value, Terms]]]]:
        """Each one's first channel and its mask, and its values with their terms."""
        for first in loop(0, channels, lanes * width, "channel"):
            inside = pixel.exists & ((channel := first + thread_index() % lanes * width) < channels)
            values = unpack(load(vector, source.at_channel(read, channel), inside), type)
            yield channel, inside, [(each.to(f32), epilogue.terms(channel + at)) for at, each in enumerate(values)]

    def summed(summand: Callable[[Value, Terms], Value]) -> Value:
        total = Variable("total", 0.0)
        for channel, _, values in vectors():
            for at, each in enumerate(values):
                total += select(channel + at < filters, summand(*each), 0.0)
        return lanes_sum(total, lanes)

    sums = epilogue.channel_sums(summed)
    for channel, inside, values in vectors():
        results = [epilogue.activate(value, {**terms, **sums}).to(type) for value, terms in values]
        store(output.at_channel(written, channel), pack(results), inside)


def step(problem: Problem, chip: Chip) -> Pass:
    """The kernel before has left the activation's argument in the preactivation, or else in the output."""
    epilogue = problem.epilogue
    kept = {name: getattr(epilogue, name) for name in ("activation", *(each.name for each in epilogue.terms))}
    own = replace(problem, epilogue=type(epilogue)(preactivation=problem.preactivation or problem.output, **kept))

    def launch(_: int) -> Launch:
        output = (spec := spec_of(own)).output
        assert output.preactivation
        vectors = ceil_div(problem.output.shape[1], _width(output.preactivation, output) * LANE_VECTORS)
        lanes = 1 if output.along == "rows" else min(1 << (vectors - 1).bit_length(), chip.lanes)
        return traced(activate, spec, lanes, chip).bind(own)

    return Pass(pass_cost("activate", 2 * problem.output.bytes, chip), launch)

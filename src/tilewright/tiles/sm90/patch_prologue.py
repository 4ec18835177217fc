"""A prologue in the loader: six of the producers' warps apply it to each patch, in place, before wgmma reads that.

A thread keeps to one 16-byte chunk of the channels, so it loads its terms once for each patch:

    thread     0 .. 7       8 .. 15      ...   184 .. 191        (64 channels)
    chunk      0 .. 7       0 .. 7             0 .. 7
    pixels     0, 24 ..     1, 25 ..           23, 47 ..

The arithmetic is that of the separate pass. A patch at an image's edge then gets the zeros of its padding back.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce

from tilewright.lang import (
    Value,
    constant,
    f32,
    load,
    loop,
    pack,
    parameter,
    select,
    store,
    u32,
    u32x4,
    unpack,
    when,
)
from tilewright.problem import Problem, ceil_div, round_up
from tilewright.problem.prologue import PrologueSpec
from tilewright.targets.nvidia import stmatrix
from tilewright.targets.nvidia.swizzle import CHUNK_BYTES, swizzled
from tilewright.targets.nvidia.threads import LANES, WARPGROUP_WARPS
from tilewright.tiles.core.access import run_bytes
from tilewright.tiles.core.sample_terms import SampleTerms
from tilewright.tiles.core.spec import InputSpec
from tilewright.tiles.core.thread_map import digits
from tilewright.tiles.epilogue.epilogue import through_prologue
from tilewright.tiles.sm90.pipeline import TransformPipeline
from tilewright.tiles.sm90.roles import CooperativeRoles, RegisterBudget
from tilewright.tiles.sm90.tma_loaders import PatchLoader, Source

# The first two of the producers' warps start the copies.
FIRST_WARP = 2

# A warp alone waits for its own instructions, and two were too few to keep up with wgmma.
BUDGET = RegisterBudget(producer_groups=2, producer_registers=64, consumer_registers=192)
WARPS = BUDGET.producer_groups * WARPGROUP_WARPS - FIRST_WARP

CHUNK_CHANNELS, CHUNKS_IN_FLIGHT = 8, 2

# Those of an activation's steps that take the special function unit, which two of the warps may share.
_SPECIAL = "divide", "exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "tanh", "sin", "cos", "floor", "rint"


def takes(problem: Problem) -> bool:
    terms = problem.prologue.terms.values() if problem.prologue else ()
    in_vectors = problem.channels % CHUNK_CHANNELS == 0 and all(run_bytes(each, 1) == CHUNK_BYTES for each in terms)
    return in_vectors and problem.input.itemsize == 2 and problem.groups == 1


def patch_cycles(prologue: PrologueSpec, patch_bytes: int) -> float:
    """What the warps take for one patch, from a few timings on an H100. They mostly wait, whatever the function."""
    steps = prologue.activation.steps if prologue.activation else ()
    each_value = max(32 if prologue.terms else 24, 16 * sum(name in _SPECIAL for name, *_ in steps), 2 * len(steps))
    chunks = round_up(ceil_div(patch_bytes, WARPS * LANES * CHUNK_BYTES), CHUNKS_IN_FLIGHT)
    return chunks * CHUNK_CHANNELS * each_value


def _inside(position: Sequence[Value], sizes: Sequence[Value]) -> Value:
    """A negative index, taken as unsigned, is past every size."""
    return reduce(operator.and_, (at.to(u32) < size.to(u32) for at, size in zip(position, sizes, strict=False)))


class PatchPrologue:
    """Transforms the patches that `loader` brings into the `pipeline`."""

    def __init__(
        self, spec: InputSpec, roles: CooperativeRoles, pipeline: TransformPipeline, loader: PatchLoader
    ) -> None:
        assert spec.prologue
        self._type, self._activation, self._pipeline, self._loader = (
            spec.type,
            spec.prologue.activation,
            pipeline,
            loader,
        )
        self._terms = {name: SampleTerms(name, type) for name, type in spec.prologue.terms}
        self._channels = parameter("channels", lambda problem: problem.channels)
        self._samples = parameter("samples", lambda problem: problem.samples)
        self._row_bytes = loader.layout.depth * spec.type.bytes
        thread, chunks = (roles.producer_warp - FIRST_WARP) * LANES + roles.lane, self._row_bytes // CHUNK_BYTES
        self._first_pixel, self._pixel_step, self._chunk = thread // chunks, WARPS * LANES // chunks, thread % chunks
        # The step is a multiple of 8 pixels, after which the swizzle repeats.
        self._offset = swizzled(thread * CHUNK_BYTES, self._row_bytes).named("chunk_offset")

    def _transformed(self, chunk: Value, terms: dict[str, list[Value]]) -> Value:
        values = [each.to(f32) for each in unpack(chunk, self._type)]
        values = through_prologue(self._activation, values, terms.get("in_scale"), terms.get("in_shift"))
        return pack([stmatrix.pack(self._type, *pair) for pair in zip(values[::2], values[1::2], strict=True)])

    def _transform(self, start: Value, pixels: Value, terms: dict[str, list[Value]]) -> None:
        """This thread's chunks, as far as so many pixels past its first."""
        for first in loop(0, self._loader.layout.rows, CHUNKS_IN_FLIGHT * self._pixel_step, "patch_pixel"):
            offsets = [first + index * self._pixel_step for index in range(CHUNKS_IN_FLIGHT)]
            places = [(start + offset * self._row_bytes, pixels > offset) for offset in offsets]
            for (address, exists), chunk in [(place, load(u32x4, *place)) for place in places]:
                store(address, self._transformed(chunk, terms), exists)

    def _restore_padding(self, start: Value, pixels: Value, corner: Sequence[Value]) -> None:
        sizes, patch_size = self._loader.window.input_size, self._loader.size
        last = [at + (size - 1) for at, size in zip(corner, patch_size, strict=False)]
        with when(~_inside([*corner[:2], *last], [*sizes[:2], *sizes[:2]])):
            for offset in loop(0, self._loader.layout.rows, self._pixel_step, "patch_pixel"):
                position = [*map(operator.add, corner, digits(self._first_pixel + offset, patch_size))]
                zeros = pack([constant(0, u32)] * 4)
                store(start + offset * self._row_bytes, zeros, (pixels > offset) & ~_inside(position, sizes))

    def apply(self, source: Source, first_channel: Value, slice_tap: Sequence[Value]) -> None:
        """To the next patch, which the loader was given these arguments for."""
        *corner, sample = self._loader.corner(source, slice_tap)
        channel, slices = first_channel + self._chunk * CHUNK_CHANNELS, self._loader.window.input_size[2:]
        exists = _inside([channel, sample, *corner[2:]], [self._channels, self._samples, *slices])
        loaded = {name: each.load_run(sample, channel, exists, CHUNK_CHANNELS) for name, each in self._terms.items()}
        pixels = select(exists, self._loader.layout.rows - self._first_pixel, 0).named("own_pixels")
        with self._pipeline.transformer_wait() as stage:
            start = stage[self._loader].address + self._offset
            self._transform(start, pixels, {name: [each.to(f32) for each in terms] for name, terms in loaded.items()})
            self._restore_padding(start, pixels, corner)

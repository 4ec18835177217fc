"""A prologue in the loader: the producers' idle warps apply it to each patch, in place, before wgmma reads that.

A thread keeps to one 16-byte chunk of the channels, so it loads its terms once for each patch:

    thread     0 .. 7       8 .. 15      ...   56 .. 63         (64 channels)
    chunk      0 .. 7       0 .. 7             0 .. 7
    pixels     0, 8, 16 ..  1, 9, 17 ..        7, 15, 23 ..

What TMA has filled with zeros is not stored again, so padding stays zero. The arithmetic is that of the separate pass.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence

from tilewright.lang import Value, Variable, f32, load, loop, pack, parameter, store, u32x4, unpack
from tilewright.problem import Problem, ceil_div
from tilewright.problem.activations import Activation
from tilewright.targets.nvidia import stmatrix
from tilewright.targets.nvidia.swizzle import CHUNK_BYTES, swizzled
from tilewright.targets.nvidia.threads import LANES, WARPGROUP_WARPS
from tilewright.tiles.core.sample_terms import SampleTerms
from tilewright.tiles.core.spec import InputSpec
from tilewright.tiles.core.thread_map import digits
from tilewright.tiles.epilogue.epilogue import through_prologue
from tilewright.tiles.sm90.pipeline import TransformPipeline
from tilewright.tiles.sm90.roles import CooperativeRoles
from tilewright.tiles.sm90.tma_loaders import PatchLoader, Source

# The first two of the producers' warps start the copies.
FIRST_WARP = 2
WARPS = WARPGROUP_WARPS - FIRST_WARP

CHUNK_CHANNELS, CHUNKS_AT_ONCE = 8, 2

# Those of an activation's steps that take the special function unit, and so eight cycles of a warp.
_SPECIAL = "divide", "exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "tanh", "sin", "cos", "floor", "rint"


def takes(problem: Problem) -> bool:
    return problem.input.itemsize == 2 and problem.groups == 1 and problem.channels % CHUNK_CHANNELS == 0


def patch_cycles(activation: Activation | None, patch_bytes: int) -> float:
    """What the warps take for one patch, counted from their instructions."""
    names = [name for name, *_ in activation.steps if name != "constant"] if activation else []
    each_value = max(1.5 * (4 + len(names)), 9 * sum(name in _SPECIAL for name in names))
    return ceil_div(patch_bytes, WARPS * LANES * CHUNK_BYTES) * CHUNK_CHANNELS * each_value


def _inside(position: Sequence[Value], sizes: Sequence[Value], exists: Value) -> Value:
    for at, size in zip(position, sizes, strict=False):
        exists &= (at >= 0) & (at < size)
    return exists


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

    def apply(self, source: Source, first_channel: Value, slice_tap: Sequence[Value]) -> None:
        """To the next patch, which the loader was given these arguments for."""
        *corner, sample = self._loader.corner(source, slice_tap)
        channel, layout, step = first_channel + self._chunk * CHUNK_CHANNELS, self._loader.layout, self._pixel_step
        sizes = self._loader.window.input_size
        exists = _inside(corner[2:], sizes[2:], (channel < self._channels) & (sample < self._samples))
        loaded = {
            name: [each.load(sample, channel, exists, index) for index in range(CHUNK_CHANNELS)]
            for name, each in self._terms.items()
        }
        with self._pipeline.transformer_wait() as stage:
            terms = {name: [each.to(f32) for each in values] for name, values in loaded.items()}
            start = stage[self._loader].address + self._offset

            def chunk_at(offset: Value | int) -> Value:
                return load(u32x4, start + offset * self._row_bytes, self._first_pixel + offset < layout.rows)

            # While wgmma keeps shared memory busy a load from it waits long, so each starts a turn early.
            ahead = [Variable("next_chunk", chunk_at(index * step)) for index in range(CHUNKS_AT_ONCE)]
            for first in loop(0, layout.rows, CHUNKS_AT_ONCE * step, "patch_pixel"):
                offsets, chunks = (
                    [first + index * step for index in range(CHUNKS_AT_ONCE)],
                    [each.frozen() for each in ahead],
                )
                for each, offset in zip(ahead, offsets, strict=True):
                    each.set(chunk_at(offset + CHUNKS_AT_ONCE * step))
                for offset, chunk in zip(offsets, chunks, strict=True):
                    pixel = self._first_pixel + offset
                    position = [*map(operator.add, corner, digits(pixel, self._loader.size))]
                    inside = _inside(position, sizes, exists & (pixel < layout.rows))
                    store(start + offset * self._row_bytes, self._transformed(chunk, terms), inside)

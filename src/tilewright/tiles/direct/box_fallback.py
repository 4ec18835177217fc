"""The slow path for NaN sums (tiles/epilogue/fallback.py) in the direct kernels, in registers or in shared memory."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from tilewright.lang import Int, Value, Variable, f32, load, store, when
from tilewright.tiles.core.box_memory import moved
from tilewright.tiles.core.pixels import Pixel
from tilewright.tiles.core.spec import KernelSpec
from tilewright.tiles.direct.box_writers import Runs, StagedWriter
from tilewright.tiles.direct.boxes import Box, gaps, output_extents
from tilewright.tiles.epilogue.fallback import Reach, Sums, are_suspect, each_sum, exact_sum, is_nan, recomputed
from tilewright.tiles.epilogue.terms import OutputTerms, Sum


def _by_place(runs: Runs, along: int) -> Sums:
    return {moved(offset, along, at): value for offset, run in runs.items() for at, value in enumerate(run)}


def _sum_in_box(spec: KernelSpec, box: Box, origin: Sequence[Value], terms: OutputTerms, offsets: Sequence[Int]) -> Sum:
    # Unless they seem to depend on the sample, the compiler works these out beforehand, and holds them throughout.
    each_axis = zip(box.first, [own + (box.sample >> 31) for own in origin], offsets, gaps(spec), strict=True)
    filter, *position = (first + (own + offset) * gap for first, own, offset, gap in each_axis)
    inside = (at < extent for at, extent in zip(position, output_extents(spec)[1:], strict=True))
    return terms.of((), Pixel(position, box.sample, functools.reduce(operator.and_, inside)), filter)


def exact_runs(spec: KernelSpec, box: Box, origin: Sequence[Value], runs: Runs, along: int, reach: Reach) -> Runs:
    """A direct kernel's runs along one axis, with the sums that are NaN recomputed."""
    if not spec.fallback:
        return runs
    sum_at = functools.partial(_sum_in_box, spec, box, origin)
    exact = recomputed(spec.fallback, OutputTerms, _by_place(runs, along), sum_at, reach)
    return {offset: [exact[moved(offset, along, at)] for at in range(len(run))] for offset, run in runs.items()}


def exact_staged(
    spec: KernelSpec,
    writer: StagedWriter,
    box: Box,
    origin: Sequence[Value],
    runs: Runs,
    reach: Reach,
    spoiled: Value | bool = False,
) -> None:
    """The same in place, for runs that the writer has staged. If they are `spoiled`, all are recomputed."""
    if not spec.fallback:
        return
    sums = _by_place(runs, writer.staging.along)
    with when(are_suspect(spec.fallback, sums, reach) | spoiled):
        terms = OutputTerms(spec.fallback)
        culprit = Variable("culprit", terms.middle)
        for _, offsets in each_sum(sums):
            own, address = _sum_in_box(spec, box, origin, terms, offsets), writer.address(origin, offsets)
            with when(own.wanted & (is_nan(load(f32, address)) | spoiled)):
                store(address, exact_sum(own, culprit))

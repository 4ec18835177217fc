"""Epilogue stores for the direct kernels: straight from registers, or through shared memory.

The second is for sums that lie across the output, or whose lanes would each store only part of a 32-byte sector. An
H100 takes about 46 such stores a nanosecond, at 16 bytes each a quarter of its bandwidth.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache

from tilewright.lang import Int, Value, f32, i64, load, minimum, pack, store, sync_block, unpack, when
from tilewright.problem import Ints
from tilewright.tiles.core.access import Access
from tilewright.tiles.core.box_memory import CHANNELS, COLUMNS, SharedBox, moved, run_type
from tilewright.tiles.core.spec import KernelSpec
from tilewright.tiles.core.strided import Strided
from tilewright.tiles.core.thread_map import ThreadMap
from tilewright.tiles.direct.boxes import Box, BoxTiling, gaps, output_extents, sweeps
from tilewright.tiles.epilogue.epilogue import Epilogue, Terms

# A thread's sums: runs along one axis, each by its offset from the thread's origin in the box.
Runs = Mapping[Ints, Sequence[Value]]

# The outputs whose residuals a thread loads before it waits for any.
_BATCH_OUTPUTS = 32


def vector_width(spec: KernelSpec, access: Access, along: int, run: int) -> int:
    """How many elements of an aligned run one access can move."""
    if along == CHANNELS:
        return math.gcd(access.channel_run_bytes // access.type.bytes, run)
    return math.gcd(access.row_run_bytes // access.type.bytes, run) if sweeps(spec.window)[0].gap == 1 else 1


class RunWriter:
    """Each thread applies the epilogue to its own runs and stores them, as vectors where the tensor allows."""

    def __init__(self, spec: KernelSpec, tiling: BoxTiling, along: int) -> None:
        self._spec, self._sizes = spec, tiling.sizes(spec.window)
        self._along, self._epilogue = along, Epilogue(spec.output)
        self._output = Strided("output", spec.output)
        self._residual = Strided("residual", spec.output.residual) if spec.output.residual else None
        self._extents, self._gaps = output_extents(spec.window), gaps(spec.window)

    def store(self, box: Box, origin: Sequence[Value], runs: Runs, filter_stop: Int | None = None) -> None:
        """Sums from the box's filter `filter_stop` on are dropped."""
        length = len(next(iter(runs.values())))
        self._store(box, origin, list(runs), length, lambda offset, _: runs[offset], filter_stop)

    def _store(
        self,
        box: Box,
        origin: Sequence[Value],
        offsets: Sequence[Ints],
        length: int,
        sums_at: Callable[[Ints, Value], Sequence[Value]],
        filter_stop: Int | None,
    ) -> None:
        stops = [self._sizes[CHANNELS] if filter_stop is None else filter_stop, *self._sizes[1:]]
        firsts = [first + own * gap for first, own, gap in zip(box.first, origin, self._gaps, strict=True)]
        rooms = [
            minimum(extent - first, (stop - own) * gap)
            for extent, first, stop, own, gap in zip(self._extents, firsts, stops, origin, self._gaps, strict=True)
        ]

        @cache
        def exists(offset: Ints) -> Value:
            axis = len(origin) - len(offset)
            inside = rooms[axis] > offset[0] * self._gaps[axis]
            return inside & exists(offset[1:]) if offset[1:] else inside

        @cache
        def address(tensor: Strided, offset: Ints) -> Value:
            if not offset:
                return tensor.at_row(box.sample)
            axis, outer = len(origin) - len(offset), address(tensor, offset[1:])
            distance, stride = offset[0] * self._gaps[axis], (tensor.channel, *tensor.spatial)[axis]
            if axis == CHANNELS and tensor.access.block:
                return tensor.at_channel(outer, firsts[axis] + distance)
            return outer + firsts[axis].to(i64) * stride + stride * distance

        @cache
        def terms(filter: int) -> Terms:
            return self._epilogue.terms(firsts[CHANNELS] + filter)

        def along(offset: Ints, by: int) -> Ints:
            return moved(offset, self._along, by)

        def residuals(offset: Ints) -> Sequence[Value | None]:
            if self._residual is None:
                return [None] * length
            type = self._residual.access.type
            width = vector_width(self._spec, self._residual.access, self._along, length)
            places, wanted = (along(offset, at) for at in range(0, length, width)), self._epilogue.adds_residual
            runs = [load(run_type(type, width), address(self._residual, at), exists(at) & wanted) for at in places]
            return [value for run in runs for value in unpack(run, type)]

        width, pending = vector_width(self._spec, self._spec.output, self._along, length), iter(offsets)
        while batch := {
            offset: residuals(offset) for offset in itertools.islice(pending, max(_BATCH_OUTPUTS // length, 1))
        }:
            for offset, added in batch.items():
                values = [
                    self._epilogue.apply(total, terms(along(offset, at)[CHANNELS]), added[at]).to(
                        self._spec.output.type
                    )
                    for at, total in enumerate(sums_at(offset, exists(offset)))
                ]
                for at in range(0, length, width):
                    place = along(offset, at)
                    store(address(self._output, place), pack(values[at : at + width]), exists(place))


def staging(spec: KernelSpec, tiling: BoxTiling, along: int) -> SharedBox:
    """For sums that come in runs along this axis. Those for a channels-first output always lie in planes: lanes that
    read runs of columns from pixels would all meet in a few banks."""
    if along == CHANNELS and spec.output.along == "rows":
        return SharedBox(f32, tiling.sizes(spec.window), COLUMNS, staggered=CHANNELS)
    return SharedBox(f32, tiling.sizes(spec.window), along, staggered=(along + 1) % (spec.rank + 1))


def staged_thread_map(spec: KernelSpec, tiling: BoxTiling, threads: int) -> ThreadMap:
    along, sizes = COLUMNS if spec.output.along == "rows" else CHANNELS, tiling.sizes(spec.window)
    return ThreadMap(sizes, along, vector_width(spec, spec.output, along, math.gcd(sizes[along], 8)), threads)


class StagedWriter(RunWriter):
    """The block gathers its sums in `buffer`, which may be the patch, and then takes runs that suit the output."""

    def __init__(self, spec: KernelSpec, tiling: BoxTiling, along: int, buffer: Value, threads: int) -> None:
        self._thread_map, self.staging = staged_thread_map(spec, tiling, threads), staging(spec, tiling, along)
        self._buffer, self._runs_along = buffer, along
        super().__init__(spec, tiling, self._thread_map.along)

    def store(self, box: Box, origin: Sequence[Value], runs: Runs, filter_stop: Int | None = None) -> None:
        self.stage(origin, runs, filter_stop)
        self.store_staged(box)

    def address(self, origin: Sequence[Value], offset: Sequence[Int]) -> Value:
        return self._buffer + self.staging.offset(origin) + self.staging.offset(offset)

    def stage(self, origin: Sequence[Value], runs: Runs, filter_stop: Int | None = None) -> None:
        sync_block()
        corner = self.address(origin, ())
        for offset, sums in runs.items():
            wanted = True if filter_stop is None else origin[CHANNELS] + offset[CHANNELS] < filter_stop
            width = len(sums) if self._runs_along == self.staging.along else 1
            for at in range(0, len(sums), width):
                place = corner + self.staging.offset(moved(offset, self._runs_along, at))
                self.staging.write(place, sums[at : at + width], wanted)

    def store_staged(self, box: Box) -> None:
        thread_map, staged, thread = self._thread_map, self.staging, box.thread
        sync_block()
        with when(thread < thread_map.busy_threads):
            origin = thread_map.origin(thread)
            corner = self._buffer + staged.offset(origin)

            def sums_at(offset: Ints, exists: Value) -> list[Value]:
                first = corner + staged.offset(offset)
                if thread_map.along == staged.along:
                    return staged.read(first, thread_map.width, thread_map.width, exists)
                return [
                    load(f32, first + at * staged.pitches[thread_map.along], exists) for at in range(thread_map.width)
                ]

            self._store(box, origin, thread_map.offsets(), thread_map.width, sums_at, None)

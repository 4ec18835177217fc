"""Epilogue stores by threads, for any layout and type, on any target.

Each warp works alone, a piece at a time: it loads the residual, stages the epilogue's results, and stores them.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice

from tilewright.lang import Int, Value, Variable, f32, load, loop, pack, select, store, sync_warp, u32, unpack
from tilewright.tiles.core.fragment import Fragment
from tilewright.tiles.core.pixels import Pixels
from tilewright.tiles.core.schedule import Tile
from tilewright.tiles.core.spec import OutputSpec
from tilewright.tiles.core.strided import Strided
from tilewright.tiles.epilogue import stmatrix_store
from tilewright.tiles.epilogue.epilogue import Epilogue, FragmentOutputs, Outputs, Terms, term_names
from tilewright.tiles.epilogue.moments import ROWS_IN_FLIGHT, Distances, MomentParts, Moments
from tilewright.tiles.epilogue.output_iterator import OutputIterator, Rectangle, shared_out


class WarpBuffer:
    """One warp's shared memory, for fragments of this size. `offsets` places its parts, in bytes."""

    def __init__(self, spec: OutputSpec, pixels: int, filters: int) -> None:
        self.spec, self.rectangle = spec, Rectangle(pixels, filters)
        sizes = {"output": self.rectangle.buffer_bytes(spec.type), "output table": self.rectangle.table_bytes}
        if spec.residual:
            sizes["residual table"] = self.rectangle.table_bytes
            # Otherwise each output just takes the place of its residual.
            if spec.residual.type.bytes != spec.type.bytes:
                sizes["residual"] = self.rectangle.buffer_bytes(spec.residual.type)
        if spec.preactivation:
            sizes["preactivation table"] = self.rectangle.table_bytes
        sizes |= dict.fromkeys(term_names(spec), filters * f32.bytes)
        self.offsets, self.bytes = {"residual": 0, "preactivation": 0}, 0
        for name, size in sizes.items():
            self.offsets[name] = self.bytes
            self.bytes += size


class WarpMoments:
    """A warp's moments of the pieces that it stages, from the one that is there now. A lane has its `own` filters."""

    def __init__(
        self,
        staged: OutputIterator,
        parts: MomentParts,
        tile: Tile,
        first_filter: Value,
        own: Sequence[tuple[Value, Value | bool]],
    ) -> None:
        self._staged, self._own, self._count = staged, own, Variable("count", 0.0)
        self._parts = [parts.of(tile, first_filter + filter, wanted) for filter, wanted in own]
        # A first pixel that does not exist may hold anything.
        self._sums = [Distances(select(staged.exists(0), each, 0.0)) for each in self._values(0)]

    def _values(self, row: Int) -> list[Value]:
        return [load(self._staged.type, self._staged.slot(row, filter), wanted).to(f32) for filter, wanted in self._own]

    def add(self, piece: range) -> None:
        together = math.gcd(len(piece), ROWS_IN_FLIGHT)
        for first in loop(0, len(piece), together, "row"):
            rows = [first + each for each in range(together)]
            for exists, values in [(self._staged.exists(row + piece.start), self._values(row)) for row in rows]:
                self._count += exists.to(f32)
                for sums, value in zip(self._sums, values, strict=True):
                    sums.add(select(exists, value - sums.pivot, 0.0))

    def finish(self) -> None:
        for part, sums in zip(self._parts, self._sums, strict=True):
            part.merge(Moments.about(sums.pivot, self._count, sums.plain, sums.squares))


class WarpWriter:
    """Applies the epilogue to a warp's fragments, and stores them through that warp's own buffer in shared memory."""

    # Whether a warp's fragments all have the same filters.
    _shares_filters = True

    def __init__(
        self,
        layout: WarpBuffer,
        pixels: Pixels,
        buffer: Value,
        lane: Value,
        lanes: int,
        moment_parts: MomentParts | None,
    ) -> None:
        self._moment_parts = moment_parts
        self._spec = spec = layout.spec
        self._rectangle, self._pixels, self._epilogue = layout.rectangle, pixels, Epilogue(spec)
        self._parts = {name: buffer + offset for name, offset in layout.offsets.items()}
        self._lane, self._lanes, self._has_two_stages = lane, lanes, spec.has_two_stages

        def iterator(name: str, tensor: Strided) -> OutputIterator:
            return OutputIterator(tensor, self._rectangle, self._parts[name], self._parts[f"{name} table"], lane, lanes)

        self._output = iterator("output", Strided("output", spec))
        self._residual = iterator("residual", Strided("residual", spec.residual)) if spec.residual else None
        self._preactivation = None
        if spec.preactivation:
            self._preactivation = iterator("preactivation", Strided("preactivation", spec.preactivation))
        if self._residual:
            self._residual.clear_mask(~self._epilogue.adds_residual)

    @contextmanager
    def storing(self, fragments: Sequence[Fragment], tile: Tile) -> Iterator[None]:
        """Encloses the mainloop that fills the fragments."""
        yield
        located, moments = None, None
        for fragment, outputs in zip(fragments, self._outputs(fragments, tile), strict=True):
            if fragment.origin[0] is not located:
                located = fragment.origin[0]
                for iterator in filter(None, (self._output, self._residual, self._preactivation)):
                    iterator.locate(self._pixels, tile, located)
            first_filter = tile.first_filter + fragment.origin[1]
            for piece in self._rectangle.pieces:
                if self._residual:
                    sync_warp()
                    self._residual.load(piece, first_filter)
                    sync_warp()
                if self._has_two_stages:
                    self._stage_in_two_stages(fragment, outputs, piece, first_filter)
                else:
                    self._stage(fragment, outputs, piece, self._residual)
                sync_warp()
                self._output.store(piece, first_filter)
                if self._moment_parts:
                    own = shared_out(self._rectangle.filters, self._lane, self._lanes)
                    moments = moments or WarpMoments(self._output, self._moment_parts, tile, first_filter, [*own])
                    moments.add(piece)
                sync_warp()
            if moments and (fragment is fragments[-1] or not self._shares_filters):
                moments.finish()
                moments = None

    def finish(self) -> None:
        """Nothing is left in flight."""

    def _stage_in_two_stages(
        self, fragment: Fragment, outputs: FragmentOutputs, piece: range, first_filter: Value
    ) -> None:
        self._stage(fragment, outputs.first_stage, piece, self._residual)
        sync_warp()
        if self._preactivation:
            self._preactivation.store(piece, first_filter)
            sync_warp()
        for pixel in sorted({pixel for pixel, _ in fragment.registers if pixel in piece}):
            outputs.sum_channels(pixel, partial(self._staged, self._output, fragment, piece))
        self._stage(fragment, outputs.second_stage, piece, self._output)

    def _outputs(self, fragments: Sequence[Fragment], tile: Tile) -> list[FragmentOutputs]:
        """The fragments have the same filters, and a thread has many of them. Holding all their terms would spill, so
        the lanes share the loading, and each term is read from shared memory when it is needed."""
        epilogue, first_filter, type = self._epilogue, tile.first_filter + fragments[0].origin[1], self._epilogue.type
        slots = {name: self._parts[name] for name in term_names(self._spec)}
        for filter, wanted in shared_out(self._rectangle.filters if slots else 0, self._lane, self._lanes):
            for name, term in epilogue.terms(first_filter + filter).items():
                store(slots[name] + filter * type.bytes, term.to(type), wanted)
        sync_warp()

        def terms_at(fragment: Fragment, filter: int) -> Terms:
            own = fragment.lane[1] * type.bytes
            return {name: load(type, slot + own + filter * type.bytes) for name, slot in slots.items()}

        return [FragmentOutputs(epilogue, fragment, partial(terms_at, fragment)) for fragment in fragments]

    def _slot(self, iterator: OutputIterator, fragment: Fragment, piece: range, pixel: int, filter: int) -> Value:
        return iterator.slot(*fragment.lane) + iterator.offset_bytes(pixel - piece.start, filter)

    def _staged(self, iterator: OutputIterator, fragment: Fragment, piece: range, pixel: int, filter: int) -> Value:
        if not (self._has_two_stages and iterator.type.bytes == 2 and (0, 1) in fragment.registers):
            return load(iterator.type, self._slot(iterator, fragment, piece, pixel, filter))
        # The compiler loads each pair only once.
        return unpack(load(u32, self._slot(iterator, fragment, piece, pixel, filter & ~1)), iterator.type)[filter % 2]

    def _stage(self, fragment: Fragment, outputs: Outputs, piece: range, waiting: OutputIterator | None) -> None:
        """Each output is made from its value among those that are `waiting` in shared memory."""

        def output(pixel: int, filter: int) -> Value:
            staged = self._staged(waiting, fragment, piece, pixel, filter) if waiting else None
            return outputs(pixel, filter, staged).to(self._output.type)

        width = 2 if self._output.type.bytes < 4 and (0, 1) in fragment.registers else 1
        stores = (
            (
                self._slot(self._output, fragment, piece, pixel, filter),
                pack([output(pixel, filter + each) for each in range(width)]),
            )
            for pixel, filter in fragment.registers
            if pixel in piece and filter % width == 0
        )
        # No load can start before an earlier store. Two stages have too many loads to wait for each in turn.
        while batch := [*islice(stores, ROWS_IN_FLIGHT if self._has_two_stages else 1)]:
            for slot, values in batch:
                store(slot, values)


class FilterRowWriter(WarpWriter):
    """For a wgmma with the filters on its rows, where a thread has two filters of many pixels."""

    _shares_filters = False

    def _outputs(self, fragments: Sequence[Fragment], tile: Tile) -> list[FragmentOutputs]:
        return [self._epilogue.outputs(fragment, tile) for fragment in fragments]

    def _stage(self, fragment: Fragment, outputs: Outputs, piece: range, waiting: OutputIterator | None) -> None:
        if not stmatrix_store.fits(self._spec):
            return super()._stage(fragment, outputs, piece, waiting)
        corner = self._output.slot(*stmatrix_store.lane_row(self._lane))
        for first in piece[:: stmatrix_store.SIDE]:
            stmatrix_store.stage(
                corner + self._output.offset_bytes(first - piece.start, 0),
                self._spec.type,
                waiting.type if waiting else None,
                outputs,
                first,
            )

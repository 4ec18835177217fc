"""Epilogue stores by TMA: the store runs on while the next tile is multiplied. It takes 16-bit outputs.

A residual comes by TMA too, into the buffer that its outputs will leave from. The first pass's is asked for halfway
through the mainloop, by when the tile before has left.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from tilewright.lang import Int, Type, Value, Variable, select, shared, sync_warp, thread_index, when
from tilewright.problem import Tensor
from tilewright.targets.nvidia import mbarrier, tma, wgmma
from tilewright.targets.nvidia.swizzle import swizzled
from tilewright.targets.nvidia.tensor_map import TensorMap
from tilewright.tiles.core.access import Access
from tilewright.tiles.core.fragment import Fragment
from tilewright.tiles.core.pixels import BoxedPixels
from tilewright.tiles.core.schedule import Tile
from tilewright.tiles.core.spec import OutputSpec
from tilewright.tiles.core.tensor_maps import box_map, declare_map
from tilewright.tiles.core.tiling import HopperTiling
from tilewright.tiles.epilogue import stmatrix_store
from tilewright.tiles.epilogue.epilogue import Epilogue, Outputs
from tilewright.tiles.epilogue.moments import MomentParts
from tilewright.tiles.sm90.norm_sums import NormSums
from tilewright.tiles.sm90.roles import CONSUMER_GROUPS, CooperativeRoles
from tilewright.tiles.sm90.staged_moments import StagedMoments
from tilewright.tiles.sm90.staging import Staging

# A copy that starts at this coordinate lies outside every tensor, so it reads nothing and brings zeros.
_NOWHERE = -wgmma.ROWS

# A piece's block of 64 filters, and its first pixel.
Piece = tuple[int, int]

# Takes a piece's offset in the buffer, a square's first pixel in the piece, the type of any values that wait there, the
# outputs, and that pixel in them.
Stager = Callable[[int, int, Type | None, Outputs, int], None]


def takes(spec: OutputSpec) -> bool:
    # TMA stores whole 16-byte chunks, even where a row of the tensor ends inside one.
    plain = all(access.suits_tma and (access.block or 0) % wgmma.ROWS == 0 for access in spec.tensors)
    return stmatrix_store.fits(spec) and (spec.has_planes or (plain and spec.along == "vectors"))


def _group_bytes(spec: OutputSpec, tiling: HopperTiling) -> int:
    return math.prod(tiling.group_shape) * spec.type.bytes // tiling.store_passes


def staging_bytes(spec: OutputSpec, tiling: HopperTiling) -> int:
    return CONSUMER_GROUPS * (_group_bytes(spec, tiling) + (mbarrier.BYTES if spec.residual else 0))


def piece_pixels(spec: OutputSpec, tiling: HopperTiling) -> int:
    """A piece is what one TMA store writes: 64 filters of this many pixels."""
    pixels = min(tiling.pixels, tiling.pixels * (tiling.group_shape[0] // wgmma.ROWS) // tiling.store_passes)
    # A row of the buffer must be one span of a swizzle.
    return math.gcd(pixels, wgmma.ROWS) if spec.has_planes else pixels


class TmaWriter:
    """Transposes a warpgroup's outputs into shared memory, from where TMA stores those that are inside the output."""

    def __init__(
        self,
        spec: OutputSpec,
        tiling: HopperTiling,
        pixels: BoxedPixels,
        roles: CooperativeRoles,
        parts: MomentParts | None,
    ) -> None:
        self._parts = parts
        self._spec, self._pixels, self._roles, self._epilogue = spec, pixels, roles, Epilogue(spec)
        self._piece_pixels, self._group_bytes = piece_pixels(spec, tiling), _group_bytes(spec, tiling)
        self._piece_bytes = self._piece_pixels * wgmma.ROWS * spec.type.bytes
        self._map = declare_map("output_map", lambda problem: self._tensor_map(problem.output))
        self._staging, self._group_rows = Staging(roles, self._group_bytes), tiling.group_shape[0]
        if spec.preactivation:
            self._preactivation_map = declare_map("preactivation_map", lambda p: self._tensor_map(p.preactivation))
        if spec.residual:
            self._residual_map = declare_map("residual_map", lambda p: self._tensor_map(p.residual or p.output))
            barriers = shared("residual_landed", CONSUMER_GROUPS * mbarrier.BYTES)
            self._landed, self._phase = barriers + roles.group * mbarrier.BYTES, Variable("residual_phase", 0)
            with when((thread := thread_index()) < CONSUMER_GROUPS):
                mbarrier.barrier_init(barriers + thread * mbarrier.BYTES, 1)

        blocks = range(self._group_rows // wgmma.ROWS)
        pieces = [(block, pixel) for block in blocks for pixel in range(0, tiling.pixels, self._piece_pixels)]
        each = len(pieces) // tiling.store_passes
        self._passes = [pieces[first : first + each] for first in range(0, len(pieces), each)]

    @contextmanager
    def storing(self, fragments: Sequence[Fragment], tile: Tile) -> Iterator[Callable[[], None] | None]:
        """Encloses the mainloop that fills the fragments, and gives it the load of any residual to start."""
        epilogues = [self._epilogue.outputs(fragment, tile) for fragment in fragments]
        norm_sums = self._norm_sums(fragments, tile)
        yield partial(self._load_residual, tile, self._passes[0]) if self._spec.residual else None
        outputs: Sequence[Outputs] = [*map(NormSums.watching, norm_sums, epilogues)] or epilogues
        stage, waiting = self._stager(), self._spec.residual.type if self._spec.residual else None
        for pieces in self._passes:
            self._wait_for_buffer(tile, pieces)
            if preactivation := self._spec.preactivation:
                for slot, piece in enumerate(pieces):
                    self._stage_piece(stage, slot, piece, waiting, epilogues[piece[0]].first_stage)
                self._staging.send(self._preactivation_map, self._copies(preactivation, tile, pieces))
                self._staging.wait_until_free()
            for slot, (block, pixel) in enumerate(pieces):
                last = (self._spec.type, epilogues[block].second_stage) if preactivation else (waiting, outputs[block])
                self._stage_piece(stage, slot, (block, pixel), *last)
                if self._parts and not norm_sums:
                    self._add_moments(self._parts, tile, block, pixel, self._staging.address + slot * self._piece_bytes)
            self._staging.send(self._map, self._copies(self._spec, tile, pieces))
        for sums in norm_sums:
            sums.finish()

    def _stage_piece(self, stage: Stager, slot: int, piece: Piece, waiting: Type | None, outputs: Outputs) -> None:
        for step in range(0, self._piece_pixels, stmatrix_store.SIDE):
            stage(slot * self._piece_bytes, step, waiting, outputs, piece[1] + step)

    def _norm_sums(self, fragments: Sequence[Fragment], tile: Tile) -> list[NormSums]:
        if not (self._spec.norm and self._parts):
            return []
        return [NormSums(self._spec, self._parts, self._pixels, tile, each) for each in fragments]

    def _add_moments(self, parts: MomentParts, tile: Tile, block: int, pixel: int, buffer: Value) -> None:
        """A warp reads only the filters that it has staged itself."""
        sync_warp()
        if pixel == 0:
            first_filter = tile.first_filter + self._roles.first_row(self._group_rows) + block * wgmma.ROWS
            self._moments = StagedMoments(self._spec.type, self._roles, parts, self._pixels, tile, first_filter, buffer)
        self._moments.add(buffer, pixel, self._piece_pixels)
        if pixel + self._piece_pixels == self._pixels.pixels:
            self._moments.finish()

    def _tensor_map(self, tensor: Tensor) -> TensorMap:
        return self._pixels.output_map(tensor, wgmma.ROWS, self._piece_pixels)

    def _map_coordinates(self, access: Access, filter: Value, pixel: Sequence[Int]) -> list[Int]:
        return access.map_coordinates(filter, pixel)

    def _stager(self) -> Stager:
        spec, (pixel, filter) = self._spec, stmatrix_store.lane_row(self._roles.lane)
        filter += self._roles.warp_in_group * wgmma.WARP_ROWS
        row_bytes = wgmma.ROWS * spec.type.bytes
        offset = swizzled(pixel * row_bytes + filter * spec.type.bytes, row_bytes)
        row = (self._staging.address + offset).named("staging_row")
        return lambda piece, step, *square: stmatrix_store.stage(row + (piece + step * row_bytes), spec.type, *square)

    def _copies(self, access: Access, tile: Tile, pieces: Sequence[Piece]) -> Iterator[tuple[Value, list[Int]]]:
        """Where each piece lies in the buffer, and in the tensor."""
        coordinates = self._pixels.map_coordinates(tile.pixels)
        first_filter = tile.first_filter + self._roles.first_row(self._group_rows)
        for slot, (block, pixel) in enumerate(pieces):
            at = self._map_coordinates(access, first_filter + block * wgmma.ROWS, [*coordinates(pixel), *tile.batch])
            yield self._staging.address + slot * self._piece_bytes, at

    def _load_residual(self, tile: Tile, pieces: Sequence[Piece]) -> None:
        with when(self._roles.leads_group()):
            tma.wait_for_stores()
            mbarrier.arrive_expecting(self._landed, self._group_bytes)
            for buffer, (first, *rest) in self._copies(self._spec.residual or self._spec, tile, pieces):
                at = [select(self._epilogue.adds_residual, first, _NOWHERE), *rest]
                tma.load(self._residual_map, buffer, self._landed, at)

    def _wait_for_buffer(self, tile: Tile, pieces: Sequence[Piece]) -> None:
        """Until the pass before has left it, and this one's residual has come."""
        if not self._spec.residual:
            self._staging.wait_until_free()
            return
        if pieces is not self._passes[0]:
            self._load_residual(tile, pieces)
        mbarrier.wait(self._landed, self._phase)
        self._phase.set(self._phase ^ 1)

    def finish(self) -> None:
        self._staging.finish()


class PlaneTmaWriter(TmaWriter):
    """For a channels-first 1x1 layer, or a transposed matrix. The buffer has a row for each filter, as the sums do."""

    def _tensor_map(self, tensor: Tensor) -> TensorMap:
        return box_map(tensor.transposed(), self._piece_pixels, wgmma.ROWS)

    def _map_coordinates(self, access: Access, filter: Value, pixel: Sequence[Int]) -> list[Int]:
        return [pixel[0], filter, *pixel[1:]]

    def _stager(self) -> Stager:
        spec, rows = self._spec, self._staging.square_addresses(self._spec.type, self._piece_pixels)
        return lambda piece, step, *square: stmatrix_store.stage_planes(rows[step] + piece, spec.type, *square)

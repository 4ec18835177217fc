"""The way out by TMA: the store runs on while the next tile is multiplied. It takes 16-bit channels-last outputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tilewright.lang import shared, when
from tilewright.targets.nvidia import tma, wgmma
from tilewright.targets.nvidia.dialect import SHARED_ALIGNMENT_BYTES
from tilewright.targets.nvidia.swizzle import swizzled
from tilewright.tiles import squares
from tilewright.tiles.crew import CONSUMER_GROUPS, Crew
from tilewright.tiles.epilogue import Epilogue
from tilewright.tiles.form import Form
from tilewright.tiles.fragment import Fragment
from tilewright.tiles.pixels import Runs, Strips
from tilewright.tiles.schedule import Tile
from tilewright.tiles.tensor_maps import declare_map
from tilewright.tiles.tiling import HopperTiling


def staging_bytes(form: Form, tiling: HopperTiling) -> int:
    return CONSUMER_GROUPS * tiling.group_shape[0] * tiling.pixels * form.output.type.bytes // tiling.store_passes


def piece_pixels(tiling: HopperTiling) -> int:
    """A piece is what one TMA store writes: 64 filters of this many pixels."""
    return min(tiling.pixels, tiling.pixels * (tiling.group_shape[0] // wgmma.ROWS) // tiling.store_passes)


class TmaWriter:
    """Transposes a warpgroup's outputs into shared memory, from where TMA stores those that are inside the output."""

    def __init__(self, form: Form, tiling: HopperTiling, pixels: Runs | Strips, crew: Crew) -> None:
        self._type, self._pixels, self._crew, self._epilogue = form.output.type, pixels, crew, Epilogue(form)
        self._row_bytes, self._piece_pixels = wgmma.ROWS * self._type.bytes, piece_pixels(tiling)
        self._map = declare_map("output_map", lambda p: pixels.output_map(p, wgmma.ROWS, self._piece_pixels))
        group_bytes = staging_bytes(form, tiling) // CONSUMER_GROUPS
        self._buffer = (
            shared("staging", CONSUMER_GROUPS * group_bytes, SHARED_ALIGNMENT_BYTES) + crew.group * group_bytes
        )

        blocks = range(tiling.group_shape[0] // wgmma.ROWS)
        pieces = [(block, pixel) for block in blocks for pixel in range(0, tiling.pixels, self._piece_pixels)]
        each = len(pieces) // tiling.store_passes
        self._passes = [pieces[first : first + each] for first in range(0, len(pieces), each)]

    @contextmanager
    def storing(self, fragments: Sequence[Fragment], tile: Tile) -> Iterator[None]:
        """Encloses the main loop that fills the fragments, which then hides the epilogue's loads."""
        outputs = [self._epilogue.outputs(fragment, tile) for fragment in fragments]
        yield
        crew, piece_bytes = self._crew, self._piece_pixels * self._row_bytes
        coordinates, first_filter = self._pixels.map_coordinates(tile.pixels), tile.first_filter + crew.first_row
        lane_pixel, lane_filter = squares.lane_row(crew.lane)
        lane_filter += crew.warp_in_group * wgmma.WARP_ROWS
        offset = swizzled(lane_pixel * self._row_bytes + lane_filter * self._type.bytes, self._row_bytes)
        lane_row = (self._buffer + offset).named("staging_row")

        for pieces in self._passes:
            self.finish()
            crew.sync_group()
            for slot, (block, pixel) in enumerate(pieces):
                for step in range(0, self._piece_pixels, squares.SIDE):
                    address = lane_row + (slot * piece_bytes + step * self._row_bytes)
                    squares.store(address, self._type, outputs[block], pixel + step)
            tma.fence_proxy()
            crew.sync_group()
            with when(crew.leads_group()):
                for slot, (block, pixel) in enumerate(pieces):
                    at = [first_filter + block * wgmma.ROWS, *coordinates(pixel), *tile.batch]
                    tma.store(self._map, self._buffer + slot * piece_bytes, at)
                tma.commit_stores()

    def finish(self) -> None:
        """The group's leader waits until the buffer has been read. A block must not end before that."""
        with when(self._crew.leads_group()):
            tma.wait_for_stores()

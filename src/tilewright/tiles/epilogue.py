"""The way out of a kernel: bias, one rounding, and a TMA store that runs on while the next tile is multiplied."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.lang import Value, f32, i64, load, parameter, pointer, shared, when
from tilewright.problem import Problem, Tensor
from tilewright.targets.nvidia import stmatrix, tma, wgmma
from tilewright.targets.nvidia.dialect import SHARED_ALIGNMENT_BYTES
from tilewright.targets.nvidia.swizzle import swizzled
from tilewright.tiles.crew import CONSUMER_GROUPS, Crew
from tilewright.tiles.form import Form, Tiling
from tilewright.tiles.fragment import Fragment
from tilewright.tiles.pixels import Pixels
from tilewright.tiles.schedule import Tile
from tilewright.tiles.tensor_maps import declare_map

# One stmatrix stores a square of this many pixels and filters.
SQUARE = 16

Outputs = Callable[[int, int], Value]


def _bias(problem: Problem) -> Tensor:
    assert problem.bias is not None
    return problem.bias


class Epilogue:
    """The function from sums to outputs, in fp32."""

    def __init__(self, form: Form) -> None:
        self._bias_type = form.bias_type
        if form.bias_type:
            self._bias = pointer("bias")
            self._stride_bytes = parameter("bias_stride_bytes", lambda p: _bias(p).strides[0] * _bias(p).itemsize, i64)
            self._filters = parameter("filters", lambda problem: problem.filters)

    def outputs(self, sums: Fragment, tile: Tile) -> Outputs:
        """The outputs by their (pixel, filter) offsets. Call it before the main loop, which then hides its loads."""
        if self._bias_type is None:
            return lambda pixel, filter: sums[pixel, filter]
        biases = {}
        for offset in sums.filter_offsets:
            index = tile.first_filter + sums.filter + offset
            biases[offset] = load(
                self._bias_type, self._bias + index.to(i64) * self._stride_bytes, index < self._filters
            )
        return lambda pixel, filter: sums[pixel, filter] + biases[filter].to(f32)


def staging_bytes(form: Form, tiling: Tiling) -> int:
    return CONSUMER_GROUPS * tiling.group_filters * tiling.pixels * form.type.bytes // tiling.store_passes


def piece_pixels(tiling: Tiling) -> int:
    """A piece is what one TMA store writes: 64 filters of this many pixels."""
    return min(tiling.pixels, tiling.pixels * (tiling.group_filters // wgmma.ROWS) // tiling.store_passes)


class TmaWriter:
    """Transposes a warpgroup's outputs into shared memory, from where TMA stores those that are inside the output."""

    def __init__(self, form: Form, tiling: Tiling, pixels: Pixels, crew: Crew) -> None:
        self._type, self._pixels, self._crew = form.type, pixels, crew
        self._row_bytes, self._piece_pixels = wgmma.ROWS * form.type.bytes, piece_pixels(tiling)
        self._map = declare_map(
            "output_map", lambda problem: pixels.output_map(problem, wgmma.ROWS, self._piece_pixels)
        )
        size_bytes = staging_bytes(form, tiling)
        self._buffer = shared("staging", size_bytes, SHARED_ALIGNMENT_BYTES) + crew.group * (
            size_bytes // CONSUMER_GROUPS
        )

        pieces = [
            (pixel, filter)
            for filter in range(0, tiling.group_filters, wgmma.ROWS)
            for pixel in range(0, tiling.pixels, self._piece_pixels)
        ]
        each = len(pieces) // tiling.store_passes
        self._passes = [pieces[first : first + each] for first in range(0, len(pieces), each)]

    def write(self, outputs: Outputs, tile: Tile) -> None:
        crew, piece_bytes = self._crew, self._piece_pixels * self._row_bytes
        origin = self._pixels.locate(tile.pixels)
        first_filter = tile.first_filter + crew.first_filter
        # Lanes 8m to 8m + 7 address the rows of matrix m. The four matrices go along the filters, then the pixels.
        lane_pixel = crew.lane // 16 * 8 + crew.lane % 8
        lane_filter = crew.warp_in_group * wgmma.WARP_ROWS + crew.lane // 8 % 2 * 8
        offset = swizzled(lane_pixel * self._row_bytes + lane_filter * self._type.bytes, self._row_bytes)
        lane_row = (self._buffer + offset).named("staging_row")

        for pieces in self._passes:
            self.wait()
            crew.sync_group()
            for slot, (pixel, filter) in enumerate(pieces):
                for step in range(0, self._piece_pixels, SQUARE):
                    square = self._square(outputs, pixel + step, filter)
                    stmatrix.store_transposed(lane_row + (slot * piece_bytes + step * self._row_bytes), *square)
            tma.fence_proxy()
            crew.sync_group()
            with when(crew.leads_group()):
                for slot, (pixel, filter) in enumerate(pieces):
                    at = [first_filter + filter, *self._pixels.moved(origin, pixel)]
                    tma.store(self._map, self._buffer + slot * piece_bytes, at)
                tma.commit_stores()

    def wait(self) -> None:
        """The group's leader waits until the buffer has been read. A block must not end before that."""
        with when(self._crew.leads_group()):
            tma.wait_for_stores()

    def _square(self, outputs: Outputs, pixel: int, filter: int) -> list[Value]:
        corners = [(pixel + across, filter + down) for across in (0, 8) for down in (0, 8)]
        return [stmatrix.pack(self._type, outputs(p, k), outputs(p + 1, k)) for p, k in corners]

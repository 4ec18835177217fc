"""Loaders: each brings one operand's tiles into a ring by TMA.

`locate` does once what a tile's steps have in common, and `load` starts the copy for one step: some channels of one
tap. What lies outside the tensor, padding included, arrives as zeros. Where blocks have the operand in common, each
copies its share of the rows to all of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.lang import Int, Value, parameter
from tilewright.problem import Problem, Tensor
from tilewright.targets.nvidia import tma
from tilewright.targets.nvidia.tensor_map import Im2colMap, TensorMap
from tilewright.tiles.divide import unravel
from tilewright.tiles.form import Form, Tiling
from tilewright.tiles.layouts import DepthMajor, RowMajor
from tilewright.tiles.pixels import STRIP_WIDTH, Strips
from tilewright.tiles.ring import Stage
from tilewright.tiles.schedule import Tile
from tilewright.tiles.tensor_maps import declare_map, geometry
from tilewright.tiles.window import Window, per_dimension


@dataclass(frozen=True)
class Side:
    """One side of the product: its tensor, and which of its rows a tile has."""

    name: str
    tensor: Callable[[Problem], Tensor]
    rows: int
    blocks: int
    first_row: Callable[[Tile], Value]

    @property
    def share(self) -> int:
        return self.rows // self.blocks

    def share_start(self, tile: Tile) -> Int:
        return tile.rank * self.share if self.blocks > 1 else 0


def _filter_side(tiling: Tiling) -> Side:
    blocks = tiling.blocks_sharing_filters
    return Side("weight", lambda problem: problem.weight, tiling.filters, blocks, lambda tile: tile.first_filter)


def _pixel_side(tiling: Tiling) -> Side:
    rows, blocks = tiling.pixels, tiling.blocks_sharing_pixels
    return Side("input", lambda problem: problem.input, rows, blocks, lambda tile: tile.pixels * rows)


@dataclass(frozen=True)
class Source:
    """The coordinates at which this block's share of a tile starts, and the row of the stage that it goes to."""

    coordinates: list[Value]
    row: Int


class RowLoader:
    """Rows of a matrix, or filters, whose channels are adjacent."""

    def __init__(self, form: Form, depth: int, side: Side) -> None:
        self._side, self.blocks = side, side.blocks
        self.layout = DepthMajor(side.rows, depth, form.type.bytes)
        box = (depth, *[1] * form.rank, side.share)
        self._map = declare_map(f"{side.name}_map", lambda problem: TensorMap(*geometry(side.tensor(problem)), box))

    def locate(self, tile: Tile) -> Source:
        start = self._side.share_start(tile)
        return Source([self._side.first_row(tile) + start], start)

    def load(self, stage: Stage, source: Source, channel: Value, tap: Sequence[Int]) -> None:
        destination = stage[self].shifted(source.row).address
        tma.load(self._map, destination, stage.full, [channel, *tap, *source.coordinates], self.blocks)


class TransposedLoader:
    """Rows of a matrix that is stored transposed, a panel at a time. Blocks share out the channels, not the rows."""

    def __init__(self, form: Form, depth: int, side: Side) -> None:
        self._side, self.blocks, self._share = side, side.blocks, depth // side.blocks
        self.layout = RowMajor(side.rows, depth, form.type.bytes)
        box = (RowMajor.PANEL_ROWS, self._share)
        self._map = declare_map(
            f"{side.name}_map", lambda problem: TensorMap(*geometry(side.tensor(problem).permuted((1, 0))), box)
        )

    def locate(self, tile: Tile) -> Source:
        return Source([self._side.first_row(tile)], tile.rank * self._share if self.blocks > 1 else 0)

    def load(self, stage: Stage, source: Source, channel: Value, tap: Sequence[Int]) -> None:
        for row in range(0, self.layout.rows, RowMajor.PANEL_ROWS):
            destination = stage[self].shifted(row).address + source.row * self.layout.depth_offset_bytes(1)
            at = [source.coordinates[0] + row, channel + source.row]
            tma.load(self._map, destination, stage.full, at, self.blocks)


def im2col_corners(problem: Problem) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """How far the first tap's walk starts from the first input and ends from the last, fastest dimension first."""
    lower = tuple(-before for before, _ in problem.padding)
    upper = tuple(after - reach for (_, after), reach in zip(problem.padding, problem.reach, strict=True))
    return lower[::-1], upper[::-1]


class Im2colLoader:
    """What one tap sees from a run of output pixels."""

    def __init__(self, form: Form, depth: int, side: Side, window: Window) -> None:
        self._side, self.blocks, self._window = side, side.blocks, window
        self.layout = DepthMajor(side.rows, depth, form.type.bytes)
        box = (depth, side.share)
        self._map = declare_map(
            "input_map", lambda p: Im2colMap(*geometry(p.input), box, *im2col_corners(p), traversal=p.stride[::-1])
        )

    def locate(self, tile: Tile) -> Source:
        window, start = self._window, self._side.share_start(tile)
        *position, sample = unravel(self._side.first_row(tile) + start, window.output_size)
        corner = [at * stride - pad for at, stride, pad in zip(position, window.stride, window.padding, strict=True)]
        return Source([*corner, sample], start)

    def load(self, stage: Stage, source: Source, channel: Value, tap: Sequence[Int]) -> None:
        offsets = [dilation * index for dilation, index in zip(self._window.dilation, tap, strict=True)]
        destination = stage[self].shifted(source.row).address
        tma.load_im2col(self._map, destination, stage.full, [channel, *source.coordinates], offsets, self.blocks)


def patch_layout(form: Form, pixels: int, depth: int) -> DepthMajor:
    """The inputs that a strip's taps read, row by row."""
    down, across = ((taps - 1) * dilation for taps, dilation in zip(form.taps, form.dilation, strict=True))
    width = STRIP_WIDTH + across
    return DepthMajor(width * (pixels // STRIP_WIDTH + down), depth, form.type.bytes, pitch=width)


class PatchLoader:
    """A strip's inputs with their halo, once for all taps."""

    blocks = 1

    def __init__(self, form: Form, depth: int, strips: Strips) -> None:
        self._strips, self._dilation = strips, form.dilation
        self.layout = patch_layout(form, strips.pixels, depth)
        box = (depth, self.layout.pitch, self.layout.rows // self.layout.pitch, 1)
        self._map = declare_map("input_map", lambda problem: TensorMap(*geometry(problem.input), box))
        self._padding = per_dimension(parameter, "padding", 2, lambda problem: [pad[0] for pad in problem.padding])

    def locate(self, tile: Tile) -> Source:
        column, row, sample = self._strips.locate(tile.pixels)
        return Source([column - self._padding[0], row - self._padding[1], sample], 0)

    def load(self, stage: Stage, source: Source, channel: Value) -> None:
        tma.load(self._map, stage[self].address, stage.full, [channel, *source.coordinates])

    def tap_offset(self, row: Int, column: Int) -> Int:
        """The pixel of the patch at which a tap's view of it begins."""
        return row * (self._dilation[0] * self.layout.pitch) + column * self._dilation[1]


def filter_loader(form: Form, tiling: Tiling) -> RowLoader | TransposedLoader:
    return (TransposedLoader if form.weight_transposed else RowLoader)(form, tiling.depth, _filter_side(tiling))


def run_loader(form: Form, tiling: Tiling, window: Window) -> RowLoader | TransposedLoader | Im2colLoader:
    """The loader for runs of pixels. A matrix's pixels are just its rows."""
    if form.rank:
        return Im2colLoader(form, tiling.depth, _pixel_side(tiling), window)
    return (TransposedLoader if form.input_transposed else RowLoader)(form, tiling.depth, _pixel_side(tiling))

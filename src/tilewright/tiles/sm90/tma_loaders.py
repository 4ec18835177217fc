"""Loaders that bring one operand's tiles into a pipeline by TMA.

`locate` does once what a tile's steps have in common, and `load` starts the copy for one step: some channels of one
tap. What lies outside the tensor, padding included, arrives as zeros. Where blocks have the operand in common, each
copies its share of the rows to all of them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.lang import Int, Value, about, minimum, parameter
from tilewright.problem import Ints, Problem, Tensor, layer_of
from tilewright.targets.nvidia import tma, wgmma
from tilewright.targets.nvidia.tensor_map import Im2colMap
from tilewright.tiles.core.divide import Divisor, unravel
from tilewright.tiles.core.pixels import STRIP_WIDTH, LinearPixels, Segments, Strips
from tilewright.tiles.core.schedule import Tile
from tilewright.tiles.core.smem_layouts import KMajor, MnMajor
from tilewright.tiles.core.spec import KernelSpec, WeightSpec
from tilewright.tiles.core.tensor_maps import box_map, declare_map, geometry
from tilewright.tiles.core.tiling import Tiling
from tilewright.tiles.core.window import Window, per_dimension
from tilewright.tiles.sm90.pipeline import Stage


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


def _box_map(spec: KernelSpec, name: str, tensor: Callable[[Problem], Tensor], *box: int) -> Value:
    return declare_map(f"{name}_map", lambda p: box_map(tensor(p), *box, rounds_to_tf32=spec.product.is_tf32))


def _stored_tap(weight: WeightSpec, tap: Sequence[Int]) -> Sequence[Int]:
    return [count - 1 - at for count, at in zip(weight.stored_taps[::-1], tap, strict=True)] if weight.flipped else tap


class RowLoader:
    """Rows of a matrix, or filters, whose channels are adjacent."""

    def __init__(self, spec: KernelSpec, depth: int, side: Side) -> None:
        self._spec, self._side, self.blocks = spec, side, side.blocks
        self.layout, self._access = KMajor(side.rows, depth, spec.itemsize), getattr(spec, side.name)
        self._map = _box_map(spec, side.name, side.tensor, depth, *[1] * spec.rank, side.share)

    def locate(self, tile: Tile) -> Source:
        start = self._side.share_start(tile)
        return Source([self._side.first_row(tile) + start, *tile.batch[: self._spec.input.batch_axes]], start)

    def load(self, stage: Stage, source: Source, channel: Value, tap: Sequence[Int]) -> None:
        destination = stage[self].shifted(source.row).address
        at = self._access.map_coordinates(channel, [*_stored_tap(self._spec.weight, tap), *source.coordinates])
        tma.load(self._map, destination, stage.full, at, self.blocks)


class TransposedLoader:
    """Rows that are adjacent in memory, a panel at a time. Blocks share out the channels, not the rows."""

    def __init__(self, spec: KernelSpec, depth: int, side: Side) -> None:
        self._spec, self._side, self.blocks, self._share = spec, side, side.blocks, depth // side.blocks
        self.layout = MnMajor(side.rows, depth, spec.itemsize, math.gcd(side.rows, wgmma.ROWS))
        box = self.layout.panel_rows, *[1] * spec.rank, self._share
        self._map = _box_map(spec, side.name, lambda problem: side.tensor(problem).transposed(), *box)

    def locate(self, tile: Tile) -> Source:
        coordinates = [self._side.first_row(tile), *tile.batch[: self._spec.input.batch_axes]]
        return Source(coordinates, tile.rank * self._share if self.blocks > 1 else 0)

    def load(self, stage: Stage, source: Source, channel: Value, tap: Sequence[Int]) -> None:
        (first_row, *batch), tap = source.coordinates, _stored_tap(self._spec.weight, tap)
        for row in range(0, self.layout.rows, self.layout.panel_rows):
            destination = stage[self].shifted(row).address + source.row * self.layout.depth_offset_bytes(1)
            at = [first_row + row, *tap, channel + source.row, *batch]
            tma.load(self._map, destination, stage.full, at, self.blocks)


def im2col_corners(problem: Problem) -> tuple[Ints, Ints]:
    """How far the first tap's walk starts from the first input and ends from the last, fastest dimension first."""
    lower = tuple(-before for before in problem.padding_before)
    upper = tuple(after - reach for (_, after), reach in zip(problem.padding, problem.reach, strict=True))
    return lower[::-1], upper[::-1]


def _im2col_map(spec: KernelSpec, channels: int, pixels: int) -> Value:
    def map(problem: Problem) -> Im2colMap:
        walk = *im2col_corners(problem), problem.stride[::-1]
        return Im2colMap(*geometry(problem.input), (channels, pixels), *walk, rounds_to_tf32=spec.product.is_tf32)

    return declare_map("input_map", map)


class Im2colLoader:
    """What one tap sees from a run of output pixels."""

    def __init__(self, spec: KernelSpec, depth: int, side: Side, window: Window, runs: LinearPixels) -> None:
        self._side, self.blocks, self._window, self._runs = side, side.blocks, window, runs
        self.layout, self._map = KMajor(side.rows, depth, spec.itemsize), _im2col_map(spec, depth, side.share)

    def locate(self, tile: Tile) -> Source:
        start = self._side.share_start(tile)
        first = self._runs.pixel(tile.pixels, start)
        return Source([*self._window.corner(first.position), first.sample], start)

    def load(self, stage: Stage, source: Source, channel: Value, tap: Sequence[Int]) -> None:
        offsets = [dilation * index for dilation, index in zip(self._window.dilation, tap, strict=True)]
        destination = stage[self].shifted(source.row).address
        tma.load_im2col(self._map, destination, stage.full, [channel, *source.coordinates], offsets, self.blocks)


class WgradTmaLoader:
    """A weight gradient's columns: what each tap sees of each channel, from the pixels that one step sums over."""

    def __init__(self, spec: KernelSpec, depth: int, side: Side) -> None:
        layer, panel_rows = spec.layer, spec.weight.panel_rows
        assert layer is not None
        assert panel_rows is not None
        self._side, self.blocks, self._share = side, side.blocks, depth // side.blocks
        self.layout = MnMajor(side.rows, depth, layer.itemsize, panel_rows)
        self._grouped, self._last_panel = bool(layer.group), parameter("last", lambda p: (p.filters - 1) & -panel_rows)
        with about(layer_of):
            self._map, self._window = _im2col_map(layer, panel_rows, self._share), Window(layer.window)
            self._runs = LinearPixels(layer.window, 1)
            channels = Divisor.declare("channels", lambda problem: problem.channels)
            self._sizes = [channels, *per_dimension("taps", layer.rank, lambda p: p.taps, Divisor.declare)[:-1]]

    def locate(self, tile: Tile) -> Source:
        """Each panel's channel and tap. Panels past the last repeat it, which keeps their taps in TMA's range."""
        coordinates = []
        for row in range(0, self.layout.rows, self.layout.panel_rows):
            channel, *tap = unravel(minimum(self._side.first_row(tile) + row, self._last_panel), self._sizes)
            coordinates.append(channel + tile.batch[0] * self._sizes[0].value if self._grouped else channel)
            coordinates += [dilation * index for dilation, index in zip(self._window.dilation, tap, strict=True)]
        return Source(coordinates, tile.rank * self._share if self.blocks > 1 else 0)

    def load(self, stage: Stage, source: Source, pixel: Value, tap: Sequence[Int]) -> None:
        first, each = self._runs.pixel(pixel, source.row), len(self._sizes) + 1
        corner = [*self._window.corner(first.position), first.sample]
        for panel, row in enumerate(range(0, self.layout.rows, self.layout.panel_rows)):
            channel, *offsets = source.coordinates[panel * each :][:each]
            destination = stage[self].shifted(row).address + source.row * self.layout.depth_offset_bytes(1)
            tma.load_im2col(self._map, destination, stage.full, [channel, *corner], offsets, self.blocks)


def patch_size(spec: KernelSpec, pixels: int) -> Ints:
    """The sides of the inputs that a strip's taps read in one slice, the fastest first."""
    strip = (STRIP_WIDTH, pixels // STRIP_WIDTH) if spec.rank > 1 else (pixels,)
    each_axis = zip(strip, spec.window.taps[::-1], spec.window.dilation[::-1], strict=False)
    return tuple(size + (taps - 1) * dilation for size, taps, dilation in each_axis)


def patch_layout(spec: KernelSpec, pixels: int, depth: int) -> KMajor:
    size = patch_size(spec, pixels)
    return KMajor(math.prod(size), depth, spec.itemsize, pitch=size[0] if spec.rank > 1 else wgmma.GROUP_ROWS)


class PatchLoader:
    """A strip's inputs with their halo, once for all the taps of one slice of the filter."""

    blocks = 1

    def __init__(self, spec: KernelSpec, depth: int, strips: Strips | Segments) -> None:
        self._strips, self._access = strips, spec.input
        self._dilation, self.window = spec.window.dilation, Window(spec.window)
        self.size, self.layout = patch_size(spec, strips.pixels), patch_layout(spec, strips.pixels, depth)
        self._map = _box_map(spec, "input", lambda problem: problem.input, depth, *self.size)

    def locate(self, tile: Tile) -> Source:
        *position, sample = self._strips.origin(tile.pixels)
        return Source([*self.window.corner(position), sample], 0)

    def corner(self, source: Source, slice_tap: Sequence[Value]) -> list[Value]:
        """The position of a patch's first input, and then its sample. Only a 3-D layer has a `slice_tap`."""
        *position, sample = source.coordinates
        slices = [at + tap * self._dilation[0] for at, tap in zip(position[2:], slice_tap, strict=True)]
        return [*position[:2], *slices, sample]

    def load(self, stage: Stage, source: Source, channel: Value, slice_tap: Sequence[Value]) -> None:
        at = self._access.map_coordinates(channel, self.corner(source, slice_tap))
        tma.load(self._map, stage[self].address, stage.full, at)

    def tap_offset(self, row: Int, column: Int) -> Int:
        """The pixel of the patch at which a tap's view of it begins. A 1-D layer's taps count as rows."""
        if len(self.size) == 1:
            return row * self._dilation[0]
        return row * (self._dilation[-2] * self.layout.pitch) + column * self._dilation[-1]


def filter_loader(spec: KernelSpec, tiling: Tiling) -> RowLoader | TransposedLoader | WgradTmaLoader:
    loader = WgradTmaLoader if spec.layer else RowLoader if spec.weight.suits_tma else TransposedLoader
    return loader(spec, tiling.depth, _filter_side(tiling))


def run_loader(
    spec: KernelSpec, tiling: Tiling, window: Window, runs: LinearPixels
) -> RowLoader | TransposedLoader | Im2colLoader:
    """The loader for runs of pixels. A matrix's pixels are just its rows."""
    if spec.rank:
        return Im2colLoader(spec, tiling.depth, _pixel_side(tiling), window, runs)
    return (RowLoader if spec.input.suits_tma else TransposedLoader)(spec, tiling.depth, _pixel_side(tiling))

"""The portable loop's loaders for a weight gradient, whose chunks are neighbouring pixels of a row of the output."""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

from tilewright.lang import Value, about, constant, i64, load, parameter
from tilewright.problem import layer_of
from tilewright.targets.warp_instruction import WarpInstruction
from tilewright.tiles.core.divide import Divisor, unravel
from tilewright.tiles.core.input_view import InputView
from tilewright.tiles.core.schedule import Tile
from tilewright.tiles.core.spec import KernelSpec
from tilewright.tiles.core.strided import Strided, chunk_channels
from tilewright.tiles.core.window import per_dimension
from tilewright.tiles.warp.operands import Cursor, sum_sizes
from tilewright.tiles.warp.staged_loader import ChunkLoader

# From a chunk's first position, the fastest axis first, to the offset and the mask of each of its elements in one row.
Row = Callable[[Sequence[Value]], Iterable[tuple[Value, Value]]]
Reader = TypeVar("Reader", bound=Strided)


class _PixelLoader(ChunkLoader, Generic[Reader]):
    """What the loaders of a weight gradient's two factors share: both step along the output's pixels."""

    # The layer's tensor that is loaded.
    field: str
    declare: Callable[[KernelSpec], Reader]

    def __init__(
        self, spec: KernelSpec, instruction: WarpInstruction, rows: int, row_bytes: int, threads: int, tile: Tile
    ) -> None:
        assert spec.layer is not None
        layer, access, type = spec.layer, getattr(spec.layer, self.field), instruction.a_type
        super().__init__(type, instruction, rows, row_bytes, threads, along_rows=access.along != "rows")
        self._layer, self._index_type, self._length = layer, spec.window.index_type, chunk_channels(type)
        with about(layer_of):
            self._tensor = self.declare(layer)
            self._width = parameter("output_width", lambda problem: problem.output_size[-1], spec.window.index_type)
            self._rows = {below: self._locate(tile, self._row + below) for below in self._belows}
        strides = [*[constant(0, i64)] * layer.rank, self._tensor.row]
        first = self._first_chunk(tile, spec.window.index_type)
        self._cursor = Cursor(lambda problem: sum_sizes(problem, type), strides, first, self._chunks)

    @abstractmethod
    def _locate(self, tile: Tile, row: Value) -> Row: ...

    def _along_row(self, first: Value, stride: Value) -> Iterable[Value]:
        return itertools.accumulate(itertools.repeat(stride, self._length - 1), initial=first)

    def start(self, tile: Value) -> None:
        self._aim(tile)
        chunk, *outer, _ = self._cursor.digits
        column, sample = chunk * self._length, self._tensor.start() + self._cursor.offset
        remaining, wanted = self._width - column, self._cursor.exists() & self._takes_part
        pixels = [wanted & (remaining > index) for index in range(self._length)]
        self._loaded = {
            below: [
                load(self._tensor.access.type, sample + offset, inside & exists)
                for (offset, inside), exists in zip(row([column, *outer]), pixels, strict=True)
            ]
            for below, row in self._rows.items()
        }
        self._cursor.advance()


class GradientLoader(_PixelLoader[Strided]):
    """The output's gradient, with a row for each of a group's filters."""

    field, declare = "output", staticmethod(lambda layer: Strided("output", layer.output))

    def _locate(self, tile: Tile, row: Value) -> Row:
        tensor, filters = self._tensor, parameter("group_filters", lambda problem: problem.group_filters)
        own = tile.pixels * self._belows.stop + row
        start = (own + tile.batch[0] * filters if self._layer.group else own).to(i64) * tensor.channel
        return lambda position: (
            (offset, own < filters) for offset in self._along_row(tensor.moved(start, position), tensor.spatial[0])
        )


class WgradIm2colLoader(_PixelLoader[InputView]):
    """The input, with a row for what each tap sees of each of a group's channels, in the order of the weight."""

    field, declare = "input", staticmethod(lambda layer: InputView(layer.input))

    def _locate(self, tile: Tile, row: Value) -> Row:
        layer, tensor, window, type = self._layer, self._tensor, self._tensor.window, self._index_type
        channels = Divisor.declare("channels", lambda problem: problem.channels, type)
        taps = per_dimension("taps", layer.rank, lambda problem: problem.taps, Divisor.declare, type)
        own = (tile.first_filter + row).to(type)
        if layer.weight.channels_fastest:
            channel, *tap = unravel(own, [channels, *taps[:-1]])
        else:
            *tap, channel = unravel(own, taps)
        start = (channel + tile.batch[0].to(type) * channels.value if layer.group else channel).to(i64) * tensor.channel
        shifts = [(at * step).to(layer.window.index_type) for at, step in zip(tap, window.dilation, strict=True)]
        is_row = own < tile.filter_stop.to(type)

        def elements(position: Sequence[Value]) -> Iterable[tuple[Value, Value]]:
            corner = window.corner([at.to(layer.window.index_type) for at in position])
            line, inside = start, is_row
            for axis in range(1, layer.rank):
                offset, exists = tensor.along(axis, corner[axis] + shifts[axis])
                line, inside = line + offset, inside & exists
            for column in self._along_row(corner[0] + shifts[0], window.stride[0]):
                offset, exists = tensor.along(0, column)
                yield line + offset, inside & exists

        return elements

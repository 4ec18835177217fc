"""Chooses a norm's walk from its input's strides, and sizes the launch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.kernels.core.signature import array_type
from tilewright.kernels.norms.walks import COLUMN_BLOCKS_PER_SM, Columns, Planes, Walk, block_threads, vectors_in_flight
from tilewright.problem import Tensor, ceil_div, merged, round_up
from tilewright.targets import Chip

# A walk counts in 32 bits, and may look a little past the end.
MOST_EXTENT = 2**31 - 2**16

# Shorter planes leave a warp's lanes idle. With so many samples, a part for each pixel of one costs less than that.
SHORT_PLANE_PIXELS, LEAST_SAMPLES, MOST_PLANE_COLUMNS = 1024, 16, 1 << 21

# On an H100, a pass that only streams is quickest in short runs: so many turns for each warp of `Planes`, and for each
# block of `Columns`. One that sums pays for every part, so it has longer runs, or one wave of blocks.
STREAMING_PLANE_TURNS, SUMMING_PLANE_TURNS, STREAMING_COLUMN_TURNS = 1, 2, 2

# The most columns that a block takes. Fewer make fewer parts, but break the rows into shorter pieces.
STREAMING_COLUMNS, SUMMING_COLUMNS = 256, 128

View = Callable[[Tensor], Tensor | None]


def as_planes(image: Tensor) -> Tensor | None:
    pixels = merged(image.axes[:1:-1])
    return pixels and image.with_axes(*image.axes[:2], pixels)


def _pixel_rows(image: Tensor) -> Tensor | None:
    return (planes := as_planes(image)) and planes.permuted((0, 2, 1))


def _pixel_rows_of_all_samples(image: Tensor) -> Tensor | None:
    matrix = image.as_matrix()
    return matrix.with_axes((1, 0), *matrix.axes) if matrix and matrix.shape[0] < MOST_EXTENT else None


def _sample_rows(image: Tensor) -> Tensor | None:
    columns = merged(image.axes[:0:-1])
    return image.with_axes((1, 0), image.axes[0], columns) if columns and columns[0] <= MOST_PLANE_COLUMNS else None


class Grid(NamedTuple):
    """The size of a walk's launch."""

    splits: int
    width: int


@dataclass(frozen=True)
class Layout:
    """A walk, how it sees an image, and its grids for the kernels that sum and for those that only stream."""

    kind: type[Walk]
    view: View
    summing: Grid
    streaming: Grid

    def parts(self, name: str, input: Tensor, across_samples: bool, fields: int) -> Tensor:
        """(samples, columns or channels, splits, fields), in an order that keeps each group's parts together."""
        samples, channels, columns = (self.view(input) or input).shape
        shape = samples, channels if self.kind is Planes else columns, self.summing.splits, fields
        return Tensor.dense(name, "float32", shape, (3, 2, 0, 1) if across_samples else (3, 2, 1, 0))


def _vector(image: Tensor, chip: Chip) -> int:
    return array_type(image, chip).vector_bytes // image.itemsize


def _runs(image: Tensor, turns: int, chip: Chip) -> Grid:
    """A small image gets shorter runs, to fill the chip."""
    step = chip.lanes * (vector := _vector(image, chip))
    turn = step * vectors_in_flight(vector)
    turns = min(max(image.size // (turn * chip.sms * chip.threads // chip.lanes), 1), turns * 8 // vector)
    splits = ceil_div(image.shape[2], turn * turns)
    return Grid(splits, round_up(ceil_div(image.shape[2], splits), step))


def _column_grids(image: Tensor, chip: Chip) -> Iterator[Grid]:
    (samples, rows, columns), vector, threads = image.shape, _vector(image, chip), block_threads(chip)
    for most_columns, most_turns in ((SUMMING_COLUMNS, None), (STREAMING_COLUMNS, STREAMING_COLUMN_TURNS)):
        tiles = 1 if columns <= threads and columns % most_columns else ceil_div(columns, min(most_columns, threads))
        # Tiles start at whole sectors.
        width = round_up(ceil_div(columns, tiles), 16) // vector if tiles > 1 else columns // vector
        batches = ceil_div(rows, threads // width * vectors_in_flight(vector))
        resident = max(chip.sms * COLUMN_BLOCKS_PER_SM // (samples * ceil_div(columns, width * vector)), 1)
        turns = min(ceil_div(batches, resident), most_turns or batches)
        yield Grid(ceil_div(batches, turns), width)


def layout_for(images: Sequence[Tensor], across_samples: bool, chip: Chip) -> Layout:
    """The input comes first. Each image's pixels must be evenly spaced."""
    planes = as_planes(input := images[0]) or input
    (samples, channels, pixels), views = planes.shape, list[View]()
    if channels > 1 and (planes.strides[1] == 1 or pixels == 1):
        views = [_pixel_rows_of_all_samples, _pixel_rows] if across_samples else [_pixel_rows]
    elif across_samples and samples >= LEAST_SAMPLES and (pixels < SHORT_PLANE_PIXELS or _vector(planes, chip) < 4):
        views = [_sample_rows]
    for view in views:
        if all(map(view, images)):
            return Layout(Columns, view, *_column_grids(view(input) or input, chip))
    return Layout(
        Planes, as_planes, *(_runs(planes, each, chip) for each in (SUMMING_PLANE_TURNS, STREAMING_PLANE_TURNS))
    )

"""Named layouts: how an array's physical shape stands for logical (N, C, ...) or (rows, columns)."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tilewright.ops.describe import checks
from tilewright.problem import Ints, Tensor, ceil_div, row_major
from tilewright.runtime import dlpack
from tilewright.runtime.arrays import ArrayKind


@dataclass(frozen=True)
class Layout:
    """`order` lists the dimensions from the slowest to the fastest, with * for all the spatial ones.

    With a `block`, C counts blocks of so many channels, and those come last. A layout with no * is for matrices: N is
    the rows, C the columns, and any batch dimensions come first.
    """

    order: str
    block: int | None = None

    @property
    def is_for_matrices(self) -> bool:
        return "*" not in self.order

    def dimensions(self, count: int) -> Ints:
        """Which of `count` logical dimensions each physical one is, leaving out the place within a block."""
        first = count - 2 if self.is_for_matrices else 0
        meaning = {"N": [first], "C": [first + 1], "*": range(2, count)}
        return (*range(first), *(dimension for letter in self.order for dimension in meaning[letter]))

    def channel_dimension(self, count: int) -> int:
        return count - 1 if self.is_for_matrices else 1

    def dense(self, name: str, dtype: str, logical: Ints) -> Tensor:
        sizes = list(logical)
        if self.block:
            channel = self.channel_dimension(len(sizes))
            sizes[channel] = ceil_div(sizes[channel], self.block)
        shape = (*(sizes[dimension] for dimension in self.dimensions(len(sizes))), *filter(None, [self.block]))
        return Tensor.dense(name, dtype, shape, row_major(len(shape)))

    def read(self, tensor: Tensor) -> Tensor:
        """The logical tensor, with every channel of every block. A matrix's leading dimensions become its batch."""
        count = len(tensor.shape) - bool(self.block)
        dimensions, channel = self.dimensions(count), self.channel_dimension(count)
        axes, block = [tensor.axes[dimensions.index(dimension)] for dimension in range(count)], None
        if self.block:
            blocks, stride = axes[channel]
            axes[channel], block = (blocks * self.block, tensor.strides[-1]), (self.block, stride)
        batch = tuple(axes[: channel - 1][::-1])
        return replace(tensor.with_axes(*axes[channel - 1 :]), batch=batch, block=block)

    def crop(self, tensor: Tensor, channels: int) -> Tensor:
        """Leaves out the padding of the last block, if so many channels would fill just these blocks."""
        if self.block and ceil_div(channels, self.block) * self.block == tensor.shape[1]:
            return replace(tensor, shape=(tensor.shape[0], channels, *tensor.shape[2:]))
        return tensor


MATRIX = Layout("NC")

LAYOUTS = {
    **dict.fromkeys(("NCW", "NCHW", "NCDHW"), Layout("NC*")),
    **dict.fromkeys(("NWC", "NHWC", "NDHWC"), Layout("N*C")),
    **{f"NC{block}HW{block}": Layout("NC*", block) for block in (4, 8, 16, 32, 64)},
    **{f"COL{block}": Layout("CN", block) for block in (32, 64)},
}


def named(argument: str, name: Any, for_matrices: bool) -> Layout | None:
    if name is None:
        return None
    checks.one_of(argument, name, [each for each, layout in LAYOUTS.items() if layout.is_for_matrices == for_matrices])
    return LAYOUTS[name]


def check_stored(tensor: Tensor, name: str, dimensions: int | None = None) -> None:
    """That an array can be in this layout, with so many logical dimensions if they are given."""
    layout = LAYOUTS[name]
    count = len(tensor.shape) - bool(layout.block)
    if count < 2 or count != (dimensions or count) or tensor.shape[-1] != (layout.block or tensor.shape[-1]):
        wanted = f"{dimensions + bool(layout.block)}" if dimensions else f"at least {2 + bool(layout.block)}"
        last = f", the last of size {layout.block}" if layout.block else ""
        raise ValueError(
            f"{tensor.name} in layout {name} must have {wanted} dimensions{last}, not shape {tensor.shape}"
        )


def _adopt(given: Any, layout: Any) -> tuple[Any, ArrayKind, Tensor]:
    checks.one_of("layout", layout, list(LAYOUTS))
    array, kind = dlpack.with_kind("array", given)
    return array, kind, kind.describe("array", kind.outline(array))


def _matching_views(kind: ArrayKind, layout: Layout, logical: Any, stored: Any) -> Iterator[tuple[Any, Any]]:
    """Views of the same values in both arrays: the whole blocks, and then the rest."""
    count, block = logical.ndim, layout.block or 1
    channel, move = layout.channel_dimension(count), kind.library.moveaxis
    stored = move(stored if layout.block else stored[..., None], tuple(range(count)), layout.dimensions(count))
    logical, stored = move(logical, channel, -1), move(stored, channel, -2)
    whole, rest = divmod(logical.shape[-1], block)
    yield logical[..., : whole * block].reshape(*logical.shape[:-1], whole, block), stored[..., :whole, :]
    if rest:
        yield logical[..., whole * block :], stored[..., whole, :rest]


def to_layout(array: Any, layout: str) -> Any:
    """A copy of logical (N, C, ...), or of (..., rows, columns), in a named layout. Blocks are padded with zeros."""
    source, kind, tensor = _adopt(array, layout)
    if len(tensor.shape) < 2:
        raise ValueError(f"array must have at least two dimensions for layout {layout}, not shape {tensor.shape}")
    stored = kind.allocator(LAYOUTS[layout].dense("stored", tensor.dtype, tensor.shape), kind.outline(source)[1])()
    stored[...] = 0
    for values, place in _matching_views(kind, LAYOUTS[layout], source, stored):
        place[...] = values
    return stored if source is array else dlpack.hand_back(stored, array)


def from_layout(array: Any, layout: str, channels: int | None = None) -> Any:
    """The inverse of `to_layout`, as a contiguous copy. Without `channels`, the last block's padding is kept."""
    source, kind, tensor = _adopt(array, layout)
    check_stored(tensor, layout)
    logical = LAYOUTS[layout].read(tensor)
    if channels is not None:
        logical = LAYOUTS[layout].crop(logical, checks.integer("channels", channels, least=0))
        if logical.shape[1] != channels:
            raise ValueError(f"array of shape {tensor.shape} in layout {layout} cannot hold just channels={channels}")
    shape = (*(size for size, _ in logical.batch[::-1]), *logical.shape)
    result = kind.allocator(
        Tensor.dense("logical", tensor.dtype, shape, row_major(len(shape))), kind.outline(source)[1]
    )()
    for place, values in _matching_views(kind, LAYOUTS[layout], result, source):
        place[...] = values
    return result if source is array else dlpack.hand_back(result, array)

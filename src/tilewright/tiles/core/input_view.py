"""The input as threads read it. Every loader but TMA's, and the slow path for NaNs, goes through this one map."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.lang import Int, Value, i64
from tilewright.tiles.core.spec import InputSpec
from tilewright.tiles.core.strided import Strided
from tilewright.tiles.core.window import Window


class InputView(Strided):
    """A map from (sample, position, channel) to an address and a mask: the strides, with the padding mode applied.

    A position counts from the input's first element, the fastest axis first, and may lie in the padding.
    """

    def __init__(self, spec: InputSpec) -> None:
        self.window = Window(spec.window)
        super().__init__("input", spec)

    def along(self, axis: int, at: Value) -> tuple[Value, Value | bool]:
        """One axis's share of the map: an offset in bytes, and whether there is a value there."""
        index, inside = self.window.resolve(axis, at)
        return index.to(i64) * self.spatial[axis], inside

    def seen(self, start: Value, corner: Sequence[Value], tap: Sequence[Int], wanted: Value) -> tuple[Value, Value]:
        """The address and mask of what a tap sees from a window's `corner`, in the sample that begins at `start`."""
        for axis, (at, index, dilation) in enumerate(zip(corner, tap, self.window.dilation, strict=True)):
            offset, inside = self.along(axis, at + index * dilation)
            start, wanted = start + offset, wanted & inside
        return start, wanted

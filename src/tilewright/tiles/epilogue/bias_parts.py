"""Where a weight gradient's kernel leaves the bias's gradient: in fp32 parts, each with a sum for every filter."""

from __future__ import annotations

from tilewright.lang import Int, Value, f32, i64, load, parameter, pointer, store
from tilewright.problem.rewrites import BIAS_PARTS


class BiasParts:
    """The scratch that holds the partial sums. Make it where the kernel's arguments are `about` the layer."""

    def __init__(self) -> None:
        self._start, self.filters = pointer(BIAS_PARTS), parameter("filters", lambda layer: layer.filters)

    def _address(self, part: Int, filter: Value) -> Value:
        return self._start + (self.filters * part + filter).to(i64) * f32.bytes

    def load(self, part: Int, filter: Value, wanted: Value) -> Value:
        return load(f32, self._address(part, filter), wanted)

    def store(self, part: Int, filter: Value, total: Value, wanted: Value) -> None:
        store(self._address(part, filter), total, wanted)

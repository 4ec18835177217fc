"""The function from sums to outputs, in fp32. Every kernel's way out applies it, once."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from tilewright.lang import Value, f32, i64, load, parameter, pointer
from tilewright.problem import Problem, Tensor
from tilewright.tiles.form import Form
from tilewright.tiles.fragment import Fragment
from tilewright.tiles.schedule import Tile

# A thread's outputs, by their (pixel, filter) offsets in a fragment.
Outputs = Callable[[int, int], Value]

EARLY_FILTERS = 4


def _bias(problem: Problem) -> Tensor:
    assert problem.bias is not None
    return problem.bias


class Epilogue:
    def __init__(self, form: Form) -> None:
        self._bias_type = form.bias_type
        self.filters = parameter("filters", lambda problem: problem.filters)
        if form.bias_type:
            self._bias = pointer("bias")
            self._stride_bytes = parameter("bias_stride_bytes", lambda p: _bias(p).strides[0] * _bias(p).itemsize, i64)

    def for_filter(self, filter: Value) -> Callable[[Value], Value]:
        """Starts the loads that this filter's outputs need."""
        if self._bias_type is None:
            return lambda total: total
        bias = load(self._bias_type, self._bias + filter.to(i64) * self._stride_bytes, filter < self.filters)
        return lambda total: total + bias.to(f32)

    def outputs(self, sums: Fragment, tile: Tile) -> Outputs:
        """If a thread has few filters, their loads start now. More would hold too many registers, and wait until used."""
        first = tile.first_filter + sums.origin[1] + sums.lane[1]
        function = cache(lambda offset: self.for_filter(first + offset))
        if len(offsets := sorted({filter for _, filter in sums.registers})) <= EARLY_FILTERS:
            for offset in offsets:
                function(offset)
        return lambda pixel, filter: function(filter)(sums[pixel, filter])

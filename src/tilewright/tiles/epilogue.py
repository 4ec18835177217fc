"""The function from sums to outputs, in fp32. Every kernel's way out applies it, once."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.lang import Value, f32, i64, load, parameter, pointer
from tilewright.problem import Problem, Tensor
from tilewright.tiles.form import Form
from tilewright.tiles.fragment import Fragment
from tilewright.tiles.schedule import Tile

# A thread's outputs, by their (pixel, filter) offsets in a fragment.
Outputs = Callable[[int, int], Value]


def _bias(problem: Problem) -> Tensor:
    assert problem.bias is not None
    return problem.bias


def term_count(form: Form) -> int:
    return int(form.bias_type is not None)


class Epilogue:
    def __init__(self, form: Form) -> None:
        self._bias_type = form.bias_type
        self.filters = parameter("filters", lambda problem: problem.filters)
        if form.bias_type:
            self._bias = pointer("bias")
            self._stride_bytes = parameter("bias_stride_bytes", lambda p: _bias(p).strides[0] * _bias(p).itemsize, i64)

    def terms(self, filter: Value) -> list[Value]:
        """Starts loading what this filter's outputs need besides their sums. There are `term_count` values."""
        if self._bias_type is None:
            return []
        return [load(self._bias_type, self._bias + filter.to(i64) * self._stride_bytes, filter < self.filters)]

    def apply(self, total: Value, terms: Sequence[Value]) -> Value:
        return total + terms[0].to(f32) if terms else total

    def outputs(self, sums: Fragment, tile: Tile) -> Outputs:
        """Each thread loads the terms of all its filters now, so they had better be few."""
        first = tile.first_filter + sums.origin[1] + sums.lane[1]
        terms = {offset: self.terms(first + offset) for offset in sums.filter_offsets}
        return lambda pixel, filter: self.apply(sums[pixel, filter], terms[filter])

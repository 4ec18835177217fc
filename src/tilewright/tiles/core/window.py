"""A convolution's sliding window as run-time arguments, and what it finds past the input's edges."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from tilewright.lang import Type, Value, i32, maximum, minimum, parameter, select
from tilewright.problem import Problem
from tilewright.tiles.core.spec import WindowSpec

T = TypeVar("T")


def per_dimension(
    name: str,
    rank: int,
    values: Callable[[Problem], Sequence[int]],
    declare: Callable[[str, Callable[[Problem], int], Type], T],
    type: Type = i32,
) -> list[T]:
    """Declares an argument for each spatial dimension, the fastest first."""

    def one(axis: int) -> T:
        return declare(f"{name}_{'whd'[axis]}", lambda problem: values(problem)[-1 - axis], type)

    return [one(axis) for axis in range(rank)]


class Window:
    """Each list has the fastest dimension first. The padding is that before the input."""

    def __init__(self, spec: WindowSpec) -> None:
        def declare(name: str, values: Callable[[Problem], Sequence[int]]) -> list[Value]:
            return per_dimension(name, spec.rank, values, parameter, spec.index_type)

        self._mode, self._factors = spec.padding_mode, spec.factors
        self.input_size = declare("input", lambda problem: problem.input_size)
        self.taps = declare("taps", lambda problem: problem.taps)
        self.stride = declare("stride", lambda problem: problem.stride)
        self.padding = declare("padding", lambda problem: problem.padding_before)
        self.dilation = declare("dilation", lambda problem: problem.dilation)

    def corner(self, position: Sequence[Value]) -> list[Value]:
        """Where the first tap of an output position reads."""
        return [at * stride - pad for at, stride, pad in zip(position, self.stride, self.padding, strict=True)]

    def resolve(self, axis: int, at: Value) -> tuple[Value, Value | bool]:
        """The input index that stands for a padded one, and whether there is one. If there is, it is in bounds."""
        size = self.input_size[axis]
        if (factor := self._factors[axis]) > 1:
            index = maximum(at, 0) // factor
            return index, (index * factor == at) & (index < size)
        if self._mode == "zeros":
            return at, (at >= 0) & (at < size)
        if self._mode == "reflect":
            at = maximum(at, -at)
            at = select(at < size, at, size - 2 - (at - size))
        elif self._mode == "circular":
            at = select(at < 0, at + size, select(at < size, at, at - size))
        # This is all of "replicate". For the others it keeps the reads of unused positions in bounds.
        return minimum(maximum(at, 0), size - 1), True

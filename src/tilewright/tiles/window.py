"""A convolution's sliding window, as run-time arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from tilewright.lang import parameter
from tilewright.problem import Problem
from tilewright.tiles.divide import Divisor

T = TypeVar("T")


def per_dimension(
    declare: Callable[[str, Callable[[Problem], int]], T],
    name: str,
    rank: int,
    values: Callable[[Problem], Sequence[int]],
) -> list[T]:
    """Declares an argument for each spatial dimension, the fastest first."""

    def one(axis: int) -> T:
        return declare(f"{name}_{'whd'[axis]}", lambda problem: values(problem)[-1 - axis])

    return [one(axis) for axis in range(rank)]


class Window:
    """Each list has the fastest dimension first, as TMA does. The padding is that before the input."""

    def __init__(self, rank: int) -> None:
        self.output_size = per_dimension(Divisor.declare, "output", rank, lambda problem: problem.output_size)
        self.taps = per_dimension(parameter, "taps", rank, lambda problem: problem.taps)
        self.stride = per_dimension(parameter, "stride", rank, lambda problem: problem.stride)
        self.padding = per_dimension(parameter, "padding", rank, lambda problem: [pad[0] for pad in problem.padding])
        self.dilation = per_dimension(parameter, "dilation", rank, lambda problem: problem.dilation)

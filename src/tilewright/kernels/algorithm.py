"""What planning needs to know of a kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from tilewright.problem import Problem, Tensor
from tilewright.targets import Chip
from tilewright.tiles.form import Form, Tiling


@dataclass(frozen=True)
class Work:
    """What a config does for a problem, as counts for the cost model. A step is one stage's products."""

    tiling: Tiling
    tiles: int
    steps_per_tile: float
    # How many steps the loads may run ahead of the products.
    lookahead_steps: int
    # What arrives in a block's shared memory in an average step, and the part of it that the block asks L2 for.
    received_bytes: float
    requested_bytes: float


@dataclass(frozen=True, eq=False)
class Algorithm:
    """A kernel function, with what it can run.

    `configs` raises NotImplementedError, naming the reason, for a problem that the kernel cannot take. Filters that
    `reads_filters` turns down are repacked first.
    """

    function: Callable[[Form, Any, Chip], None]
    configs: Callable[[Problem, Chip], Iterable[Any]]
    work: Callable[[Problem, Any], Work]
    reads_filters: Callable[[Tensor], bool]

    @property
    def name(self) -> str:
        return self.function.__name__


def algorithm(
    configs: Callable[[Problem, Chip], Iterable[Any]],
    work: Callable[[Problem, Any], Work],
    reads_filters: Callable[[Tensor], bool],
) -> Callable[[Callable[[Form, Any, Chip], None]], Algorithm]:
    return lambda function: Algorithm(function, configs, work, reads_filters)

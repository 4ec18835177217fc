"""What planning needs to know of a kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from tilewright.kernels.passes.repack import Packing
from tilewright.problem import Problem
from tilewright.targets import Chip
from tilewright.targets.warp_instruction import WarpInstruction
from tilewright.tiles.core.spec import KernelSpec
from tilewright.tiles.core.tiling import HopperTiling, Tiling


class Unsuitable(Exception):
    """A kernel cannot take a problem. The message says why."""


@dataclass(frozen=True)
class Gathering:
    """What threads load. A run is the places that one load fills, and a share is the runs that a warp takes at once."""

    patches_per_step: float
    patch_runs: float
    share_runs: int
    loads_per_run: int
    sectors_per_load: float
    patches: int


@dataclass(frozen=True)
class HopperWork:
    """What a config does for a problem, as counts for the cost model. A step is one stage's products."""

    tiling: HopperTiling
    tiles: int
    steps_per_tile: float
    # How many steps the loads may run ahead of the products.
    lookahead_steps: int
    # What TMA brings to a block's shared memory in an average step, and the part of it that the block asks L2 for.
    received_bytes: float
    requested_bytes: float
    gathering: Gathering | None = None
    # The rows in a step that TMA must walk to one by one, where they are too short to hide that.
    short_rows: int = 0
    resident: int = 1


@dataclass(frozen=True)
class PortableWork:
    tiling: Tiling
    tiles: int
    steps_per_tile: float
    instruction: WarpInstruction
    warps: int
    # How many blocks fit on an SM.
    resident: int


@dataclass(frozen=True)
class BoxWork:
    """A block loads a box's patch, multiplies it and stores it. The counts are for one warp and one box."""

    tiles: int
    boxes_per_block: int
    warps: int
    resident: int
    # Instructions that compute, accesses to shared and to global memory, and 16x16x16 matrix products.
    arithmetic: float
    shared_accesses: float
    copies: float
    loads: float
    stores: float
    products: float
    # Of those accesses, the ones that transpose into shared memory, and the stores whose lanes are far apart.
    transposing_accesses: float
    scattered_stores: float
    # What a box's copies ask of L2, and in how many separate stretches of memory.
    requested_bytes: float
    stretches: float


Work = HopperWork | PortableWork | BoxWork
Function = Callable[[KernelSpec, Any, Chip], None]


def always(problem: Problem, config: Any) -> bool:
    return True


def never(problem: Problem, config: Any) -> bool:
    return False


@dataclass(frozen=True, eq=False)
class Algorithm:
    """A kernel function, with what it can run.

    `configs` raises Unsuitable for a problem that the kernel cannot take. `packing` says how the filters must first be
    repacked, if at all, and `view` how the kernel then sees the problem. `work` and the function get that problem.

    Two more get the problem as it was before, and say what an Inf or NaN needs. A config `adds_zero_terms` if it
    multiplies real values by zeros that are no terms of the sum (tiles/epilogue/fallback.py). One that
    `skips_padding` uses `LiveTaps`, which may leave out terms that are zeros.
    """

    function: Function
    configs: Callable[[Problem, Chip], Iterable[Any]]
    work: Callable[[Problem, Any, Chip], Work]
    packing: Callable[[Problem, Any, Chip], Packing | None]
    view: Callable[[Problem], Problem] = lambda problem: problem
    adds_zero_terms: Callable[[Problem, Any], bool] = never
    skips_padding: Callable[[Problem, Any], bool] = never

    @property
    def name(self) -> str:
        return self.function.__name__


def algorithm(*parts: Any, **named_parts: Any) -> Callable[[Function], Algorithm]:
    """Decorates a kernel function with the rest of an `Algorithm`."""
    return lambda function: Algorithm(function, *parts, **named_parts)

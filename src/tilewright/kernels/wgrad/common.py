"""What these kernels have in common: the problems that they take, and how their work is counted."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.kernels.core.algorithm import Unsuitable
from tilewright.kernels.direct import common as direct
from tilewright.kernels.direct.cost import BoxWork
from tilewright.kernels.proposers.wgrad import Wgrad
from tilewright.lang import Value, block_index, grid
from tilewright.problem import Problem, WeightGradient, ceil_div
from tilewright.targets import Chip
from tilewright.tiles.core.divide import Divisor
from tilewright.tiles.core.spec import NARROW_LIMIT, KernelSpec, spec_of
from tilewright.tiles.direct.box_sums import Factor, box_count
from tilewright.tiles.direct.boxes import BoxTiling

WGRAD = Wgrad(adds_zero_terms=True)


def check_supported(problem: WeightGradient) -> tuple[Problem, KernelSpec]:
    """The layer whose weight gradient this is, and that layer's spec."""
    layer = problem.layer
    direct.check_extents(layer)
    if max(layer.pixels, layer.weight.bytes * 2) >= NARROW_LIMIT:
        raise Unsuitable("it takes neither 2^31 pixels nor a GiB of weights")
    return layer, spec_of(layer)


def can_promote(problem: WeightGradient, period: int) -> bool:
    """A sum that is longer than its `period` of promotion is added up in its parts, so there must be some."""
    return problem.splits > 1 or problem.terms <= period


def blocks_per_sm(factors: Sequence[Factor], registers: int, chip: Chip) -> int:
    if any(factor.thread_map.runs > direct.MAX_COPIES for factor in factors):
        return 0
    return chip.blocks_per_sm(factors[0].thread_map.threads, registers, sum(factor.memory.bytes for factor in factors))


def filter_tiles(problem: WeightGradient, tiling: BoxTiling) -> int:
    return ceil_div(problem.layer.filters, tiling.filters)


def launch_by_filters(tiling: BoxTiling, threads: int, blocks_per_sm: int) -> tuple[Value, Value]:
    """A block for each tile of filters in each part of the sums. Gives this block's part and tile."""
    grid(lambda problem: filter_tiles(problem, tiling) * problem.splits, threads, blocks_per_sm=blocks_per_sm)
    return Divisor.declare("weight_tiles", lambda problem: filter_tiles(problem, tiling)).divmod(block_index())


def work(
    problem: WeightGradient,
    tiling: BoxTiling,
    factors: Sequence[Factor],
    chip: Chip,
    *,
    weight_tiles: int,
    blocks_per_sm: int,
    sums: int,
    arithmetic: float,
    shared_accesses: float,
    products: float = 0,
) -> BoxWork:
    """Adds the patches' share to a kernel's own counts. Each thread stores so many `sums`, once for all its boxes."""
    boxes = ceil_div(box_count(factors[0].view(problem), tiling), problem.splits)
    inputs = ((factor, factor.view(problem).input) for factor in factors)
    each = (direct.traffic(factor, input, input.shape[1], chip) for factor, input in inputs)
    patches = direct.Traffic(*map(sum, zip(*each, strict=True)))
    return BoxWork(
        tiles=weight_tiles * problem.splits,
        boxes_per_block=boxes,
        warps=factors[0].thread_map.threads // chip.lanes,
        blocks_per_sm=blocks_per_sm,
        arithmetic=arithmetic,
        shared_accesses=shared_accesses,
        stores=sums / boxes,
        products=products,
        scattered_stores=0,
        **patches._asdict(),
    )

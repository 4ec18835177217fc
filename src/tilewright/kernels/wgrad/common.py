"""What these kernels have in common: the problems that they take, and how their work is counted."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.kernels.algorithm import BoxWork, Unsuitable
from tilewright.kernels.direct import common as direct
from tilewright.lang import Value, block_index, grid
from tilewright.problem import Problem, WeightGradient, ceil_div, layer_of
from tilewright.targets import Chip
from tilewright.tiles.core.divide import Divisor
from tilewright.tiles.core.spec import NARROW_LIMIT, PROMOTION_TERMS, KernelSpec, spec_of
from tilewright.tiles.direct.box_sums import Factor, box_count
from tilewright.tiles.direct.boxes import BoxTiling


def check_supported(problem: Problem) -> tuple[Problem, KernelSpec]:
    """The layer whose weight gradient this is, and that layer's spec."""
    if not isinstance(problem, WeightGradient):
        raise Unsuitable("it takes only weight gradients")
    layer = problem.layer
    direct.check_extents(layer)
    if max(layer.pixels, layer.weight.bytes * 2) >= NARROW_LIMIT:
        raise Unsuitable("it takes neither 2^31 pixels nor a GiB of weights")
    return layer, spec_of(layer)


def can_promote(problem: Problem, period: int | None) -> bool:
    """Long sums are added up in their parts, so there must be some."""
    return period is None or problem.splits > 1


def tensor_core_period(spec: KernelSpec) -> int | None:
    return PROMOTION_TERMS if spec.long_sum else None


def resident_blocks(factors: Sequence[Factor], registers: int, chip: Chip) -> int:
    if any(factor.spread.runs > direct.MAX_COPIES for factor in factors):
        return 0
    return chip.resident_blocks(factors[0].spread.threads, registers, sum(factor.patch.bytes for factor in factors))


def filter_tiles(problem: Problem, tiling: BoxTiling) -> int:
    return ceil_div(layer_of(problem).filters, tiling.filters)


def launch_by_filters(tiling: BoxTiling, threads: int, resident: int) -> tuple[Value, Value]:
    """A block for each tile of filters in each part of the sums. Gives this block's part and tile."""
    grid(lambda problem: filter_tiles(problem, tiling) * problem.splits, threads, resident=resident)
    return Divisor.declare("weight_tiles", lambda problem: filter_tiles(problem, tiling)).divmod(block_index())


def work(
    problem: Problem,
    tiling: BoxTiling,
    factors: Sequence[Factor],
    chip: Chip,
    *,
    weight_tiles: int,
    resident: int,
    sums: int,
    arithmetic: float,
    shared_accesses: float,
    products: float = 0,
) -> BoxWork:
    """Adds the patches' share to a kernel's own counts. Each thread stores so many `sums`, once for all its boxes."""
    boxes = ceil_div(box_count(factors[0].view(problem), tiling), problem.splits)
    inputs = ((factor, factor.view(problem).input) for factor in factors)
    each = (direct.traffic(factor.patch, factor.spread, input, input.shape[1], chip) for factor, input in inputs)
    patches = direct.Traffic(*map(sum, zip(*each, strict=True)))
    return BoxWork(
        tiles=weight_tiles * problem.splits,
        boxes_per_block=boxes,
        warps=factors[0].spread.threads // chip.lanes,
        resident=resident,
        arithmetic=arithmetic,
        shared_accesses=shared_accesses,
        stores=sums / boxes,
        products=products,
        scattered_stores=0,
        **patches._asdict(),
    )

"""What these kernels have in common: the problems that they take, and how their work is counted."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.kernels import boxed
from tilewright.kernels.algorithm import BoxWork, Unsuitable
from tilewright.problem import Problem, WeightGradient, ceil_div
from tilewright.targets import Chip
from tilewright.tiles.box_memory import CHANNELS, copies_directly
from tilewright.tiles.box_sums import Factor, box_count
from tilewright.tiles.boxes import BoxTiling
from tilewright.tiles.form import NARROW_LIMIT, PROMOTION_TERMS, Form, form_of


def check_supported(problem: Problem) -> tuple[Problem, Form]:
    """The layer, and its form."""
    if not isinstance(problem, WeightGradient):
        raise Unsuitable("it takes only weight gradients")
    layer = problem.layer
    boxed.check_extents(layer)
    if max(layer.pixels, layer.weight.bytes * 2) >= NARROW_LIMIT:
        raise Unsuitable("it takes neither 2^31 pixels nor a GiB of weights")
    return layer, form_of(layer)


def can_promote(problem: Problem, period: int | None) -> bool:
    """Long sums are added up in their parts, so there must be some."""
    return period is None or problem.splits > 1


def tensor_core_period(form: Form) -> int | None:
    return PROMOTION_TERMS if form.long_sum else None


def resident_blocks(factors: Sequence[Factor], registers: int, chip: Chip) -> int:
    if any(factor.spread.steps > boxed.MAX_COPIES for factor in factors):
        return 0
    return chip.resident_blocks(factors[0].spread.threads, registers, sum(factor.patch.bytes for factor in factors))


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
    copies = loads = transposing = requested_bytes = stretches = 0.0
    for factor in factors:
        patch, spread, input = factor.patch, factor.spread, factor.view(problem).input
        direct, extents = copies_directly(patch, patch.type, spread, chip), (input.shape[1], *input.shape[:1:-1])
        real = list(map(min, patch.sizes, extents))
        copies, loads = copies + spread.steps * direct, loads + spread.steps * (not direct)
        transposing += (spread.along != patch.along) * spread.steps * spread.width ** (1 + (patch.along == CHANNELS))
        requested_bytes += math.prod(real) * patch.type.bytes
        stretches += boxed.stretches(real, spread.along, extents)
    return BoxWork(
        tiles=weight_tiles * problem.splits,
        boxes_per_block=boxes,
        warps=factors[0].spread.threads // chip.lanes,
        resident=resident,
        arithmetic=arithmetic,
        shared_accesses=shared_accesses,
        copies=copies,
        loads=loads,
        stores=sums / boxes,
        products=products,
        transposing_accesses=transposing,
        scattered_stores=0,
        requested_bytes=requested_bytes,
        stretches=stretches,
    )

"""The best tile changes with the size, but one that is nearly as good is seldom worth the time to compile the best."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.kernels.core.plan import Plan
from tilewright.planning.bundled import structure_key
from tilewright.problem import WeightGradient
from tilewright.runtime.bundle import Index, is_strict
from tilewright.tiles.core.settings import SAME_BITS, marked

MOST_SLOWDOWN = 1.15

_taken: set[tuple[Any, ...]] = set()


def sum_order(plan: Plan) -> tuple[Any, ...]:
    """Plans that agree in this give the same bits. Tiles also cut up a weight gradient's sums, and statistics."""
    is_cut_up = isinstance(plan.problem, WeightGradient) or plan.problem.epilogue.moments
    free = () if is_cut_up else marked(plan.main.settings, SAME_BITS)
    return plan.kernel, *(value for name, value in plan.config.items() if name not in free)


def take(plans: Sequence[Plan], index: Index | None = None) -> Plan:
    """The first plan, or a close one whose kernel is at hand: in the process, or in a bundle with this index.

    No result depends on which.
    """

    def is_at_hand(plan: Plan) -> bool:
        is_loaded = plan.main.structure in _taken and not is_strict()
        return is_loaded or bool(index and structure_key(plan) in index.structures)

    best = plans[0]
    close = (plan for plan in plans if best.measured_us is None and plan.time_us <= MOST_SLOWDOWN * best.time_us)
    plan = next((each for each in close if is_at_hand(each) and sum_order(each) == sum_order(best)), best)
    _taken.add(plan.main.structure)
    return plan

"""The best tile changes with the size, but one that is nearly as good is seldom worth the time to compile the best."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.kernels.core.plan import Plan
from tilewright.problem import WeightGradient
from tilewright.tiles.core.settings import SAME_BITS, marked

MOST_SLOWDOWN = 1.15

_taken: set[tuple[Any, ...]] = set()


def sum_order(plan: Plan) -> tuple[Any, ...]:
    """Plans that agree in this give the same bits. Tiles also cut up a weight gradient's sums, and statistics."""
    is_cut_up = isinstance(plan.problem, WeightGradient) or plan.problem.epilogue.moments
    free = () if is_cut_up else marked(plan.main.settings, SAME_BITS)
    return plan.kernel, *(value for name, value in plan.config.items() if name not in free)


def take(plans: Sequence[Plan]) -> Plan:
    """The first plan, or a close one whose kernel this process has taken before. No result depends on which."""
    best = plans[0]
    close = (plan for plan in plans if best.measured_us is None and plan.time_us <= MOST_SLOWDOWN * best.time_us)
    plan = next((each for each in close if each.main.structure in _taken and sum_order(each) == sum_order(best)), best)
    _taken.add(plan.main.structure)
    return plan

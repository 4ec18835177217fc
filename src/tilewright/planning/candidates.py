"""Lists the plans for a problem, best first."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from tilewright import rewrites
from tilewright.kernels import ALGORITHMS, Algorithm
from tilewright.kernels.algorithm import Unsuitable
from tilewright.kernels.repack import MAX_GROWTH_BYTES
from tilewright.planning import store
from tilewright.planning.plan import Plan
from tilewright.planning.preferences import Forced
from tilewright.problem import Problem
from tilewright.targets import Chip

SPLITS = (2, 4, 8, 16, 64)
MAX_PARTS_BYTES = 32 << 20

# Each part of a split sum must be worth a launch's fixed costs.
MIN_SPLIT_TERMS = 256


def _plans(algorithm: Algorithm, problem: Problem, chip: Chip) -> Iterator[Plan]:
    most_bytes = problem.weight.bytes + MAX_GROWTH_BYTES
    for plan in _whole_and_split(algorithm, problem, chip):
        if plan.settings.cluster <= chip.sms and plan.main_problem.weight.bytes <= most_bytes:
            yield plan


def _whole_and_split(algorithm: Algorithm, problem: Problem, chip: Chip) -> Iterator[Plan]:
    for config in algorithm.configs(problem, chip):
        yield Plan(algorithm, config, 1, problem, chip)
    for splits in SPLITS:
        parts = rewrites.in_parts(problem, splits)
        # With more outputs than this, the largest tiles would already fill the chip.
        crowded = parts.output.size > chip.sms * 128 * 256
        if crowded or parts.output.bytes > MAX_PARTS_BYTES or problem.terms < splits * MIN_SPLIT_TERMS:
            return
        plans = (Plan(algorithm, config, splits, problem, chip) for config in algorithm.configs(parts, chip))
        yield from (plan for plan in plans if plan.work.tiles <= max(2 * chip.sms, splits))


def _every_plan(problem: Problem, chip: Chip) -> list[Plan]:
    plans: list[Plan] = []
    for algorithm in ALGORITHMS.values():
        with suppress(Unsuitable):
            plans.extend(_plans(algorithm, problem, chip))
    return plans


def _forced_plans(forced: Forced, problem: Problem, chip: Chip) -> list[Plan]:
    cannot = f"the forced kernel {forced.algorithm.name!r} cannot run this problem"
    try:
        plans = list(_plans(forced.algorithm, problem, chip))
    except Unsuitable as refusal:
        raise ValueError(f"{cannot}: {refusal}") from None
    if not plans:
        raise ValueError(f"{cannot}: none of its configs fits the chip")
    for name, value in forced.config.items():
        if name not in plans[0].config:
            raise ValueError(f"{cannot} with {name}={value!r}: its settings are {', '.join(plans[0].config)}")
        offered = sorted({plan.config[name] for plan in plans})
        if value not in offered:
            raise ValueError(
                f"{cannot} with {name}={value!r}: given the settings before it, {name} is one of {offered}"
            )
        plans = [plan for plan in plans if plan.config[name] == value]
    return plans


def candidates(problem: Problem, chip: Chip, forced: Forced | None = None) -> list[Plan]:
    """The stored winner, if there is one, and then the rest in the cost model's order."""
    problem = rewrites.simplified(problem)
    plans = _forced_plans(forced, problem, chip) if forced else _every_plan(problem, chip)
    if winner := store.load(problem, chip):
        for index, plan in enumerate(plans):
            if plan.algorithm is ALGORITHMS.get(winner.kernel) and plan.config == winner.config:
                plans[index] = replace(plan, measured_us=winner.measured_us)
    return sorted(plans, key=lambda plan: (plan.measured_us is None, plan.sort_key))

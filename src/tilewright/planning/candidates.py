"""Lists the plans for a problem, best first."""

from __future__ import annotations

from dataclasses import replace

from tilewright.kernels import ALGORITHMS, Algorithm
from tilewright.planning import cost, store
from tilewright.planning.plan import Plan, as_seen_by
from tilewright.planning.preferences import Forced
from tilewright.problem import Problem
from tilewright.targets import Chip


def _plans(algorithm: Algorithm, problem: Problem, chip: Chip) -> list[Plan]:
    seen = as_seen_by(algorithm, problem)
    return [
        Plan(algorithm, config, problem, chip, cost.predicted_us(algorithm.work(seen, config), seen, chip))
        for config in algorithm.configs(seen, chip)
    ]


def _every_plan(problem: Problem, chip: Chip) -> list[Plan]:
    plans, refusals = [], []
    for algorithm in ALGORITHMS.values():
        try:
            plans += _plans(algorithm, problem, chip)
        except NotImplementedError as refusal:
            refusals.append(refusal)
    if not plans:
        # The first algorithm is the most general, so its reason is the one that names what is missing.
        raise refusals[0]
    return plans


def _forced_plans(forced: Forced, problem: Problem, chip: Chip) -> list[Plan]:
    cannot = f"the forced kernel {forced.algorithm.name!r} cannot run this problem"
    try:
        plans = _plans(forced.algorithm, problem, chip)
    except NotImplementedError as refusal:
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
    problem = problem.simplified()
    plans = _forced_plans(forced, problem, chip) if forced else _every_plan(problem, chip)
    if winner := store.load(problem, chip):
        for index, plan in enumerate(plans):
            if plan.algorithm is ALGORITHMS.get(winner.kernel) and plan.config == winner.config:
                plans[index] = replace(plan, measured_us=winner.measured_us)
    return sorted(plans, key=lambda plan: (plan.measured_us is None, plan.predicted_us))

"""Lists the plans for a problem, best first."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from tilewright.kernels import ALGORITHMS, Algorithm
from tilewright.kernels.core.algorithm import Unsuitable
from tilewright.kernels.core.plan import Plan
from tilewright.planning import correction, store
from tilewright.planning.preferences import Forced
from tilewright.problem import AnyProblem, Problem, rewrites
from tilewright.targets import Chip
from tilewright.targets.capabilities import array_types

# An eager call and each further launch, on the slowest host that we measured beside an H100. The fastest took half.
CALL_US, LAUNCH_US = 19, 9

# The most GPU time that is given up to save a launch. A layer's time on the host is often hidden, or captured.
MOST_US_FOR_LAUNCH = 3


def sort_key(plan: Plan) -> tuple[float, float]:
    """Lower is better. Eager calls come no faster than the host makes them, so on tiny layers launches count."""
    further = plan.launch_count - 1
    waiting_us = max(CALL_US + LAUNCH_US * further - plan.time_us, 0)
    return plan.time_us + min(waiting_us, MOST_US_FOR_LAUNCH * further), plan.time_us


def _plans_of(algorithms: Iterable[Algorithm], problem: AnyProblem, chip: Chip) -> list[Plan]:
    plans: list[Plan] = []
    for algorithm in algorithms:
        with suppress(Unsuitable):
            plans.extend(algorithm.plans(problem, chip))
    return plans


# `runs_whole` asks for a layer and its phases just before `candidates` does.
@lru_cache(maxsize=9)
def _every_plan(problem: AnyProblem, chip: Chip) -> tuple[Plan, ...]:
    specialists = (each for each in ALGORITHMS.values() if each.specialist)
    plans = _plans_of(specialists, problem, chip) or _plans_of(ALGORITHMS.values(), problem, chip)
    return tuple(correction.with_predictions(plans, chip))


def _forced_plans(forced: Forced, problem: AnyProblem, chip: Chip) -> list[Plan]:
    """Empty if the kernel cannot run the problem and is not required to."""
    cannot = f"the forced kernel {forced.algorithm.name!r} cannot run this problem"
    if not (plans := _plans_of([forced.algorithm], problem, chip)):
        if not forced.is_required:
            return []
        raise ValueError(f"{cannot}: {why_unsuitable(forced.algorithm, problem, chip)}")
    for name, value in forced.config.items():
        if name not in (settings := dict.fromkeys(each for plan in plans for each in plan.config)):
            raise ValueError(f"{cannot} with {name}={value!r}: its settings are {', '.join(settings)}")
        plans = [plan for plan in plans if name in plan.config]
        offered = sorted({plan.config[name] for plan in plans})
        if value not in offered:
            if not forced.is_required:
                return []
            raise ValueError(
                f"{cannot} with {name}={value!r}: given the settings before it, {name} is one of {offered}"
            )
        plans = [plan for plan in plans if plan.config[name] == value]
    return plans


def _for_chip(problem: AnyProblem, chip: Chip) -> AnyProblem:
    offered = array_types(chip)
    for tensor in problem.operands:
        if tensor.shape and tensor.dtype not in offered:
            raise TypeError(f"{tensor.name} is {tensor.dtype}, which {chip.target} lacks: use {', '.join(offered)}")
    if chip.vendor == "vortex" and problem.bytes >= 2**31:
        raise ValueError(f"the operands take {problem.bytes} bytes, but {chip.target} has room for less than 2^31")
    # Only NVIDIA's chips have use for these allowances.
    return problem if chip.vendor == "nvidia" else rewrites.at_full_precision(problem)


def as_planned(problem: AnyProblem, chip: Chip) -> AnyProblem:
    """The form in which plans and the store have a problem."""
    return rewrites.simplified(_for_chip(problem, chip))


def in_use(config: Mapping[str, Any]) -> dict[str, Any]:
    """A setting that is off is the same as one that a kernel did not yet have when its winner was stored."""
    return {name: value for name, value in config.items() if value}


def candidates(problem: AnyProblem, chip: Chip, forced: Forced | None = None, uses_store: bool = True) -> list[Plan]:
    """The stored winner, if there is one, and then the rest in the cost model's order."""
    problem = as_planned(problem, chip)
    allowed = _forced_plans(forced, problem, chip) if forced else []
    plans = correction.with_predictions(allowed, chip) if allowed else list(_every_plan(problem, chip))
    if uses_store and (winner := store.load(problem, chip)) and (algorithm := ALGORITHMS.get(winner.kernel)):
        for index, plan in enumerate(plans):
            if plan.main.function is algorithm.function and in_use(plan.config) == in_use(winner.config):
                plans[index] = replace(plan, measured_us=winner.measured_us)
    return sorted(plans, key=lambda plan: (plan.measured_us is None, sort_key(plan)))


def _least_us(problem: AnyProblem, chip: Chip) -> float:
    return min((plan.predicted_us for plan in _every_plan(problem, chip)), default=math.inf)


def runs_whole(whole: Problem, phases: Sequence[AnyProblem], chip: Chip, forced: Forced | None) -> bool:
    """Whether a transposed layer runs as one problem, and not as these, its phases.

    With groups it does if any kernel can take it so, and without them if that is predicted to be quicker. Neither
    passes over the kernel that a user has asked for.
    """
    as_one, *phases = (as_planned(each, chip) for each in (whole, *phases))
    if forced:
        optional = replace(forced, is_required=False)
        if _forced_plans(optional, as_one, chip):
            return True
        if forced.is_required or _forced_plans(optional, phases[0], chip):
            return False
    if not _every_plan(as_one, chip):
        return False
    return whole.groups > 1 or _least_us(as_one, chip) < sum(_least_us(each, chip) for each in phases)


def why_unsuitable(algorithm: Algorithm, problem: AnyProblem, chip: Chip) -> str | None:
    """`problem` is in the form that plans have it."""
    try:
        return None if algorithm.plans(problem, chip) else "none of its configs fits the chip"
    except Unsuitable as refusal:
        return str(refusal)

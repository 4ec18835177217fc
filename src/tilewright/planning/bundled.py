"""The plans that a bundle holds. With one of them, a new process ranks no plans and traces no kernel."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.kernels.core.plan import Plan, arrays_of
from tilewright.lang import Launch
from tilewright.planning import store
from tilewright.planning.candidates import as_planned
from tilewright.problem import AnyProblem, Tensor
from tilewright.runtime import cache, prebuilt
from tilewright.runtime.bundle import Bundle
from tilewright.targets import Chip


@dataclass(frozen=True)
class BundledPlan:
    """All that it takes to launch a `Plan`."""

    problem: AnyProblem
    kernel: str
    launches: Sequence[Launch]
    workspace: Sequence[Tensor]

    @property
    def arrays(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        return arrays_of(self.problem, self.workspace)


def _file_name(problem: AnyProblem) -> str:
    return f"plans/{cache.digest(problem)}.json"


def _as_json(plan: Plan) -> dict[str, Any]:
    return {
        "kernel": plan.kernel,
        "config": plan.config,
        "workspace_bytes": {each.name: each.bytes for each in plan.workspace},
        "launches": [prebuilt.as_json(launch, plan.chip.target) for launch in plan.launches],
    }


def plans_file(plans: Sequence[Plan]) -> tuple[str, bytes]:
    """For one problem: the cost model's choice, and then any stored winners."""
    return _file_name(plans[0].problem), json.dumps([*map(_as_json, plans)]).encode()


def bundled_plan(bundle: Bundle, problem: AnyProblem, chip: Chip) -> BundledPlan | None:
    """The stored winner, or else the cost model's choice, if the bundle has that plan whole."""
    problem = as_planned(problem, chip)
    plans = json.loads(bundle.read(_file_name(problem)) or "[]")
    if plans and (winner := store.load(problem, chip)):
        plans = [each for each in plans if (each["kernel"], each["config"]) == (winner.kernel, winner.config)]
    if not plans:
        return None
    launches = [prebuilt.from_json(each, bundle) for each in plans[0]["launches"]]
    workspace = [Tensor(name, "uint8", (size,), (1,)) for name, size in plans[0]["workspace_bytes"].items()]
    return BundledPlan(problem, plans[0]["kernel"], [*filter(None, launches)], workspace) if all(launches) else None


def structure_key(plan: Plan) -> str:
    """A bundle's index has this for each of its plans. A plan for other sizes that has it shares the main binary."""
    _, spec, settings, _ = plan.main.structure
    return cache.digest(plan.kernel, spec, settings)

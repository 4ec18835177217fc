"""Times the best candidates on the GPU, on scratch copies of the caller's operands."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.kernels.core.plan import Plan, workspace_bytes
from tilewright.planning.candidates import sort_key
from tilewright.runtime.engines import CudaEngine
from tilewright.runtime.rotation import Contender, Rotation

CONTENDERS, OF_EACH_KIND, COARSE_ROUNDS = 20, 2, 3
FINALISTS, FINE_ROUNDS = 5, 11


class Bench:
    """One problem's plans on rotating operands. The first set has the caller's own inputs, and no set its output."""

    def __init__(self, plans: Sequence[Plan], gpu: CudaEngine, inputs: Sequence[int], rotation: Rotation) -> None:
        self._gpu, self._rotation = gpu, rotation
        *tensors, output = operands = plans[0].problem.operands
        self._workspace = {name: rotation.scratch(size_bytes) for name, size_bytes in workspace_bytes(plans).items()}
        self._sets = [[*inputs, rotation.room_for(output)]]
        for _ in range(rotation.set_count(operands) - 1):
            # A tensor with no dimension is a number.
            copies = (rotation.copy(each, at) if each.shape else at for each, at in zip(tensors, inputs, strict=True))
            self._sets.append([*copies, rotation.room_for(output)])

    def _contender(self, plan: Plan) -> Contender:
        workspace = [self._workspace[each.name] for each in plan.workspace]
        return self._gpu.starter(plan.launches, *plan.arrays), [[*each, *workspace] for each in self._sets]

    def time_plans(self, plans: Sequence[Plan], rounds: int) -> list[Plan]:
        """The plans with their times, the best first."""
        self._gpu.load(launch.kernel for plan in plans for launch in plan.launches)
        times = self._rotation.times_us([*map(self._contender, plans)], rounds)
        return sorted((replace(plan, measured_us=time) for time, plan in zip(times, plans, strict=True)), key=sort_key)


def contenders(plans: Sequence[Plan]) -> list[Plan]:
    """The best by the cost model, and a few of each other kind that comes close: it ranks unlike plans least well."""
    chosen: list[Plan] = []
    kinds: Counter[tuple[Any, ...]] = Counter()
    for plan in plans:
        kind = plan.variant
        if len(chosen) < CONTENDERS or (kinds[kind] < OF_EACH_KIND and plan.predicted_us < 1.5 * plans[0].predicted_us):
            chosen.append(plan)
            kinds[kind] += 1
    return chosen


def fastest(plans: Sequence[Plan], gpu: CudaEngine, inputs: Sequence[int], rotation: Rotation) -> Plan:
    chosen = contenders(plans)
    bench = Bench(chosen, gpu, inputs, rotation)
    return bench.time_plans(bench.time_plans(chosen, COARSE_ROUNDS)[:FINALISTS], FINE_ROUNDS)[0]

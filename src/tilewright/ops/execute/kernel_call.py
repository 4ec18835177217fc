"""One problem on one chip: its plans, and from the first call on, the launches of the best."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from tilewright.kernels.core.plan import Plan
from tilewright.kernels.norms.plan import NormPlan
from tilewright.planning import autotune, reuse, store
from tilewright.planning.bundled import BundledPlan, bundled_plan
from tilewright.planning.candidates import candidates
from tilewright.planning.preferences import Preferences
from tilewright.problem import AnyProblem
from tilewright.runtime.arrays import ArrayKind
from tilewright.runtime.engines import CudaEngine, Engine, GpuEngine, Start
from tilewright.runtime.rotation import Rotation

AnyPlan = Plan | NormPlan | BundledPlan


class Launcher(ABC):
    """Launches a plan on the caller's stream, with a workspace from its allocator. The first call compiles it."""

    def __init__(self, kind: ArrayKind, device: Any, engine: Engine) -> None:
        self._kind, self._device, self.engine = kind, device, engine
        self._stream = kind.stream_getter(device)
        self._start: Start | None = None

    @property
    def will_tune(self) -> bool:
        return False

    @property
    def is_captured(self) -> bool:
        return isinstance(self.engine, CudaEngine) and self.engine.device.is_capturing(self._stream())

    @property
    def can_be_deferred(self) -> bool:
        """Whether it has never run. A graph that is being captured would keep a stand-in for good."""
        return self._start is None and not self.is_captured

    @abstractmethod
    def needed_plans(self) -> Sequence[AnyPlan]: ...

    @abstractmethod
    def _settle(self, inputs: Sequence[int], stream: int) -> Start: ...

    def compute(self, operands: Sequence[Any]) -> None:
        stream = self._stream()
        (self._start or self._settle(operands[:-1], stream))(operands, stream)

    def _starter(self, plan: AnyPlan) -> Start:
        start = self.engine.starter(plan.launches, *plan.arrays)
        if not plan.workspace:
            return start
        allocators: list[Callable[[], Any]] = [self._kind.allocator(each, self._device) for each in plan.workspace]
        address = self._kind.address

        def start_with_workspace(addresses: Sequence[int], stream: int) -> None:
            # The allocator hands this memory out again only to later work on the same stream.
            workspace = [*map(operator.call, allocators)]
            start([*addresses, *map(address, workspace)], stream)

        return start_with_workspace


class SettledCall(Launcher):
    """A call with only one plan, such as a norm's or a bundle's, so that there is nothing to tune."""

    def __init__(self, plan: AnyPlan, kind: ArrayKind, device: Any, engine: Engine) -> None:
        super().__init__(kind, device, engine)
        self.plan = plan

    def needed_plans(self) -> list[AnyPlan]:
        return [self.plan]

    def _settle(self, inputs: Sequence[int], stream: int) -> Start:
        self._start = self._starter(self.plan)
        return self._start


class KernelCall(Launcher):
    """Tuning needs real operands, so the plan is settled at the first call."""

    def __init__(self, problem: AnyProblem, kind: ArrayKind, device: Any, engine: Engine, prefs: Preferences) -> None:
        super().__init__(kind, device, engine)
        self._preferences = prefs
        self.plans = candidates(problem, engine.chip, prefs.forced_for(problem), prefs.uses_store)
        if isinstance(engine, GpuEngine) and not prefs.tuning and prefs.forced is None:
            self.plans = [reuse.take(self.plans, engine.bundle.index if engine.bundle else None)]

    @property
    def will_tune(self) -> bool:
        return self._preferences.tuning and self.plans[0].measured_us is None and isinstance(self.engine, CudaEngine)

    def needed_plans(self) -> list[Plan]:
        return autotune.contenders(self.plans) if self.will_tune else self.plans[:1]

    def _settle(self, inputs: Sequence[int], stream: int) -> Start:
        plans, engine = self.plans, self.engine
        plan = plans[0]
        if self.will_tune and isinstance(engine, CudaEngine):
            if engine.device.is_capturing(stream):
                return self._starter(plan)
            plan = autotune.fastest(plans, engine, inputs, Rotation(engine, self._kind, self._device))
            if self._preferences.forced is None and plan.measured_us is not None:
                store.save(plan.problem, plan.chip, store.Winner(plan.kernel, plan.config, plan.measured_us))
        self.plans, self._start = [plan], self._starter(plan)
        return self._start


def launcher_for(problem: AnyProblem, kind: ArrayKind, device: Any, engine: Engine, prefs: Preferences) -> Launcher:
    """A bundle's plan is taken wherever planning would only find it again."""
    bundle = engine.bundle if isinstance(engine, GpuEngine) else None
    is_usual = prefs.uses_store and not prefs.tuning and prefs.forced is None
    if bundle and is_usual and (plan := bundled_plan(bundle, problem, engine.chip)):
        return SettledCall(plan, kind, device, engine)
    return KernelCall(problem, kind, device, engine, prefs)

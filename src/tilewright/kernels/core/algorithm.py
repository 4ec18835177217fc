"""What planning needs to know of a kernel."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from tilewright.kernels.core.cost import Work
from tilewright.kernels.core.plan import Function, MainStep, Plan
from tilewright.problem import AnyProblem, Fallback, WeightGradient
from tilewright.targets import Chip
from tilewright.tiles.core.spec import spec_of


class Unsuitable(Exception):
    """A kernel cannot take a problem. The message says why."""


class Proposer(Protocol):
    """One way to build plans around a kernel, for the type of problem that it `takes`. See kernels/proposers."""

    @property
    def takes(self) -> type: ...

    def plans(self, algorithm: Algorithm, problem: Any, chip: Chip) -> Iterable[Plan]: ...


def in_any_way(ways: Sequence[Callable[[], Iterable[Plan]]]) -> list[Plan]:
    """The plans of each way that is not `Unsuitable`. If all are, the first one's refusal is raised."""
    plans: list[Plan] = []
    refusals = []
    for way in ways:
        try:
            plans.extend(way())
        except Unsuitable as refusal:
            # The exception itself would keep every caller's frame in a cycle.
            refusals.append(str(refusal))
    if len(refusals) == len(ways):
        raise Unsuitable(refusals[0])
    return plans


@dataclass(frozen=True, eq=False)
class Algorithm:
    """A kernel function, with what it can run.

    `configs` lists the configs that fit a problem or raises Unsuitable, and `work` counts what one of them does. The
    function is traced from `spec(problem)`. Where a `specialist` has a plan, no other kernel is considered: a
    mainloop would multiply little but zeros for a depthwise layer.
    """

    function: Function
    configs: Callable[[Any, Chip], Iterable[Any]]
    work: Callable[[Any, Any, Chip], Work]
    proposers: Sequence[Proposer]
    spec: Callable[[Any], Hashable] = spec_of
    specialist: bool = False

    @property
    def name(self) -> str:
        return self.function.__name__

    def step(self, config: Any, problem: Any, chip: Chip, fallback: Fallback | None) -> MainStep:
        return MainStep(self.function, self.spec, config, problem, chip, self.work(problem, config, chip), fallback)

    def proposers_for(self, problem: AnyProblem) -> list[Proposer]:
        return [each for each in self.proposers if isinstance(problem, each.takes)]

    def plans(self, problem: AnyProblem, chip: Chip) -> list[Plan]:
        """Raises Unsuitable if the kernel takes the problem in no form."""
        if not (proposers := self.proposers_for(problem)):
            raise Unsuitable(f"it takes {'no' if isinstance(problem, WeightGradient) else 'only'} weight gradients")
        return in_any_way([partial(each.plans, self, problem, chip) for each in proposers])


def algorithm(configs: Any, work: Any, *proposers: Proposer, **others: Any) -> Callable[[Function], Algorithm]:
    """Decorates a kernel function with the rest of an `Algorithm`."""
    return lambda function: Algorithm(function, configs, work, proposers, **others)

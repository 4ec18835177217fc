"""One way to compute a problem: a list of steps, each of which is one launch, and the scratch that they share."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from tilewright.kernels.core.cost import Work
from tilewright.lang import Launch, trace
from tilewright.problem import AnyProblem, Fallback, Tensor, as_gemm
from tilewright.targets import Chip
from tilewright.targets.toolchains import source_of
from tilewright.tiles.core.settings import VARIANT, marked

# A kernel function takes a spec, a config and a chip.
Function = Callable[[Any, Any, Chip], None]

traced = lru_cache(maxsize=256)(trace)

# What a plan may take besides one copy of the filters.
WORKSPACE_BYTES = 64 << 20


class Pass(NamedTuple):
    """A small kernel's step. `scratch` is the piece of the workspace that it fills or sums."""

    estimated_us: Callable[[], float]
    # Takes the number of a chunk. Planning compares thousands of steps, so only this traces and binds.
    launch: Callable[[int], Launch]
    scratch: Tensor | None = None


@dataclass(frozen=True)
class MainStep:
    """The step that multiplies: an algorithm's kernel in one config, on the problem as that kernel sees it."""

    function: Function
    spec: Callable[[Any], Hashable]
    settings: Any
    problem: Any
    chip: Chip
    work: Work
    fallback: Fallback | None

    def estimated_us(self) -> float:
        return self.work.estimated_us(self.problem, self.chip)

    @cached_property
    def _launched(self) -> Any:
        return replace(self.problem, fallback=self.fallback) if self.fallback else self.problem

    @property
    def structure(self) -> tuple[Any, ...]:
        """All that the kernel is traced from. Steps that agree in it share one binary."""
        return self.function, self.spec(self._launched), self.settings, self.chip

    @cached_property
    def _launch(self) -> Launch:
        return traced(*self.structure).bind(self._launched)

    def launch(self, chunk: int) -> Launch:
        """Every chunk lies in the same scratch, so all share one launch."""
        return self._launch


Step = Pass | MainStep


def moved(step: Step, offsets_bytes: Mapping[str, int]) -> Pass:
    """The same step on slices, which start so far into the operands of these names."""
    scratch = step.scratch if isinstance(step, Pass) else None
    return Pass(step.estimated_us, lambda chunk: step.launch(chunk).moved(offsets_bytes), scratch)


def arrays_of(problem: AnyProblem, workspace: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """The operands that a plan's launches only read, and the results and workspace that they write."""
    operands, results = problem.operands, 1 + len(as_gemm(problem).epilogue.results)
    return operands[:-results], [*operands[-results:], *workspace]


@dataclass(frozen=True, repr=False)
class Plan:
    """The `steps`, one of which launches `main`, run in order, once for each of the problem's `chunks`. Any
    `last_steps` then run once.

    `choices` has the settings that the proposer chose, such as `splits`. They follow the kernel's own in `config`.
    Planning sets `predicted_us`, from `estimated_us`.
    """

    problem: AnyProblem
    main: MainStep
    steps: Sequence[Step]
    choices: dict[str, int]
    chunks: int = 1
    last_steps: Sequence[Pass] = ()
    predicted_us: float = math.inf
    measured_us: float | None = None

    @property
    def kernel(self) -> str:
        return self.main.function.__name__

    @property
    def config(self) -> dict[str, Any]:
        return vars(self.main.settings) | self.choices

    @property
    def chip(self) -> Chip:
        return self.main.chip

    @property
    def variant(self) -> tuple[Any, ...]:
        """The code paths that the plan takes. The cost model compares plans best where these agree."""
        config = self.config | {"splits": self.choices["splits"] > 1}
        return self.kernel, *(config[name] for name in (*self.choices, *marked(self.main.settings, VARIANT)))

    def estimated_us(self) -> float:
        """The time that follows from the counts of work alone."""
        return self.chunks * sum(step.estimated_us() for step in self.steps) + self.last_steps_us()

    def last_steps_us(self) -> float:
        return sum(step.estimated_us() for step in self.last_steps)

    @property
    def launch_count(self) -> int:
        return self.chunks * len(self.steps) + len(self.last_steps)

    @property
    def time_us(self) -> float:
        return self.predicted_us if self.measured_us is None else self.measured_us

    @cached_property
    def workspace(self) -> list[Tensor]:
        """Steps whose scratch has one name share it."""
        sizes_bytes: dict[str, int] = {}
        for each in (step.scratch for step in (*self.steps, *self.last_steps) if isinstance(step, Pass)):
            if each:
                sizes_bytes[each.name] = max(each.bytes, sizes_bytes.get(each.name, 0))
        return [Tensor(name, "uint8", (size_bytes,), (1,)) for name, size_bytes in sizes_bytes.items()]

    @property
    def arrays(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        return arrays_of(self.problem, self.workspace)

    @cached_property
    def launches(self) -> list[Launch]:
        repeated = [step.launch(chunk) for chunk in range(self.chunks) for step in self.steps]
        return repeated + [step.launch(0) for step in self.last_steps]

    @property
    def source(self) -> str:
        return source_of(traced(*self.main.structure), self.chip.target)

    def __repr__(self) -> str:
        config = ", ".join(f"{name}={value!r}" for name, value in self.config.items())
        measured = "" if self.measured_us is None else f", measured {self.measured_us:.1f} us"
        return f"<{self.kernel}({config}): predicted {self.predicted_us:.1f} us{measured}>"


def workspace_bytes(plans: Sequence[Plan]) -> dict[str, int]:
    """For plans that run in turn, and so share scratch of one name."""
    scratch = sorted((each.bytes, each.name) for plan in plans for each in plan.workspace)
    return {name: size_bytes for size_bytes, name in scratch}

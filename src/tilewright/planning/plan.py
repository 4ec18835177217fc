"""One way to compute a problem: a list of launches, and a workspace."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from tilewright.kernels import Algorithm, repack
from tilewright.lang import Launch, trace
from tilewright.problem import Problem, Tensor
from tilewright.runtime.engines import Engine, Start, source_of
from tilewright.targets import Chip
from tilewright.tiles.form import Form

_traced = lru_cache(maxsize=512)(trace)


def as_seen_by(algorithm: Algorithm, problem: Problem) -> Problem:
    """The problem that is left once the filters lie as the algorithm needs them."""
    return problem if algorithm.reads_filters(problem.weight) else repack.with_packed_filters(problem)


@dataclass(frozen=True, repr=False)
class Plan:
    algorithm: Algorithm
    settings: Any
    problem: Problem
    chip: Chip
    predicted_us: float
    measured_us: float | None = None

    @property
    def kernel(self) -> str:
        return self.algorithm.name

    @property
    def config(self) -> dict[str, Any]:
        return dict(vars(self.settings))

    @property
    def source(self) -> str:
        return source_of(self.launches[-1].kernel)

    @cached_property
    def workspace(self) -> tuple[Tensor, ...]:
        """Nothing, or one array of bytes."""
        weight = as_seen_by(self.algorithm, self.problem).weight
        if weight == self.problem.weight:
            return ()
        return (Tensor(weight.name, "uint8", (len(weight.span_bytes),), (1,)),)

    @cached_property
    def launches(self) -> Sequence[Launch]:
        problem = as_seen_by(self.algorithm, self.problem)
        main = _traced(self.algorithm.function, Form.of(problem), self.settings, self.chip).bind(problem)
        if not self.workspace:
            return [main]
        return [_traced(repack.repack, Form.of(problem)).bind(self.problem), main]

    def starter(self, engine: Engine) -> Start:
        """It takes the addresses of the problem's operands, then of the workspace."""
        *inputs, output = self.problem.operands
        return engine.starter(self.launches, inputs, [output, *self.workspace])

    def __repr__(self) -> str:
        config = ", ".join(f"{name}={value!r}" for name, value in self.config.items())
        measured = "" if self.measured_us is None else f", measured {self.measured_us:.1f} us"
        return f"<{self.kernel}({config}): predicted {self.predicted_us:.1f} us{measured}>"

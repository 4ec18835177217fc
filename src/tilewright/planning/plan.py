"""One way to compute a problem: a list of launches, and a workspace."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from tilewright.kernels import Algorithm
from tilewright.kernels.algorithm import Work
from tilewright.kernels.passes import repack
from tilewright.kernels.passes.skipped_rows import skipped_rows
from tilewright.kernels.passes.sum_many_parts import Summing, sum_many_parts
from tilewright.kernels.passes.sum_parts import sum_parts
from tilewright.lang import Launch, element_type, trace
from tilewright.planning import cost
from tilewright.problem import Fallback, Problem, Tensor, WeightGradient, layer_of
from tilewright.problem.rewrites import PARTS, parts_order, split_k
from tilewright.runtime.engines import Engine, Start, source_of
from tilewright.targets import Chip
from tilewright.tiles.core.spec import FallbackSpec, spec_of
from tilewright.tiles.sm90.taps import skips_terms

traced = lru_cache(maxsize=256)(trace)


def scratch_for(tensor: Tensor, copies: int = 1) -> Tensor:
    return Tensor(tensor.name, "uint8", (copies * tensor.bytes,), (1,))


@dataclass(frozen=True, repr=False)
class Plan:
    """The filters are repacked if need be, the main kernel runs, and the parts are summed if the sums were split."""

    algorithm: Algorithm
    settings: Any
    splits: int
    problem: Problem
    chip: Chip
    packed_groups: int = 1
    measured_us: float | None = None

    @property
    def kernel(self) -> str:
        return self.algorithm.name

    @property
    def config(self) -> dict[str, Any]:
        packed = {"packed_groups": self.packed_groups} if self.problem.groups > 1 else {}
        chunks = {"chunks": 0} if isinstance(self.problem, WeightGradient) else {}
        return {**vars(self.settings), "splits": self.splits, **packed, **chunks}

    @cached_property
    def _packing(self) -> repack.Packing | None:
        first = repack.first_packing(self.problem, self.packed_groups)
        return first or self.algorithm.packing(self.problem, self.settings, self.chip)

    @cached_property
    def main_problem(self) -> Problem:
        """What the main kernel computes."""
        return _viewed(self.algorithm, repack.packed(split_k(self.problem, self.splits), self._packing))

    @cached_property
    def work(self) -> Work:
        return self.algorithm.work(self.main_problem, self.settings, self.chip)

    @cached_property
    def predicted_us(self) -> float:
        passes = sum(cost.pass_us(scratch.bytes) for scratch in self.workspace)
        return cost.main_kernel_us(self.work, self.main_problem, self.chip) + passes

    @property
    def time_us(self) -> float:
        return self.predicted_us if self.measured_us is None else self.measured_us

    @property
    def launch_count(self) -> int:
        return 1 + len(self.workspace) + self._skips_terms

    @property
    def _skips_terms(self) -> bool:
        return skips_terms(self.main_problem) and self.algorithm.skips_padding(self.problem, self.settings)

    @property
    def _adds_zero_terms(self) -> bool:
        packed = self.packed_groups > 1 or self.problem.interleaving is not None
        return packed or self.algorithm.adds_zero_terms(self.problem, self.settings)

    @cached_property
    def _fallback(self) -> Fallback | None:
        """For the kernel that finishes the sums, if they take in zeros that are no terms. Integers are never NaN."""
        problem, adds_zero_terms = self.problem, self._adds_zero_terms
        needed = (adds_zero_terms or problem.structural_padding) and problem.terms and problem.input.dtype != "int8"
        return Fallback(layer_of(problem), adds_zero_terms) if needed else None

    @cached_property
    def _launched_problem(self) -> Problem:
        main = self.main_problem
        return replace(main, fallback=self._fallback) if self._fallback and main.output.name != PARTS else main

    @property
    def sort_key(self) -> tuple[float, float]:
        """Lower is better. Eager calls come no faster than the host makes them, so on tiny layers launches count."""
        return max(self.time_us, cost.host_us(self.launch_count)), self.time_us

    @cached_property
    def workspace(self) -> tuple[Tensor, ...]:
        main = self.main_problem
        scratch = [] if self._packing is None else [main.weight]
        if main.output.name == PARTS:
            scratch.append(main.output)
        return tuple(map(scratch_for, scratch))

    @property
    def structure(self) -> tuple[Any, ...]:
        """All that the main kernel is traced from. Plans that agree in it share that kernel."""
        return self.algorithm.function, spec_of(self._launched_problem), self.settings, self.chip

    @cached_property
    def _main_launch(self) -> Launch:
        return traced(*self.structure).bind(self._launched_problem)

    @property
    def source(self) -> str:
        return source_of(self._main_launch.kernel, self.chip.target)

    @cached_property
    def launches(self) -> Sequence[Launch]:
        problem, launches = self.problem, [self._main_launch]
        if packing := self._packing:
            stored = spec_of(problem).weight, problem.weight.shape[2:], problem.flipped, problem.interleaving
            launches.insert(0, traced(repack.repack, *stored, packing, self.chip).bind(problem))
        if self.main_problem.output.name == PARTS:
            launches.append(self._sum_launch())
        if self._skips_terms:
            launches.append(traced(skipped_rows, spec_of(problem), self.chip).bind(problem))
        return launches

    def _sum_launch(self) -> Launch:
        problem, output = replace(self.problem, fallback=self._fallback), self.problem.output
        if isinstance(problem, WeightGradient):
            return self._gradient_sum_launch(Summing.of(self.main_problem.output.size // output.size, output))
        return traced(sum_parts, spec_of(problem), self.splits, parts_order(output), self.chip).bind(problem)

    def _gradient_sum_launch(self, summing: Summing) -> Launch:
        type, fallback = element_type(summing.output.dtype), self._fallback if summing.output.name != PARTS else None
        structure = type, summing.sharers(self.chip), fallback and FallbackSpec.of(fallback), self.chip
        return traced(sum_many_parts, *structure).bind(replace(summing, fallback=fallback))

    def starter(self, engine: Engine) -> Start:
        """It takes the addresses of the problem's operands, then of the workspace."""
        *inputs, output = self.problem.operands
        return engine.starter(self.launches, inputs, [output, *self.workspace])

    def __repr__(self) -> str:
        config = ", ".join(f"{name}={value!r}" for name, value in self.config.items())
        measured = "" if self.measured_us is None else f", measured {self.measured_us:.1f} us"
        return f"<{self.kernel}({config}): predicted {self.predicted_us:.1f} us{measured}>"


@lru_cache(maxsize=64)
def _viewed(algorithm: Algorithm, problem: Problem) -> Problem:
    return algorithm.view(problem)

"""Plans for channels-first weight gradients, whose main kernel is given another problem and leaves fp32 parts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tilewright.kernels.passes.to_channels_last import Copy, to_channels_last
from tilewright.lang import Launch
from tilewright.planning import cost
from tilewright.planning.chunks import Chunks
from tilewright.planning.plan import Plan, scratch_for, traced
from tilewright.problem import Problem, Tensor, layer_of, rewrites
from tilewright.tiles.core.spec import Access


@dataclass(frozen=True, repr=False)
class BySample(Plan):
    """For a 1x1 layer, whose factors TMA reads as they lie."""

    _packing = None

    @cached_property
    def main_problem(self) -> Problem:
        return rewrites.split_k(rewrites.product_for_each_sample(layer_of(self.problem)), self.splits)


@dataclass(frozen=True, repr=False)
class Chunked(Plan):
    """For each chunk, the factors are copied, the main kernel runs, and its parts are added to those before."""

    chunks: Chunks = field(kw_only=True)

    @property
    def _count(self) -> int:
        return len(self.chunks.first_filters) * self.chunks.turns

    @property
    def _adds_zero_terms(self) -> bool:
        return self.chunks.is_ragged or super()._adds_zero_terms

    @property
    def config(self) -> dict[str, Any]:
        return super().config | {"chunks": self._count}

    @cached_property
    def main_problem(self) -> Problem:
        return rewrites.split_k(self.chunks.problem, self.splits)

    @cached_property
    def predicted_us(self) -> float:
        main = self.main_problem
        copying = sum(cost.copy_us(factor.bytes) for factor in main.operands[:2])
        return self._count * (
            copying + cost.main_kernel_us(self.work, main, self.chip) + cost.pass_us(main.output.bytes)
        )

    @property
    def launch_count(self) -> int:
        return 4 * self._count

    @cached_property
    def workspace(self) -> tuple[Tensor, ...]:
        *factors, part = self.chunks.problem.operands
        parts = scratch_for(part, copies=self.splits + (self.chunks.turns > 1))
        return *map(scratch_for, factors), parts

    def _copy_launch(self, copy: Copy) -> Launch:
        kernel = traced(to_channels_last, Access.of(copy.input), self.chunks.layer.rank, copy.tile_channels, self.chip)
        return kernel.bind(copy)

    @cached_property
    def launches(self) -> Sequence[Launch]:
        launches: list[Launch] = []
        for first_filter in self.chunks.first_filters:
            for turn, copies in enumerate(self.chunks.copies(first_filter)):
                summing = self.chunks.summing(first_filter, turn, self.splits)
                launches += [*map(self._copy_launch, copies), self._main_launch, self._gradient_sum_launch(summing)]
        return launches

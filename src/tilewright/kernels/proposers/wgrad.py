"""Plans for a weight gradient. It has few tiles and long sums, so it is split into as many parts as fill the chip."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tilewright.kernels.core.algorithm import Algorithm, Unsuitable
from tilewright.kernels.core.plan import WORKSPACE_BYTES, MainStep, Pass, Plan
from tilewright.kernels.passes import bias_sums, sum_many_parts, to_channels_last
from tilewright.kernels.passes.sum_many_parts import Summing
from tilewright.kernels.proposers.chunks import PARTS_BYTES, Chunks
from tilewright.kernels.proposers.fprop import MIN_SPLIT_TERMS, Fprop
from tilewright.problem import Fallback, Tensor, WeightGradient, ceil_div, rewrites
from tilewright.problem.rewrites import BIAS_PARTS, PARTS, split_wgrad
from tilewright.targets import Chip
from tilewright.tiles.core.spec import IEEE_PROMOTION_TERMS, PROMOTION_TERMS


def _bias_steps(problem: WeightGradient, chip: Chip, count: int = 0) -> list[Pass]:
    """The steps that reduce `count` partial sums to the bias's gradient, if that is wanted.

    A count of 0 means that the main kernel leaves none, and then `bias_sums` makes them first.
    """
    if not problem.sums_bias:
        return []
    steps = [] if count else [bias_sums.step(problem.layer, chip)]
    count = count or bias_sums.part_count(problem.layer, chip)
    parts = Tensor(BIAS_PARTS, "float32", (count * problem.layer.filters,), (1,))
    return [*steps, sum_many_parts.step(parts, lambda _: Summing.of(count, problem.bias, BIAS_PARTS), None, chip)]


def _plan(
    problem: WeightGradient, main: MainStep, splits: int, fallback: Fallback | None = None, bias_parts: int = 0
) -> Plan:
    """The main step, and then the sums of any parts that it leaves."""
    parts, choices = main.problem.output, {"splits": splits, "chunks": 0}
    for_bias = _bias_steps(problem, main.chip, bias_parts)
    if parts.name != PARTS:
        main = replace(main, fallback=fallback)
        return Plan(problem, main, [main], choices, last_steps=for_bias)
    count = parts.size // problem.output.size
    summing = sum_many_parts.step(parts, lambda _: Summing.of(count, problem.output), fallback, main.chip)
    return Plan(problem, main, [main, summing], choices, last_steps=for_bias)


@dataclass(frozen=True)
class Wgrad:
    """Proposes wgrad plans that read both factors in place. `view` and `adds_zero_terms` are as in `Fprop`.

    `bias_parts` says how many parts of a bias's gradient a config leaves for each split, if it can sum that at all.
    """

    view: Callable[[WeightGradient], Any] = lambda problem: problem
    adds_zero_terms: bool = False
    bias_parts: Callable[[Any, Any], int] = lambda problem, config: 0

    takes = WeightGradient

    def plans(self, algorithm: Algorithm, problem: WeightGradient, chip: Chip) -> Iterator[Plan]:
        fallback = Fallback(problem.layer, True) if self.adds_zero_terms and problem.terms else None
        for main in self.main_steps(algorithm, problem, chip, WORKSPACE_BYTES):
            splits = main.problem.splits
            bias_parts = splits * self.bias_parts(main.problem, main.settings) if problem.sums_bias else 0
            if problem.sums_bias and not bias_parts:
                main = replace(main, problem=replace(main.problem, sums_bias=False))
            yield _plan(problem, main, splits, fallback, bias_parts)

    def main_steps(self, algorithm: Algorithm, problem: WeightGradient, chip: Chip, room: int) -> Iterable[MainStep]:
        """Each config unsplit, and with the splits that just fill some waves, if their parts fit in `room` bytes.

        A config that suits some count of parts suits any more. Parts that need no promotion leave registers for more
        configs.
        """
        most = min(room // (4 * problem.output.size), problem.terms // MIN_SPLIT_TERMS)
        found = dict.fromkeys((config, 1) for config in algorithm.configs(self.view(problem), chip))
        longest = problem.terms or 1, PROMOTION_TERMS, IEEE_PROMOTION_TERMS
        for least in sorted({max(ceil_div(problem.terms, terms), 2) for terms in longest}):
            parts = self.view(split_wgrad(problem, least))
            for config in algorithm.configs(parts, chip) if least <= most else ():
                work = algorithm.work(parts, config, chip)
                tiles, slots = work.tiles // least, chip.sms * work.blocks_per_sm
                fewest = ceil_div(least * tiles, slots)
                found |= dict.fromkeys((config, min(waves * slots // tiles, most)) for waves in (fewest, fewest + 1))
        return (algorithm.step(config, self.view(split_wgrad(problem, splits)), chip, None) for config, splits in found)


@dataclass(frozen=True)
class WgradBySample:
    """For a channels-first 1x1 layer: one matrix product for each sample, which `product` plans, and their sum."""

    product: Fprop

    takes = WeightGradient

    def plans(self, algorithm: Algorithm, problem: WeightGradient, chip: Chip) -> Iterator[Plan]:
        if not rewrites.has_planes_to_multiply(problem.layer):
            raise Unsuitable("only a channels-first 1x1 layer is a product for each sample")
        products = rewrites.product_for_each_sample(problem.layer)
        if products.output.bytes > WORKSPACE_BYTES:
            raise Unsuitable("a part for each sample would not fit the workspace")
        for each in self.product.plans(algorithm, products, chip):
            yield _plan(problem, each.main, each.choices["splits"])


@dataclass(frozen=True)
class WgradInChunks:
    """For a channels-first layer. Each chunk's factors are copied to channels-last, the kernel runs as `inner` has it,
    and its parts are added to those before."""

    inner: Wgrad

    takes = WeightGradient

    def plans(self, algorithm: Algorithm, problem: WeightGradient, chip: Chip) -> Iterator[Plan]:
        chunks = Chunks.of(problem.layer)
        copied, part = chunks.problem.layer, chunks.problem.output
        fallback = Fallback(problem.layer, True) if self.inner.adds_zero_terms or chunks.is_ragged else None
        copies = (copied.input, chunks.input_copy), (copied.output, chunks.gradient_copy)
        copying = [to_channels_last.step(*each, chip) for each in copies]
        for main in self.inner.main_steps(algorithm, chunks.problem, chip, PARTS_BYTES):
            splits = main.problem.splits
            parts = replace(part, batch=((splits + (chunks.turns > 1), part.size),))
            summing = sum_many_parts.step(parts, partial(chunks.summing, splits), fallback, chip)
            choices = {"splits": splits, "chunks": chunks.count}
            yield Plan(problem, main, [*copying, main, summing], choices, chunks.count, _bias_steps(problem, chip))

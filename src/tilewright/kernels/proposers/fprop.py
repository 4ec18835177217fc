"""Plans for a convolution or a product: repack the filters if need be, run the kernel, and reduce any split-K."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from tilewright.kernels.core.algorithm import Algorithm, Unsuitable, in_any_way
from tilewright.kernels.core.plan import Plan, Step
from tilewright.kernels.passes import activate, repack, skipped_rows, sum_parts
from tilewright.kernels.passes.repack import MAX_GROWTH_BYTES, Packing, first_packing, packed
from tilewright.kernels.proposers import prologue, statistics
from tilewright.problem import Fallback, Problem
from tilewright.problem.rewrites import after_prologue, before_activation, simplified, split_k, without_moments
from tilewright.targets import Chip
from tilewright.tiles.epilogue.moments import Slots

SPLITS = (2, 4, 8, 16, 64)
MAX_PARTS_BYTES = 32 << 20

# Each part of a split sum must be worth a launch's fixed costs.
MIN_SPLIT_TERMS = 256

# Narrow groups are packed side by side, into block-diagonal ones of up to so many channels.
PACKED_WIDTHS = (16, 32, 64)

# Among the choices of a plan with a prologue, and of one whose epilogue has two stages.
IN_LOADER, IN_EPILOGUE = "prologue_in_loader", "activation_in_epilogue"


def always(*_: Any) -> bool:
    return True


def never(*_: Any) -> bool:
    return False


def _packed_group_counts(problem: Problem) -> list[int]:
    width = max(problem.channels, problem.group_filters, 1)
    fitting = (range(1, max(most // width, 1) + 1) for most in PACKED_WIDTHS)
    return sorted({1, *(max(count for count in counts if problem.groups % count == 0) for counts in fitting)})


@lru_cache(maxsize=64)
def _main_problem(
    view: Callable[[Problem], Problem], problem: Problem, splits: int, packing: Packing | None
) -> Problem:
    return view(packed(split_k(problem, splits), packing))


@dataclass(frozen=True)
class Fprop:
    """Proposes forward plans, with and without split-K.

    `packing` says how a config needs the filters repacked, if at all, which the `packing_step` does. `view` says how
    the kernel sees the problem. If its epilogue can give statistics, `moment_slots` says in which parts. Where a
    kernel `loads_prologue`, or its epilogue `has_two_stages`, that is an alternative to a pass.

    Three fields say what an Inf or NaN needs. A config `adds_zero_terms` if it multiplies real values by zeros that are
    no terms of the sum (tiles/epilogue/fallback.py); that is asked of the problem before repacking. It `may_overflow`
    if its sums are narrower than fp32. It `skips_terms` if it leaves out terms that are zeros
    (kernels/passes/skipped_rows.py).
    """

    packing: Callable[[Problem, Any, Chip], Packing | None] = lambda problem, config, chip: None
    view: Callable[[Problem], Problem] = lambda problem: problem
    adds_zero_terms: Callable[[Problem, Any], bool] = never
    skips_terms: Callable[[Problem, Any], bool] = never
    moment_slots: Callable[[Problem, Any, Chip], Slots | None] = lambda problem, config, chip: None
    loads_prologue: Callable[[Problem], bool] = never
    has_two_stages: Callable[[Problem], bool] = never
    takes_upsampled: bool = False
    may_overflow: Callable[[Any], bool] = never
    packing_step: Callable[[Problem, Packing, Chip], Step] = repack.step

    takes = Problem

    def plans(self, algorithm: Algorithm, problem: Problem, chip: Chip) -> list[Plan]:
        if problem.upsampling and not self.takes_upsampled:
            raise Unsuitable("it takes a transposed layer only a phase at a time")
        if not problem.prologue:
            return self._activated(algorithm, problem, chip)
        ways = [self._after_pass, self._activated] if self.loads_prologue(problem) else [self._after_pass]
        return in_any_way([partial(way, algorithm, problem, chip) for way in ways])

    def _after_pass(self, algorithm: Algorithm, problem: Problem, chip: Chip) -> list[Plan]:
        first, rest = [prologue.step(problem, chip)] if problem.input.size else [], simplified(after_prologue(problem))
        assert isinstance(rest, Problem)
        return [
            replace(plan, problem=problem, steps=[*first, *plan.steps], choices=plan.choices | {IN_LOADER: False})
            for plan in self._activated(algorithm, rest, chip)
        ]

    def _activated(self, algorithm: Algorithm, problem: Problem, chip: Chip) -> list[Plan]:
        if not problem.epilogue.has_two_stages:
            return self._packed_and_not(algorithm, problem, chip)
        ways = [self._before_pass, self._packed_and_not] if self.has_two_stages(problem) else [self._before_pass]
        return in_any_way([partial(way, algorithm, problem, chip) for way in ways])

    def _before_pass(self, algorithm: Algorithm, problem: Problem, chip: Chip) -> list[Plan]:
        last = [activate.step(problem, chip), *statistics.steps(problem, None, chip)]
        return [
            replace(plan, problem=problem, last_steps=last, choices=plan.choices | {IN_EPILOGUE: False})
            for plan in self._packed_and_not(algorithm, before_activation(problem), chip)
        ]

    def _packed_and_not(self, algorithm: Algorithm, problem: Problem, chip: Chip) -> list[Plan]:
        counts, most_bytes = _packed_group_counts(problem), problem.weight.bytes + MAX_GROWTH_BYTES
        plans = in_any_way([partial(self._whole_and_split, algorithm, problem, count, chip) for count in counts])
        return [plan for plan in plans if plan.main.problem.weight.bytes <= most_bytes]

    def _whole_and_split(self, algorithm: Algorithm, problem: Problem, groups: int, chip: Chip) -> Iterator[Plan]:
        """So many `groups` are first packed into one."""
        first = first_packing(problem, groups)
        wide = packed(problem, first)

        def plans(splits: int) -> Iterator[Plan]:
            choices = {"splits": splits, "packed_groups": groups} if problem.groups > 1 else {"splits": splits}
            choices |= {IN_LOADER: True} if problem.prologue else {}
            choices |= {IN_EPILOGUE: True} if problem.epilogue.has_two_stages else {}
            for config in algorithm.configs(split_k(wide, splits), chip):
                packing = self.packing(wide, config, chip)
                # The filters are repacked only once.
                if not (first and packing) and not (IN_EPILOGUE in choices and self.skips_terms(wide, config)):
                    yield self._plan(algorithm, config, problem, first or packing, choices, chip)

        yield from plans(1)
        for splits in () if problem.epilogue.has_two_stages else SPLITS:
            parts = split_k(wide, splits).output
            # With more outputs than this, the largest tiles would already fill the chip.
            crowded = parts.size > chip.sms * 128 * 256
            if crowded or parts.bytes > MAX_PARTS_BYTES or wide.terms < splits * MIN_SPLIT_TERMS:
                return
            with suppress(Unsuitable):
                yield from (plan for plan in plans(splits) if plan.main.work.tiles <= max(2 * chip.sms, splits))

    def _fallback(self, problem: Problem, config: Any, packing: Packing | None) -> Fallback | None:
        """None unless a sum that is not finite may be wrong. Integers are always finite."""
        zeros = bool(problem.interleaving or (packing and packing.groups > 1)) or self.adds_zero_terms(problem, config)
        doubts = bool(problem.unsummed) or self.may_overflow(config)
        needed = (zeros or doubts or problem.structural_padding) and problem.terms and problem.input.dtype != "int8"
        return Fallback(problem, zeros, doubts) if needed else None

    def _plan(
        self,
        algorithm: Algorithm,
        config: Any,
        problem: Problem,
        packing: Packing | None,
        choices: dict[str, int],
        chip: Chip,
    ) -> Plan:
        splits, fallback = choices["splits"], self._fallback(problem, config, packing)
        seen = _main_problem(self.view, problem, splits, packing)
        # The NaNs of skipped rows are stored only after the epilogue.
        skips = self.skips_terms(seen, config)
        slots = self.moment_slots(seen, config, chip) if seen.epilogue.moments and not skips else None
        main = algorithm.step(config, seen if slots else without_moments(seen), chip, fallback if splits == 1 else None)
        steps: list[Step] = [self.packing_step(problem, packing, chip), main] if packing else [main]
        if splits > 1:
            steps.append(sum_parts.step(without_moments(problem), splits, fallback, chip))
        if skips:
            steps.append(skipped_rows.step(without_moments(problem), chip))
        return Plan(problem, main, steps, choices, last_steps=statistics.steps(problem, slots, chip))

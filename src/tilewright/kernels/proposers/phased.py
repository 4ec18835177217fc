"""Plans for a whole transposed layer whose operands TMA cannot read: copy them once, and then run each phase.

Planned a phase at a time, each would repack its own taps out of all the filters, and have threads gather the input.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from tilewright.kernels.core.algorithm import Algorithm, Unsuitable
from tilewright.kernels.core.plan import Pass, Plan, moved
from tilewright.kernels.passes import to_channels_last
from tilewright.kernels.passes.repack import PACKED
from tilewright.kernels.proposers.fprop import Fprop
from tilewright.problem import VECTOR_BYTES, Problem, Tensor
from tilewright.problem.phases import single_phases
from tilewright.targets import Chip

# The parts of a split sum may take as much again.
MOST_INPUT_BYTES = 32 << 20


def _steps_within(whole: Problem, phase: Plan) -> Iterator[Pass]:
    """A phase's steps, given the addresses of the whole layer's operands."""
    slices = zip(phase.problem.operands, whole.operands, strict=True)
    offsets_bytes = {own.name: (own.offset - each.offset) * own.itemsize for own, each in slices}
    return (moved(step, offsets_bytes) for step in phase.steps)


@dataclass(frozen=True)
class Phased:
    """All phases take the same one of `fprop`'s configs. The kernel needs no copy of an input that it `reads`."""

    fprop: Fprop
    reads: Callable[[Tensor], bool]

    takes = Problem

    def _with_copies(self, problem: Problem, chip: Chip) -> tuple[Problem, list[Pass]]:
        layer, copies = problem, []
        if self.fprop.packing(problem, None, chip):
            layer = replace(layer, weight=to_channels_last.copy_for(problem.weight, PACKED))
            copies.append(to_channels_last.of_samples(problem.weight, layer.weight, 0, chip))
        if not self.reads(problem.input):
            if problem.input.bytes > MOST_INPUT_BYTES:
                raise Unsuitable("a copy of the input would not fit the workspace")
            layer = replace(layer, input=to_channels_last.copy_for(problem.input, "copied_input"))
            copies.append(to_channels_last.of_samples(problem.input, layer.input, 0, chip))
        return layer, copies

    def plans(self, algorithm: Algorithm, problem: Problem, chip: Chip) -> Iterator[Plan]:
        sixteen_bits = problem.input.itemsize == problem.weight.itemsize == 2
        if not problem.upsampling or problem.groups > 1 or not sixteen_bits or problem.channels * 2 % VECTOR_BYTES:
            raise Unsuitable("only 16-bit transposed layers with one group and whole vectors of channels are copied")
        layer, copies = self._with_copies(problem, chip)
        if not copies or not (phases := single_phases(layer)):
            raise Unsuitable("its phases are best planned one by one")
        by_config: dict[Any, list[Plan]] = {}
        for plan in (plan for phase in phases for plan in self.fprop.plans(algorithm, phase, chip)):
            by_config.setdefault((plan.main.settings, *plan.choices.values()), []).append(plan)
        for plans in (each for each in by_config.values() if len(each) == len(phases)):
            steps = [*copies, *(step for plan in plans for step in _steps_within(layer, plan))]
            yield Plan(problem, plans[0].main, steps, plans[0].choices)

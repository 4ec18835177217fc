"""Plans that first copy a channels-first input to channels-last, as many samples at a time as the workspace holds.

Threads otherwise transpose the input again for each tile of filters, in the issue slots that the products need.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from tilewright.kernels.core.algorithm import Algorithm
from tilewright.kernels.core.plan import WORKSPACE_BYTES, Pass, Plan, Step, moved
from tilewright.kernels.passes import to_channels_last
from tilewright.kernels.passes.repack import PACKED
from tilewright.kernels.proposers.fprop import Fprop
from tilewright.problem import VECTOR_BYTES, Problem, Tensor
from tilewright.targets import Chip

MOST_CHUNKS = 16


def _chunk_count(problem: Problem) -> int:
    """The fewest equal chunks whose copies fit, or 0. Statistics are those of one launch."""
    counts = range(1, (1 if problem.epilogue.moments else MOST_CHUNKS) + 1)
    fitting = (count for count in counts if problem.input.bytes <= count * WORKSPACE_BYTES)
    return next((count for count in fitting if problem.samples % count == 0), 0)


def _can_copy(problem: Problem) -> bool:
    input = problem.input
    is_plain = problem.rank and input.size and not (input.block or input.batch or problem.prologue)
    return bool(is_plain) and input.itemsize == 2 and problem.channels * input.itemsize % VECTOR_BYTES == 0


def _chunk_of(problem: Problem, count: int) -> Problem:
    """What the kernel computes for each. No chunk is worse aligned than the second."""
    samples = problem.samples // count

    def cut(image: Tensor) -> Tensor:
        return image.sliced(0, samples if count > 1 else 0, samples)

    copy = to_channels_last.copy_for(cut(problem.input), "copied_input")
    return replace(problem, input=copy, output=cut(problem.output), epilogue=problem.epilogue.with_images(cut))


def _packs(step: Step) -> bool:
    return isinstance(step, Pass) and step.scratch is not None and step.scratch.name == PACKED


@dataclass(frozen=True)
class Copied:
    """`fprop`'s plans, and where the kernel `gains` by it, the same on a copy. Their `chunks` is 0 without one."""

    fprop: Fprop
    gains: Callable[[Problem, Chip], bool]

    takes = Problem

    def plans(self, algorithm: Algorithm, problem: Problem, chip: Chip) -> list[Plan]:
        plans = self.fprop.plans(algorithm, problem, chip)
        if not (_can_copy(problem) and self.gains(problem, chip) and (count := _chunk_count(problem))):
            return plans
        most_bytes = WORKSPACE_BYTES + problem.weight.bytes
        copied = self._on_copies(algorithm, problem, count, chip)
        return [
            *(replace(plan, choices=plan.choices | {"chunks": 0}) for plan in plans),
            *(plan for plan in copied if sum(each.bytes for each in plan.workspace) <= most_bytes),
        ]

    def _on_copies(self, algorithm: Algorithm, problem: Problem, count: int, chip: Chip) -> Iterator[Plan]:
        chunk, turns = _chunk_of(problem, count), []
        for first in range(0, problem.samples, chunk.samples):
            offsets_bytes = {each.name: first * each.strides[0] * each.itemsize for each in problem.output_images}
            turns.append((to_channels_last.of_samples(problem.input, chunk.input, first, chip), offsets_bytes))
        for plan in self.fprop.plans(algorithm, chunk, chip):
            # The filters are packed only once.
            steps: list[Step] = [*filter(_packs, plan.steps)]
            others = [step for step in (*plan.steps, *plan.last_steps) if not _packs(step)]
            for copying, offsets_bytes in turns:
                steps += [copying, *(moved(step, offsets_bytes) for step in others)]
            yield Plan(problem, plan.main, steps, plan.choices | {"chunks": count})

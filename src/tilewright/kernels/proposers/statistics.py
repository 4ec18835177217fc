"""The last steps of a plan that gives statistics: they merge the kernel's parts, or those of one more pass."""

from __future__ import annotations

from functools import lru_cache, partial

from tilewright.kernels.core.plan import Pass
from tilewright.kernels.norms.forward import merge_moments
from tilewright.kernels.norms.layout import layout_for
from tilewright.kernels.norms.plan import by_group, merging, summing_moments
from tilewright.kernels.passes.cost import pass_cost
from tilewright.problem import Problem, Tensor
from tilewright.problem.norm import MOMENTS
from tilewright.targets import Chip
from tilewright.tiles.epilogue.moments import MOMENT_PARTS, Slots


def _from_parts(parts: Tensor, moments: Tensor, chip: Chip) -> Pass:
    result = moments.with_axes((parts.shape[0], MOMENTS), (MOMENTS, 1))
    return Pass(
        pass_cost("sum_many_parts", parts.bytes), lambda _: merging(merge_moments, parts, chip, moments=result), parts
    )


@lru_cache(maxsize=16)
def _from_output(problem: Problem, moments: Tensor, chip: Chip) -> list[Pass]:
    """For a kernel whose epilogue gives none."""
    (sets, filters, _), output = moments.shape, problem.output
    if not problem.rank:
        (pixels, pitch), channels = output.axes
        output = output.with_axes((sets, pixels // sets * pitch), channels, (pixels // sets, pitch))
    layout = layout_for([output], sets == 1, chip)
    parts = layout.parts(MOMENT_PARTS, output, sets == 1, MOMENTS)
    summing = partial(summing_moments, layout, output, parts, chip)
    return [
        Pass(pass_cost("sum_parts", output.bytes), lambda _: summing()),
        _from_parts(by_group(parts, sets * filters), moments, chip),
    ]


def steps(problem: Problem, slots: Slots | None, chip: Chip) -> list[Pass]:
    if not (moments := problem.epilogue.moments):
        return []
    return [_from_parts(slots.parts(moments), moments, chip)] if slots else _from_output(problem, moments, chip)

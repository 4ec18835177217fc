"""The last steps of a plan that gives statistics, or a norm's backward sums. They merge its parts, or a pass's."""

from __future__ import annotations

from functools import lru_cache, partial

from tilewright.kernels.core.plan import Pass
from tilewright.kernels.norms.backward import merge_channel_sums, norm_sums
from tilewright.kernels.norms.forward import merge_moments, norm_moments
from tilewright.kernels.norms.layout import layout_for
from tilewright.kernels.norms.plan import by_element, by_group, merging, walking
from tilewright.kernels.passes.cost import pass_cost
from tilewright.problem import Problem, Tensor
from tilewright.problem.norm import MOMENTS, SUMS
from tilewright.targets import Chip
from tilewright.tiles.epilogue.moments import MOMENT_PARTS, Slots


def _from_parts(parts: Tensor, problem: Problem, chip: Chip) -> Pass:
    assert problem.epilogue.moments
    result = problem.epilogue.moments.with_axes((parts.shape[0], MOMENTS), (MOMENTS, 1))
    kernel = merge_channel_sums if problem.epilogue.norm else merge_moments
    return Pass(
        pass_cost("sum_many_parts", parts.bytes, chip), lambda _: merging(kernel, parts, chip, moments=result), parts
    )


def _by_set(image: Tensor, sets: int) -> Tensor:
    """A matrix becomes an image with a sample for each set."""
    if len(image.shape) > 2:
        return image
    (pixels, pitch), channels = image.axes
    return image.with_axes((sets, pixels // sets * pitch), channels, (pixels // sets, pitch))


@lru_cache(maxsize=16)
def _from_output(problem: Problem, moments: Tensor, chip: Chip) -> list[Pass]:
    """For a kernel whose epilogue gives none."""
    (sets, filters, _), norm = moments.shape, problem.epilogue.norm
    given = {"input": problem.residual, "gradient": problem.output} if norm else {"input": problem.output}
    images = {name: _by_set(each, sets) for name, each in given.items() if each}
    layout = layout_for([*images.values()], sets == 1, chip)
    parts = layout.parts(MOMENT_PARTS, images["input"], sets == 1, SUMS if norm else MOMENTS)
    summing = partial(walking, norm_sums if norm else norm_moments, layout, layout.summing, images, chip, parts=parts)
    if norm:
        terms = {each.name.removeprefix("norm_"): by_element(each) for each in norm.terms}
        summing = partial(summing, derivative=norm.derivative, **terms)
    return [
        Pass(pass_cost("sum_parts", len(images) * problem.output.bytes, chip), lambda _: summing()),
        _from_parts(by_group(parts, sets * filters), problem, chip),
    ]


def steps(problem: Problem, slots: Slots | None, chip: Chip) -> list[Pass]:
    if not (moments := problem.epilogue.moments):
        return []
    return [_from_parts(slots.parts(moments), problem, chip)] if slots else _from_output(problem, moments, chip)

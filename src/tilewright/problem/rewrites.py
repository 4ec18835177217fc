"""The same problem in other words. No value moves: only the descriptions change."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from tilewright.problem import NO_EPILOGUE, EpilogueSpec, Problem, Tensor, channels_last, merged, row_major, sum_dtype
from tilewright.problem.wgrad import AnyProblem, WeightGradient

PARTS, BIAS_PARTS = "partial_sums", "partial_bias"


def _by_pixel(problem: Problem) -> list[Tensor]:
    """The tensors that have a row for each sample."""
    return [problem.input, *problem.output_images]


def _product(problem: Problem, weight: Tensor, by_pixel: Sequence[Tensor]) -> Problem:
    input, output, *images = by_pixel
    plain = replace(problem, stride=(), padding=(), dilation=(), padding_mode="zeros")
    epilogue = problem.epilogue.with_images(lambda _: images.pop(0))
    return replace(plain, input=input, weight=weight, output=output, epilogue=epilogue)


def _is_unpadded(problem: Problem) -> bool:
    return not any(before or after for before, after in problem.padding)


def _is_pointwise(problem: Problem) -> bool:
    return not any(problem.reach) and _is_unpadded(problem) and problem.input_size == problem.output_size


def _pointwise_as_product(problem: Problem) -> Problem:
    matrices = [matrix for tensor in _by_pixel(problem) if (matrix := tensor.as_matrix())]
    if not _is_pointwise(problem) or len(matrices) < len(_by_pixel(problem)):
        return problem
    return _product(problem, problem.weight.permuted((0, 1)), matrices)


def _whole_window_as_product(problem: Problem) -> Problem:
    """Where the filter covers the whole input, and both lie in the same order, each sample is a row of a matrix."""
    if problem.taps != problem.input_size or not _is_unpadded(problem) or problem.input.block or problem.groups > 1:
        return problem
    if problem.flipped or problem.input.batch:
        return problem
    order = sorted(range(1, problem.rank + 2), key=lambda dimension: problem.input.strides[dimension])
    input, weight = (
        merged(tensor.axes[dimension] for dimension in order) for tensor in (problem.input, problem.weight)
    )
    if input is None or weight is None:
        return problem
    outputs = [tensor.permuted((0, 1)) for tensor in _by_pixel(problem)[1:]]
    rows = problem.input.with_axes(problem.input.axes[0], input)
    return _product(problem, problem.weight.with_axes(problem.weight.axes[0], weight), [rows, *outputs])


def _whole_window_as_pointwise(problem: WeightGradient) -> WeightGradient:
    """The gradient of such a product's weight is that of a 1x1 layer with one pixel."""
    if (product := _whole_window_as_product(problem.layer)).rank:
        return problem
    input, weight, output = (each.with_axes(*each.axes, each.axes[0]).sliced(2, 0, 1) for each in product.operands)
    layer = Problem(input, weight, output, (1,), ((0, 0),), (1,), allows_tf32=product.allows_tf32)
    return WeightGradient.of(layer, problem.sums_bias)


def _with_fewer_batch_axes(problem: Problem) -> Problem:
    """Joins neighbouring batch axes, and joins the rows to a batch along which the weight does not change."""
    tensors = problem.weight, *_by_pixel(problem)
    joined = [[(problem.samples, 0), *(tensor.axes[0] for tensor in tensors[1:])]]
    for axes in zip(*(tensor.batch for tensor in tensors), strict=True):
        pairs = [merged(pair) for pair in zip(joined[-1], axes, strict=True)]
        both = [pair for pair in pairs if pair]
        if len(both) == len(tensors) and not (len(joined) == 1 and both[0][0] > 1 and both[0][1]):
            joined[-1] = both
        else:
            joined.append(list(axes))
    weight, *others = (
        replace(tensor, batch=tuple(axes[index] for axes in joined[1:])) for index, tensor in enumerate(tensors)
    )
    by_pixel = [tensor.with_axes(rows, tensor.axes[1]) for tensor, rows in zip(others, joined[0][1:], strict=True)]
    return _product(problem, weight, by_pixel)


def _suits_winograd(problem: Problem) -> bool:
    """Other problems drop the permission, and so share their tuning results with those that never had it."""
    has_three_rows = problem.rank > 1 and (problem.taps[-2], problem.dilation[-2]) == (3, 1)
    return has_three_rows and problem.stride[-2:] == (1, 1) and problem.input.itemsize == 2 and problem.groups == 1


def simplified(problem: AnyProblem) -> AnyProblem:
    """A matrix product wherever the problem is one and is not depthwise, with as few batch axes as will do."""
    if isinstance(problem, WeightGradient):
        return _whole_window_as_pointwise(problem)
    if problem.allows_winograd and not _suits_winograd(problem):
        problem = replace(problem, allows_winograd=False)
    if problem.interleaving or problem.prologue:
        return problem
    if problem.rank == 0:
        return _with_fewer_batch_axes(problem)
    if _is_unpadded(problem):
        problem = replace(problem, padding_mode="zeros")
    if problem.groups > 1 and problem.channels == 1:
        return problem
    return _whole_window_as_product(_pointwise_as_product(problem))


def pointwise_as_batch(problem: Problem) -> Problem:
    """A 1x1 convolution as one matrix product for each sample, which also suits channels-first tensors."""
    matrices = [
        replace(tensor.with_axes(rows, tensor.axes[1]), batch=(tensor.axes[0], *tensor.batch))
        for tensor in _by_pixel(problem)
        if (rows := merged(tensor.axes[:1:-1]))
    ]
    if not problem.rank or not _is_pointwise(problem) or len(matrices) < len(_by_pixel(problem)):
        return problem
    return _product(problem, replace(problem.weight.permuted((0, 1)), batch=((problem.samples, 0),)), matrices)


def has_planes_to_multiply(layer: Problem) -> bool:
    """Whether it is a 1x1 layer with one group, and each of its channels is one run of pixels in each sample."""
    planes = [merged(tensor.axes[:1:-1]) for tensor in (layer.input, layer.output)]
    return _is_pointwise(layer) and layer.groups == 1 and all(each and each[0] > 1 and each[1] == 1 for each in planes)


def product_for_each_sample(layer: Problem) -> Problem:
    """The weight gradient of such a layer, left in a part for each sample."""
    gradient, input = (
        replace(tensor.with_axes(tensor.axes[1], (math.prod(layer.output_size), 1)), batch=(tensor.axes[0],))
        for tensor in (layer.output, layer.input)
    )
    part = Tensor.dense(PARTS, "float32", layer.weight.shape[:2], row_major(2))
    return Problem(gradient, input, replace(part, batch=((layer.samples, part.size),)), allows_tf32=layer.allows_tf32)


def parts_order(output: Tensor) -> tuple[int, ...]:
    """The dimensions of a split sum's parts from the fastest to the slowest: as the output's, if that is dense."""
    adjacent = output.block or output.strides[1] == 1 or len(output.shape) == 2
    return (channels_last if adjacent else row_major)(len(output.shape))


def _parts(output: Tensor, dtype: str, splits: int) -> Tensor:
    part = Tensor.dense(PARTS, dtype, output.shape, parts_order(output))
    for size in (*(size for size, _ in output.batch), splits):
        part = replace(part, batch=(*part.batch, (size, max(part.size, 1))))
    return part


@lru_cache(maxsize=64)
def split_k(problem: Problem, splits: int) -> Problem:
    """Leaves each sum in `splits` dense parts, in scratch memory, with no epilogue."""
    if splits == 1:
        return problem
    parts = _parts(problem.output, sum_dtype(problem.input.dtype), splits)
    return replace(problem, output=parts, splits=splits, epilogue=NO_EPILOGUE)


@lru_cache(maxsize=64)
def split_wgrad(problem: WeightGradient, splits: int) -> WeightGradient:
    return problem if splits == 1 else replace(problem, output=_parts(problem.output, "float32", splits), splits=splits)


@lru_cache(maxsize=64)
def without_moments(problem: Problem) -> Problem:
    if not (epilogue := problem.epilogue).moments:
        return problem
    residual = None if epilogue.norm else epilogue.residual
    return replace(problem, epilogue=epilogue._replace(moments=None, norm=None, residual=residual))


@lru_cache(maxsize=64)
def before_activation(problem: Problem) -> Problem:
    """What is left if a pass applies the activation. It stores the preactivation, or else the output in its place."""
    given = problem.epilogue
    epilogue = EpilogueSpec(given.bias, given.alpha, given.beta, given.residual, given.shift)
    return replace(problem, output=problem.preactivation or problem.output, epilogue=epilogue)


@lru_cache(maxsize=64)
def after_prologue(problem: Problem) -> Problem:
    """What is left once a pass has applied the prologue, into a dense copy that keeps the channels last or first."""
    if not (input := problem.input).size:
        return replace(problem, prologue=None)
    order = channels_last if input.shape[1] > 1 and input.strides[1] == 1 else row_major
    return replace(
        problem, input=Tensor.dense("prepared_input", input.dtype, input.shape, order(len(input.shape))), prologue=None
    )


def at_full_precision(problem: AnyProblem) -> AnyProblem:
    """The problem without its allowances for TF32, fp16 sums and Winograd."""
    if isinstance(problem, WeightGradient):
        return replace(problem, layer=replace(problem.layer, allows_tf32=False))
    return replace(problem, allows_tf32=False, allows_fp16_sums=False, allows_winograd=False)

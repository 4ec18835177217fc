"""The same problem in other words. No value moves: only the descriptions change."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

from tilewright.problem import Problem, Tensor, merged

PARTS = "partial_sums"


def _product(problem: Problem, input: Tensor, weight: Tensor, output: Tensor) -> Problem:
    return Problem(input, weight, output, problem.bias, allows_tf32=problem.allows_tf32, splits=problem.splits)


def _is_unpadded(problem: Problem) -> bool:
    return not any(before or after for before, after in problem.padding)


def _is_pointwise(problem: Problem) -> bool:
    return not any(problem.reach) and _is_unpadded(problem) and problem.input_size == problem.output_size


def _pointwise_as_product(problem: Problem) -> Problem:
    input, output = problem.input.as_matrix(), problem.output.as_matrix()
    if not _is_pointwise(problem) or input is None or output is None:
        return problem
    return _product(problem, input, problem.weight.permuted((0, 1)), output)


def _whole_window_as_product(problem: Problem) -> Problem:
    """Where the filter covers the whole input, and both lie in the same order, each sample is a row of a matrix."""
    if problem.taps != problem.input_size or not _is_unpadded(problem):
        return problem
    order = sorted(range(1, problem.rank + 2), key=lambda dimension: problem.input.strides[dimension])
    input, weight = (
        merged(tensor.axes[dimension] for dimension in order) for tensor in (problem.input, problem.weight)
    )
    if input is None or weight is None:
        return problem
    return _product(
        problem,
        problem.input.with_axes(problem.input.axes[0], input),
        problem.weight.with_axes(problem.weight.axes[0], weight),
        problem.output.permuted((0, 1)),
    )


def _with_fewer_batch_axes(problem: Problem) -> Problem:
    """Joins neighbouring batch axes, and joins the rows to a batch along which the weight does not change."""
    tensors = problem.input, problem.weight, problem.output
    rows = [tensors[0].axes[0], (problem.samples, 0), tensors[2].axes[0]]
    joined = [rows]
    for axes in zip(*(tensor.batch for tensor in tensors), strict=True):
        pairs = [merged(pair) for pair in zip(joined[-1], axes, strict=True)]
        both = [pair for pair in pairs if pair]
        if len(both) == len(tensors) and not (len(joined) == 1 and both[1][0] > 1 and both[1][1]):
            joined[-1] = both
        else:
            joined.append(list(axes))
    input, weight, output = (
        replace(tensor, batch=tuple(axes[index] for axes in joined[1:])) for index, tensor in enumerate(tensors)
    )
    input, output = input.with_axes(joined[0][0], input.axes[1]), output.with_axes(joined[0][2], output.axes[1])
    return _product(problem, input, weight, output)


def simplified(problem: Problem) -> Problem:
    """A matrix product wherever the problem is one, with as few batch axes as will do."""
    if problem.rank == 0:
        return _with_fewer_batch_axes(problem)
    if _is_unpadded(problem):
        problem = replace(problem, padding_mode="zeros")
    return _whole_window_as_product(_pointwise_as_product(problem))


def pointwise_as_batch(problem: Problem) -> Problem:
    """A 1x1 convolution as one matrix product for each sample, which also suits channels-first tensors."""
    input_rows, output_rows = merged(problem.input.axes[:1:-1]), merged(problem.output.axes[:1:-1])
    if not problem.rank or not _is_pointwise(problem) or input_rows is None or output_rows is None:
        return problem
    input, output = (
        replace(tensor.with_axes(rows, tensor.axes[1]), batch=(tensor.axes[0], *tensor.batch))
        for tensor, rows in ((problem.input, input_rows), (problem.output, output_rows))
    )
    weight = replace(problem.weight.permuted((0, 1)), batch=((problem.samples, 0),))
    return _product(problem, input, weight, output)


@lru_cache(maxsize=64)
def in_parts(problem: Problem, splits: int) -> Problem:
    """Leaves each sum in `splits` fp32 parts, in scratch memory where each part is laid out as the dense output is."""
    if splits == 1:
        return problem
    output = problem.output
    parts = replace(output, name=PARTS, dtype="float32", batch=(*output.batch, (splits, output.size)))
    return replace(problem, output=parts, bias=None, splits=splits)

"""Describes a convolution in one, two or three dimensions."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

from tilewright.kernels.norms.layout import MOST_EXTENT, as_planes
from tilewright.ops.describe import checks, epilogue, images, window
from tilewright.ops.operation import RANKS, Described, Operation, OpKind
from tilewright.problem import Problem, Tensor, row_major
from tilewright.problem.norm import MOMENTS


def _with_moments(problem: Problem, statistics: Any) -> Problem:
    checks.one_of("statistics", statistics, (None, "channel", "sample"))
    output = problem.output
    checks.dtype("an output with statistics", output.dtype, checks.FLOATS)
    if output.block or as_planes(output) is None or math.prod(output.shape[2:]) >= MOST_EXTENT:
        wanted = f"fewer than {MOST_EXTENT} evenly spaced pixels, and no blocks of channels"
        raise ValueError(f"statistics need {wanted}, but the output is {output.shape} with strides {output.strides}")
    if 0 in output.shape:
        raise ValueError(f"an empty output, of shape {output.shape}, has no statistics")
    shape = problem.samples if statistics == "sample" else 1, problem.filters, MOMENTS
    return replace(
        problem, epilogue=problem.epilogue._replace(moments=Tensor.dense("moments", "float32", shape, row_major(3)))
    )


def _describe(
    rank: int,
    tensors: epilogue.Tensors,
    activation: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    padding_mode: Any,
    out_dtype: Any,
    in_layout: Any,
    out_layout: Any,
    accumulate: Any,
    statistics: Any,
    precision: Any,
) -> Described:
    weight, groups = tensors["weight"], checks.integer("groups", groups, least=1)
    checks.operands(tensors["input"], weight)
    given = images.logical(rank, tensors["input"], in_layout, math.prod(weight.shape[1:2]) * groups)
    images.check_dimensions(rank, given.name, given.shape)
    images.check_weight(rank, weight.shape, groups)
    images.check_channels(rank, given, weight.shape, groups, weight.shape[1] * groups)
    strides, pads, dilations, sizes = window.resolve(given.shape, weight.shape, stride, padding, dilation, padding_mode)
    allowances = checks.allowances(accumulate, precision)

    def bare(input: Tensor, output: Tensor) -> Problem:
        return Problem(input, weight, output, strides, pads, dilations, padding_mode, groups=groups, **allowances)

    shape = weight.shape[0], *sizes
    problem, result = images.described(bare, given, shape, tensors, activation, out_dtype, out_layout)
    return problem if statistics is None else _with_moments(problem, statistics), result


_OPTIONS = *window.OPTIONS, *epilogue.OPTIONS, "statistics"
OPERATIONS = [Operation(OpKind.FPROP, rank, ("input", "weight"), _OPTIONS, partial(_describe, rank)) for rank in RANKS]

"""Describes a convolution in one, two or three dimensions."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from tilewright.ops.describe import checks, epilogue, fusions, images, window
from tilewright.ops.describe.shuffle import shuffled_shape, unshuffled, with_filters_in_order
from tilewright.ops.operation import RANKS, Described, Operation, OpKind
from tilewright.problem import Problem, Tensor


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
    in_activation: Any,
    preactivation: Any,
    shuffle: Any,
    winograd: Any,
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
    allowances = checks.allowances(accumulate, precision, winograd)

    factor, shape = checks.integer("shuffle", shuffle, least=1), (weight.shape[0], *sizes)
    if shuffles := factor > 1:
        shape = shuffled_shape(factor, shape, groups, out_layout)

    def bare(input: Tensor, output: Tensor) -> Problem:
        output = unshuffled(factor, output) if shuffles else output
        return Problem(input, weight, output, strides, pads, dilations, padding_mode, groups=groups, **allowances)

    problem, result = images.described(
        bare, given, shape, tensors, activation, out_dtype, out_layout, preactivation, shuffles
    )
    problem = fusions.with_moments(fusions.with_prologue(problem, tensors, in_activation), statistics)
    return with_filters_in_order(factor, problem) if shuffles else problem, result


_OPTIONS = *window.OPTIONS, *epilogue.OPTIONS, "in_activation", "preactivation", "shuffle", "winograd", "statistics"
OPERATIONS = [Operation(OpKind.FPROP, rank, ("input", "weight"), _OPTIONS, partial(_describe, rank)) for rank in RANKS]

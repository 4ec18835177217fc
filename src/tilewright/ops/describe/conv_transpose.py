"""Describes a transposed convolution in one, two or three dimensions."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from tilewright.ops.describe import checks, epilogue, images, window
from tilewright.ops.operation import RANKS, Described, Operation, OpKind
from tilewright.problem import Ints, Problem, Tensor, Unsummed
from tilewright.problem.phases import phases


def by_filter(weight: Tensor, groups: int) -> Tensor:
    """A weight of shape (C, K / groups, ...) as (K, C / groups, ...)."""
    channels, stride = weight.shape[0] // groups, weight.strides[0]
    return weight.transposed().sliced(1, 0, channels).with_rows([weight.axes[1], (groups, channels * stride)])


def _unsummed(given: Tensor, summed: Tensor, factors: Ints, dilations: Ints) -> Unsummed:
    """`summed` is by filter. Each of its axes has a tap more for each further copy of an input."""
    taps = (count - factor + 1 for count, factor in zip(summed.shape[2:], factors, strict=True))
    checks.dtype(given.name, given.dtype, checks.FLOATS)
    if given.shape != (shape := (*summed.shape[:2], *taps)) or max(dilations) > 1:
        raise ValueError(f"unsummed needs a dilation of 1 and the shape {shape}, not {dilations} and {given.shape}")
    return Unsummed(given, factors)


def _describe(
    rank: int,
    tensors: epilogue.Tensors,
    activation: Any,
    stride: Any,
    padding: Any,
    output_padding: Any,
    groups: Any,
    dilation: Any,
    out_dtype: Any,
    in_layout: Any,
    out_layout: Any,
    accumulate: Any,
    preactivation: Any,
    winograd: Any,
    precision: Any,
) -> Described:
    weight, groups = tensors["weight"], checks.integer("groups", groups, least=1)
    checks.operands(tensors["input"], weight)
    given = images.logical(rank, tensors["input"], in_layout, math.prod(weight.shape[:1]))
    images.check_weight(rank, weight.shape, groups, letters="C, K")
    images.check_channels(rank, given, weight.shape, groups, weight.shape[0])
    strides, pads, dilations, sizes = window.resolve_transposed(
        given.shape, weight.shape, stride, padding, output_padding, dilation
    )
    filters, allowances = by_filter(weight, groups), checks.allowances(accumulate, precision, winograd)
    unsummed = _unsummed(tensors["unsummed"], filters, strides, dilations) if "unsummed" in tensors else None

    def bare(input: Tensor, output: Tensor) -> Problem:
        return Problem(input, filters, output, strides, pads, dilations, groups=groups, unsummed=unsummed, **allowances)

    shape = weight.shape[1] * groups, *sizes
    return images.described(bare, given, shape, tensors, activation, out_dtype, out_layout, preactivation)


_OPTIONS = "stride", "padding", "output_padding", "groups", "dilation", *epilogue.OPTIONS, "preactivation", "winograd"
OPERATIONS = [
    Operation(OpKind.TRANSPOSED, rank, ("input", "weight"), _OPTIONS, partial(_describe, rank), phases)
    for rank in RANKS
]

"""Convolution in one, two and three dimensions, with PyTorch's arguments."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tilewright.ops import checks, epilogue, images, window
from tilewright.ops.public import public
from tilewright.ops.request import Described, Operation, Request, hashable, request
from tilewright.ops.window import Padding, Sizes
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
        return Problem(input, weight, output, None, strides, pads, dilations, padding_mode, groups=groups, **allowances)

    return images.described(bare, given, (weight.shape[0], *sizes), tensors, activation, out_dtype, out_layout)


def _convolution(rank: int) -> Callable[..., Any]:
    options = *window.OPTIONS, *epilogue.OPTIONS
    operation = Operation(f"conv{rank}d", ("input", "weight"), options, partial(_describe, rank), rank)

    def convolution(
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: Sizes = 1,
        padding: Padding = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        *,
        padding_mode: str = "zeros",
        alpha: Any = 1.0,
        residual: Any = None,
        beta: float = 1.0,
        activation: Any = None,
        out: Any = None,
        out_dtype: Any = None,
        in_layout: str | None = None,
        out_layout: str | None = None,
        precision: str | None = None,
        accumulate: str = "fp32",
    ) -> Request:
        """As PyTorch's function of this name: `input` is (N, C, ...) or (C, ...), and `weight` (K, C / groups, ...).

        `padding` may also be "same", with any stride, or a (before, after) pair for each dimension. The result is
        `activation(alpha * sum + bias + beta * residual)`, worked out in fp32 and rounded once. Layouts are read from
        the strides unless they are named, and a new result gets the memory format that PyTorch would give it.
        """
        if type(stride) is list or type(padding) is list or type(dilation) is list:
            stride, padding, dilation = hashable([stride, padding, dilation])
        options = stride, padding, dilation, groups, padding_mode, out_dtype, in_layout, out_layout, accumulate
        return request(operation, [input, weight], bias, alpha, residual, beta, activation, out, options, precision)

    return public(convolution, operation.name)


conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3))

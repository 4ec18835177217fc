"""Transposed convolution in one, two and three dimensions, with PyTorch's arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilewright.ops import checks, epilogue, images, window
from tilewright.ops.public import public
from tilewright.ops.request import Described, Operation, Request, hashable, request
from tilewright.ops.window import Sizes
from tilewright.problem import Problem, Tensor
from tilewright.problem.phases import phases


def by_filter(weight: Tensor, groups: int) -> Tensor:
    """A weight of shape (C, K / groups, ...) as (K, C / groups, ...)."""
    channels, stride = weight.shape[0] // groups, weight.strides[0]
    return weight.transposed().sliced(1, 0, channels).with_rows([weight.axes[1], (groups, channels * stride)])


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
    allowances = checks.allowances(accumulate, precision)

    def bare(input: Tensor, output: Tensor) -> Problem:
        return Problem(
            input, by_filter(weight, groups), output, None, strides, pads, dilations, groups=groups, **allowances
        )

    shape = weight.shape[1] * groups, *sizes
    return images.described(bare, given, shape, tensors, activation, out_dtype, out_layout)


def _transposed_convolution(rank: int) -> Callable[..., Any]:
    name, options = f"conv_transpose{rank}d", ("stride", "padding", "output_padding", "groups", "dilation")
    operation = Operation(name, ("input", "weight"), options + epilogue.OPTIONS, partial(_describe, rank), rank, phases)

    def transposed_convolution(
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: Sizes = 1,
        padding: Sizes | Sequence[tuple[int, int]] = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
        *,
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
        """As PyTorch's function of this name: `input` is (N, C, ...) or (C, ...), and `weight` (C, K / groups, ...).

        `padding` may also be a (before, after) pair for each dimension. The keywords are those of `conv2d`.
        """
        options = hashable(stride), hashable(padding), hashable(output_padding), groups, hashable(dilation)
        rest = out_dtype, in_layout, out_layout, accumulate
        return request(
            operation, [input, weight], bias, alpha, residual, beta, activation, out, options + rest, precision
        )

    return public(transposed_convolution, name)


conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed_convolution, (1, 2, 3))

"""Convolution in one, two and three dimensions, with PyTorch's arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilewright.ops import checks, epilogue, layouts, window
from tilewright.ops.call import public
from tilewright.ops.request import Described, Operation, Request, request
from tilewright.problem import Problem, Tensor, channels_last, row_major

Sizes = int | Sequence[int]
Padding = Sizes | str | Sequence[tuple[int, int]]


def _suggests_channels_last(tensor: Tensor) -> bool:
    """PyTorch's reading of strides: they never shrink from channels out to samples. If in doubt, it says no."""
    ordered = tensor.permuted(channels_last(len(tensor.shape)))
    ends = [size * stride for size, stride in ordered.axes]
    nested = all(stride >= end for stride, end in zip(ordered.strides[1:], ends, strict=False))
    return nested and tensor.size > 0 and 0 != ordered.strides[0] != ends[-2]


def _output(input: Tensor, weight: Tensor, dtype: str, shape: tuple[int, ...]) -> Tensor:
    # PyTorch makes a 1-D input contiguous before it looks at the strides.
    deciding = (weight,) if len(shape) == 3 else (input, weight)
    order = channels_last if input.block or any(map(_suggests_channels_last, deciding)) else row_major
    return Tensor.dense("output", dtype, shape, order(len(shape)))


def _check_shapes(rank: int, input: Tensor, weight: Tensor, groups: int) -> None:
    if len(input.shape) not in (rank + 1, rank + 2):
        names = ", ".join("DHW"[-rank:])
        raise ValueError(f"input must have shape (N, C, {names}) or (C, {names}), not {input.shape}")
    if len(weight.shape) != rank + 2 or 0 in weight.shape[2:]:
        raise ValueError(
            f"weight must have shape (K, C, {', '.join('TRS'[-rank:])}) with at least one tap, not {weight.shape}"
        )
    channels = input.shape[-rank - 1]
    if weight.shape[0] % groups:
        raise ValueError(f"groups={groups} does not divide the {weight.shape[0]} filters of weight {weight.shape}")
    if weight.shape[1] * groups != channels:
        raise ValueError(
            f"weight of shape {weight.shape} with groups={groups} needs {weight.shape[1] * groups} channels, "
            f"but input of shape {input.shape} has {channels}"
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
    precision: Any,
) -> Described:
    given, weight = tensors["input"], tensors["weight"]
    checks.operands(given, weight)
    groups = checks.integer("groups", groups, least=1)
    if layout := layouts.named("in_layout", in_layout, for_matrices=False):
        layouts.check_stored(given, in_layout, rank + 2)
        given = layout.crop(layout.read(given), math.prod(weight.shape[1:2]) * groups)
    _check_shapes(rank, given, weight, groups)
    strides, pads, dilations, sizes = window.resolve(given, weight, stride, padding, dilation, padding_mode)
    allowances = checks.allowances(accumulate, precision)

    batched = len(given.shape) == rank + 2
    input = given if batched else given.with_axes((1, given.shape[0] * given.strides[0]), *given.axes)
    dtype = epilogue.output_dtype(given, tensors.get("out"), out_dtype)
    shape = input.shape[0], weight.shape[0], *sizes
    if layout := layouts.named("out_layout", out_layout, for_matrices=False):
        result = layout.dense("output", dtype, shape)
    else:
        result = _output(input, weight, dtype, shape)
        result = result.with_axes(*result.axes[-len(given.shape) :])

    def bare(output: Tensor) -> Problem:
        logical = (
            layout.read(output) if layout else output if batched else output.with_axes((1, output.size), *output.axes)
        )
        return Problem(
            input, weight, logical, None, strides, pads, dilations, padding_mode, groups=groups, **allowances
        )

    return epilogue.complete(bare, tensors, result, activation, out_layout), result


def _hashable(sizes: Any) -> Any:
    return tuple(map(_hashable, sizes)) if type(sizes) is list else sizes


def _convolution(rank: int) -> Callable[..., Any]:
    operation = Operation(("input", "weight"), partial(_describe, rank), tf32_flag="conv")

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
        options = _hashable(stride), _hashable(padding), _hashable(dilation), groups, padding_mode
        rest = out_dtype, in_layout, out_layout, accumulate
        return request(
            operation, [input, weight], bias, alpha, residual, beta, activation, out, options + rest, precision
        )

    convolution.__name__ = convolution.__qualname__ = f"conv{rank}d"
    return public(convolution)


conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3))

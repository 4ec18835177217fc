"""Convolution and transposed convolution in one, two and three dimensions, with PyTorch's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.api.public import in_rank, public
from tilewright.ops import resampling
from tilewright.ops.describe.window import Padding, Sizes
from tilewright.ops.operation import Operation, OpKind
from tilewright.ops.request import Request, hashable, hashable_activation, request


@public(OpKind.FPROP, rank=2)
def conv2d(
    operation: Operation,
    /,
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
    winograd: bool = False,
    in_scale: Any = None,
    in_shift: Any = None,
    in_activation: Any = None,
    preactivation: bool = False,
    upsample: Sizes = 1,
    unshuffle: int = 1,
    shuffle: int = 1,
    statistics: str | None = None,
) -> Request:
    """As PyTorch's function of this name: `input` is (N, C, ...) or (C, ...), and `weight` (K, C / groups, ...).

    `padding` may also be "same", with any stride, or a (before, after) pair for each dimension. The result is
    `activation(alpha * sum + bias + beta * residual)`, worked out in fp32 and rounded once. Layouts are read from
    the strides unless they are named, and a new result gets the memory format that PyTorch would give it.
    With `winograd` it may take a quicker algorithm, whose error is up to twice as large.

    The input first becomes `in_activation(in_scale * input + in_shift)`, with terms of (C,) or (N, C).
    It may also be enlarged by nearest `upsample`, or go through `pixel_unshuffle`, and the result through
    `pixel_shuffle`. With `preactivation` it also returns the activation's argument, and then with `statistics` the
    result's mean and variance, for each "channel" or each "sample"'s channel.
    """
    if type(stride) is list or type(padding) is list or type(dilation) is list:
        stride, padding, dilation = hashable([stride, padding, dilation])
    if in_activation is not None:
        in_activation = hashable_activation(in_activation)
    terms = () if in_scale is in_shift is None else (("in_scale", in_scale), ("in_shift", in_shift))
    options: tuple[Any, ...] = stride, padding, dilation, groups, padding_mode, out_dtype, in_layout, out_layout
    options += accumulate, in_activation, preactivation, shuffle, winograd, statistics
    arrays = [input, weight]
    asked = request(operation, arrays, bias, alpha, residual, beta, activation, out, options, precision, terms)
    if upsample == 1 == unshuffle:
        return asked
    if upsample != 1 != unshuffle:
        raise ValueError("a call takes upsample or unshuffle, but not both")
    return resampling.unshuffled(asked, unshuffle) if upsample == 1 else resampling.upsampled(asked, upsample)


conv1d, conv3d = in_rank(1, conv2d), in_rank(3, conv2d)


@public(OpKind.TRANSPOSED, rank=2)
def conv_transpose2d(
    operation: Operation,
    /,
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
    winograd: bool = False,
    preactivation: bool = False,
) -> Request:
    """As PyTorch's function of this name: `input` is (N, C, ...) or (C, ...), and `weight` (C, K / groups, ...).

    `padding` may also be a (before, after) pair for each dimension. The keywords are `conv2d`'s, but for the
    prologue, the resampling and the statistics.
    """
    options = hashable(stride), hashable(padding), hashable(output_padding), groups, hashable(dilation)
    rest = out_dtype, in_layout, out_layout, accumulate, preactivation, winograd
    return request(operation, [input, weight], bias, alpha, residual, beta, activation, out, options + rest, precision)


conv_transpose1d, conv_transpose3d = in_rank(1, conv_transpose2d), in_rank(3, conv_transpose2d)

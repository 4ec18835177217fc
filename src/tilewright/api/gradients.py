"""A convolution's gradients as plain functions, with the arguments of `torch.nn.grad`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.api.public import in_rank, public
from tilewright.ops.describe import images
from tilewright.ops.describe.window import Padding, Sizes
from tilewright.ops.operation import Operation, OpKind
from tilewright.ops.request import Request, hashable
from tilewright.runtime import dlpack


def _request(operation: Operation, arrays: list[Any], options: Sequence[Any], precision: str | None) -> Request:
    return (operation, operation.names, (), None, *map(hashable, options)), (), arrays, precision


@public(OpKind.DGRAD, rank=2)
def conv2d_input(
    operation: Operation,
    /,
    input_size: Sequence[int],
    weight: Any,
    grad_output: Any,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    precision: str | None = None,
    winograd: bool = False,
) -> Request:
    """The gradient of a convolution's input, whose shape is `input_size`. The options are the convolution's."""
    options = input_size, stride, padding, dilation, groups, padding_mode, winograd
    return _request(operation, [grad_output, weight], options, precision)


conv1d_input, conv3d_input = in_rank(1, conv2d_input), in_rank(3, conv2d_input)


@public(OpKind.WGRAD, rank=2)
def conv2d_weight(
    operation: Operation,
    /,
    input: Any,
    weight_size: Sequence[int],
    grad_output: Any,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    precision: str | None = None,
) -> Request:
    """The gradient of a convolution's weight, whose shape is `weight_size`. The options are the convolution's."""
    options = None, weight_size, stride, padding, dilation, groups, padding_mode
    return _request(operation, [grad_output, input], options, precision)


conv1d_weight, conv3d_weight = in_rank(1, conv2d_weight), in_rank(3, conv2d_weight)


def _channel_sums(rank: int, grad_output: Any) -> Any:
    array, kind = dlpack.with_kind("grad_output", grad_output)
    images.check_dimensions(rank, "grad_output", tuple(array.shape))
    others = tuple(axis for axis in range(array.ndim) if axis != array.ndim - rank - 1)
    # PyTorch adds in fp32 and in a tree. NumPy would add in the array's own type, one value after another.
    sums = array.sum(others) if kind.name == "PyTorch" else array.sum(others, np.float64).astype(array.dtype)
    return sums if array is grad_output else dlpack.hand_back(sums, grad_output)


def conv1d_bias(grad_output: Any) -> Any:
    """The gradient of a convolution's bias: each channel's sum, by the array's own library."""
    return _channel_sums(1, grad_output)


def conv2d_bias(grad_output: Any) -> Any:
    """The gradient of a convolution's bias: each channel's sum, by the array's own library."""
    return _channel_sums(2, grad_output)


def conv3d_bias(grad_output: Any) -> Any:
    """The gradient of a convolution's bias: each channel's sum, by the array's own library."""
    return _channel_sums(3, grad_output)

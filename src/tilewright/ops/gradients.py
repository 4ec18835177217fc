"""A convolution's gradients as plain functions, with the arguments of `torch.nn.grad`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.ops import checks, epilogue, images, window
from tilewright.ops.conv_transpose import by_filter
from tilewright.ops.public import perform, public
from tilewright.ops.request import Described, Operation, Request, hashable
from tilewright.ops.window import Padding, Pads, Sizes
from tilewright.problem import Ints, Problem, Tensor, WeightGradient, channels_last, row_major
from tilewright.problem.phases import phases
from tilewright.runtime import dlpack


def _window(rank: int, input: Ints, weight: Ints, gradient: Tensor, *options: Any) -> dict[str, Any]:
    """Checks the forward convolution of two shapes, and gives the fields of its problem that the options decide."""
    stride, padding, dilation, groups, padding_mode, precision = options
    checks.dtype(gradient.name, gradient.dtype, checks.FLOATS)
    groups = checks.integer("groups", groups, least=1)
    images.check_weight(rank, weight, groups)
    images.check_channels(rank, Tensor("input", gradient.dtype, input, ()), weight, groups, weight[1] * groups)
    strides, pads, dilations, sizes = window.resolve(input, weight, stride, padding, dilation, padding_mode)
    if gradient.shape != (shape := (*input[: -rank - 1], weight[0], *sizes)):
        raise ValueError(f"grad_output must have the convolution's output shape {shape}, not {gradient.shape}")
    sliding = {"stride": strides, "padding": pads, "dilation": dilations, "groups": groups}
    return sliding | checks.allowances("fp32", precision)


def _describe_input(rank: int, tensors: epilogue.Tensors, _: None, size: Any, *options: Any) -> Described:
    gradient, weight, shape = tensors["grad_output"], tensors["weight"], checks.shape("input_size", size)
    checks.operands(gradient, weight)
    fields = _window(rank, shape, weight.shape, gradient, *options)

    def bare(input: Tensor, output: Tensor) -> Problem:
        return Problem(input, by_filter(weight, fields["groups"]), output, **fields)

    return images.described(bare, gradient, shape[-rank - 1 :], tensors)


def _describe_weight(rank: int, tensors: epilogue.Tensors, _: None, size: Any, *options: Any) -> Described:
    gradient, input, shape = tensors["grad_output"], tensors["input"], checks.shape("weight_size", size)
    checks.dtype(gradient.name, gradient.dtype, [input.dtype])
    checks.operands(input, gradient)
    fields = _window(rank, input.shape, shape, gradient, *options)
    input, gradient = images.batched(rank, input), images.batched(rank, gradient)
    order = channels_last if any(map(images.suggests_channels_last, (input, gradient))) else row_major
    result = Tensor.dense("output", input.dtype, shape, order(len(shape)))
    return Problem(input, result, gradient, padding_mode=options[-2], **fields), result


def _folded(gradient: Any, pads: Pads, mode: str) -> Any:
    """Adds the gradient of the padding to that of the inputs which it copies, in place and in a fixed order."""
    array, kind = dlpack.with_kind("gradient", gradient)
    library = kind.library
    for axis, (before, after) in enumerate(pads, -len(pads)):
        along = library.moveaxis(array, axis, 0)
        size = along.shape[0] - before - after
        head, inner, tail = along[:before], along[before : before + size], along[before + size :]
        if mode == "reflect":
            inner[1 : 1 + before] += library.flip(head, (0,))
            inner[size - 1 - after : size - 1] += library.flip(tail, (0,))
        elif mode == "circular":
            inner[size - before :] += head
            inner[:after] += tail
        else:
            inner[:1] += head.sum(0)
            inner[size - 1 :] += tail.sum(0)
        array = library.moveaxis(inner, 0, axis)
    return kind.dense_copy(array)


def _through_padding(request: Request) -> Any:
    """Padding that copies inputs is first treated as more input."""
    (operation, names, numbers, _, size, stride, padding, dilation, groups, mode), _, arrays, precision = request
    if mode == "zeros":
        return perform(request)
    rank, shape, weight = (
        operation.rank,
        checks.shape("input_size", size),
        tuple(dlpack.with_kind(names[1], arrays[1])[0].shape),
    )
    images.check_dimensions(rank, "input", shape)
    images.check_weight(rank, weight, 1)
    pads = window.resolve(shape, weight, stride, padding, dilation, mode)[1]
    padded = *shape[:-rank], *(extent + sum(pad) for extent, pad in zip(shape[-rank:], pads, strict=True))
    structure = operation, names, numbers, None, padded, stride, 0, dilation, groups, "zeros"
    # Another library's arrays may be immutable, so the result stays one of ours until it is complete.
    gradient, _ = dlpack.with_kind(names[0], arrays[0])
    if gradient is arrays[0]:
        return _folded(perform((structure, (), arrays, precision)), pads, mode)
    padded_gradient = perform((structure, (), [gradient, arrays[1]], precision or "ieee"))
    return dlpack.hand_back(_folded(padded_gradient, pads, mode), arrays[0])


def _request(operation: Operation, arrays: list[Any], options: Sequence[Any], precision: str | None) -> Request:
    return (operation, operation.names, (), None, *map(hashable, options)), (), arrays, precision


def _input_gradient(rank: int) -> Callable[..., Any]:
    names, options = ("grad_output", "weight"), ("size", *window.OPTIONS)
    operation = Operation(f"conv{rank}d_input", names, options, partial(_describe_input, rank), rank, phases)

    def input_gradient(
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
    ) -> Request:
        """The gradient of a convolution's input, whose shape is `input_size`. The options are the convolution's."""
        options = input_size, stride, padding, dilation, groups, padding_mode
        return _request(operation, [grad_output, weight], options, precision)

    return public(input_gradient, operation.name, run=_through_padding)


def _weight_gradient(rank: int) -> Callable[..., Any]:
    names, options, describe = ("grad_output", "input"), ("size", *window.OPTIONS), partial(_describe_weight, rank)
    operation = Operation(f"conv{rank}d_weight", names, options, describe, rank, lambda p: [WeightGradient.of(p)])

    def weight_gradient(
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
        options = weight_size, stride, padding, dilation, groups, padding_mode
        return _request(operation, [grad_output, input], options, precision)

    return public(weight_gradient, operation.name)


def _bias_gradient(rank: int) -> Callable[[Any], Any]:
    def bias_gradient(grad_output: Any) -> Any:
        """The gradient of a convolution's bias: each channel's sum, by the array's own library."""
        array, kind = dlpack.with_kind("grad_output", grad_output)
        images.check_dimensions(rank, "grad_output", tuple(array.shape))
        others = tuple(axis for axis in range(array.ndim) if axis != array.ndim - rank - 1)
        # PyTorch adds in fp32 and in a tree. NumPy would add in the array's own type, one value after another.
        sums = array.sum(others) if kind.name == "PyTorch" else array.sum(others, np.float64).astype(array.dtype)
        return sums if array is grad_output else dlpack.hand_back(sums, grad_output)

    bias_gradient.__name__ = bias_gradient.__qualname__ = f"conv{rank}d_bias"
    return bias_gradient


conv1d_input, conv2d_input, conv3d_input = map(_input_gradient, (1, 2, 3))
conv1d_weight, conv2d_weight, conv3d_weight = map(_weight_gradient, (1, 2, 3))
conv1d_bias, conv2d_bias, conv3d_bias = map(_bias_gradient, (1, 2, 3))

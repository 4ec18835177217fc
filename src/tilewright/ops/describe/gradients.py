"""Describes a convolution's input gradient (dgrad) and its weight gradient (wgrad)."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from tilewright.ops.describe import checks, epilogue, fusions, images, window
from tilewright.ops.describe.conv_transpose import by_filter
from tilewright.ops.operation import RANKS, Described, Operation, OpKind
from tilewright.problem import Ints, Problem, Tensor, WeightGradient, channels_last, row_major
from tilewright.problem.phases import phases
from tilewright.problem.wgrad import with_bias


def _window(rank: int, input: Ints, weight: Ints, gradient: Tensor, *options: Any) -> dict[str, Any]:
    """Checks the forward convolution of two shapes, and gives the fields of its problem that the options decide."""
    stride, padding, dilation, groups, padding_mode = options
    checks.dtype(gradient.name, gradient.dtype, checks.FLOATS)
    groups = checks.integer("groups", groups, least=1)
    images.check_weight(rank, weight, groups)
    images.check_channels(rank, Tensor("input", gradient.dtype, input, ()), weight, groups, weight[1] * groups)
    strides, pads, dilations, sizes = window.resolve(input, weight, stride, padding, dilation, padding_mode)
    if gradient.shape != (shape := (*input[: -rank - 1], weight[0], *sizes)):
        raise ValueError(f"grad_output must have the convolution's output shape {shape}, not {gradient.shape}")
    return {"stride": strides, "padding": pads, "dilation": dilations, "groups": groups}


def _describe_input(rank: int, tensors: epilogue.Tensors, derivative: Any, size: Any, *options: Any) -> Described:
    gradient, weight, shape = tensors["grad_output"], tensors["weight"], checks.shape("input_size", size)
    checks.operands(gradient, weight)
    *sliding, winograd, precision = options
    fields = _window(rank, shape, weight.shape, gradient, *sliding) | checks.allowances("fp32", precision, winograd)

    def bare(input: Tensor, output: Tensor) -> Problem:
        return Problem(input, by_filter(weight, fields["groups"]), output, **fields)

    problem, result = images.described(bare, gradient, shape[-rank - 1 :], tensors)
    return fusions.with_norm_sums(problem, tensors, derivative), result


def _describe_weight(
    rank: int, tensors: epilogue.Tensors, _: None, out_dtype: str | None, size: Any, *options: Any
) -> Described:
    """Only the backend gives an `out_dtype`, where the gradient would otherwise be widened next."""
    gradient, input, shape = tensors["grad_output"], tensors["input"], checks.shape("weight_size", size)
    checks.dtype(gradient.name, gradient.dtype, [input.dtype])
    checks.operands(input, gradient)
    *sliding, precision = options
    fields = _window(rank, input.shape, shape, gradient, *sliding) | checks.allowances("fp32", precision)
    input, gradient = images.batched(rank, input), images.batched(rank, gradient)
    order = channels_last if any(map(images.suggests_channels_last, (input, gradient))) else row_major
    result = Tensor.dense("output", out_dtype or input.dtype, shape, order(len(shape)))
    if (out := tensors.get("out")) and not out.lies_as(result):
        raise ValueError(f"out must have strides {result.strides}, not {out.strides}")
    return Problem(input, result, gradient, padding_mode=sliding[-1], **fields), result


def _describe_weight_and_bias(rank: int, tensors: epilogue.Tensors, _: None, layout: str, *options: Any) -> Described:
    layer, weight = _describe_weight(rank, {name: tensors[name] for name in ("grad_output", "input")}, None, *options)
    order = {"NHWC": channels_last, "NCHW": row_major}[layout](rank + 2)
    layer = replace(layer, weight=Tensor.dense(weight.name, weight.dtype, weight.shape, order))
    return layer, with_bias(weight, layer)


_OPTIONS = "size", *window.OPTIONS
OPERATIONS = [
    Operation(kind, rank, ("grad_output", other), options, partial(describe, rank), pieces)
    for kind, other, options, describe, pieces in (
        (OpKind.DGRAD, "weight", (*_OPTIONS, "winograd"), _describe_input, phases),
        (OpKind.WGRAD, "input", ("out_dtype", *_OPTIONS), _describe_weight, lambda layer: [WeightGradient.of(layer)]),
        (
            OpKind.WGRAD_AND_BIAS,
            "input",
            ("out_layout", "out_dtype", *_OPTIONS),
            _describe_weight_and_bias,
            lambda layer: [WeightGradient.of(layer, sums_bias=True)],
        ),
    )
    for rank in RANKS
]

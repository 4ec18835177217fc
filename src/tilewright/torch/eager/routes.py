"""Decides, once for each distinct call of PyTorch's convolution, where it runs, and prepares it if it is ours."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

from tilewright.autograd.operators import cudnn_preferences
from tilewright.ops.backward import cropped, gradient_calls
from tilewright.ops.execute import call
from tilewright.ops.execute.kernel_call import KernelCall
from tilewright.ops.op_call import OpCall
from tilewright.records import Record
from tilewright.runtime.arrays import PyTorch
from tilewright.torch.layer import Layer, dense_result, described, kernel_names, why_not_faster, why_not_there


class Route(NamedTuple):
    """With nothing to `run`, the call is PyTorch's."""

    record: Record
    run: call.Call | None = None
    pieces: Sequence[KernelCall] = ()


def _prepared(op_call: OpCall, tensors: Sequence[Any], last: bool, pieces: list[KernelCall]) -> call.Call:
    """Its result is dense, with the channels `last` or first. Its pieces join the list."""
    structure, _, arrays, _ = op_call.request(tensors)
    prepared = call.prepared(structure, arrays, cudnn_preferences())
    pieces += prepared.pieces
    ours, wanted = prepared.result, dense_result(prepared.result.shape, last)
    shape, strides = wanted.shape, wanted.strides
    if ours.strides == strides:
        return prepared.call
    if ours.lies_as(wanted):
        return lambda *arguments: prepared.call(*arguments).as_strided_(shape, strides)
    return lambda numbers, arrays: arrays[0].new_empty_strided(shape, strides).copy_(prepared.call(numbers, arrays))


def _refusal(layer: Layer, bias: Any, gradient: Any = None) -> str | None:
    if reason := layer.why_no_problem(bias, gradient):
        return reason
    if any(not PyTorch().is_plain(each) for each in (layer.input, layer.weight, bias, gradient) if each is not None):
        return "its operands are not plain memory"
    try:
        layer.is_channels_last(bias)
        shape = layer.op_call.describe([layer.input, layer.weight, bias])[1].shape
    except (ValueError, TypeError, RuntimeError) as error:
        return f"its input is bad: {error}"
    return None if gradient is None or gradient.shape == shape else "its gradient has the wrong shape"


def _why_left(layer: Layer, always: bool) -> str | None:
    return why_not_there(layer.input) or (None if always else why_not_faster(layer.input, layer.groups))


def forward_route(layer: Layer, bias: Any, always: bool) -> Route:
    if reason := _refusal(layer, bias):
        return Route(layer.record("", "PyTorch", reason))
    problems = [layer.problem("", bias, input=described(layer.input), weight=described(layer.weight))]
    if reason := _why_left(layer, always):
        return Route(layer.record("", "PyTorch", reason, problems))
    pieces: list[KernelCall] = []
    run = _prepared(layer.op_call, [layer.input, layer.weight, bias], layer.is_channels_last(bias), pieces)
    return Route(layer.record("", "tilewright", kernel_names(pieces), problems), run, pieces)


def backward_route(layer: Layer, gradient: Any, wanted: Sequence[bool], always: bool) -> Route:
    if reason := _refusal(layer, None, gradient):
        return Route(layer.record("_backward", "PyTorch", reason))
    pieces: list[KernelCall] = []
    last = layer.is_channels_last()
    dense, others, dtype = dense_result(gradient.shape, last), (0, *range(2, gradient.dim())), gradient.dtype
    # As in PyTorch, a gradient that lies otherwise is copied: it may be one broadcast value.
    is_dense = (gradient.movedim(1, -1) if last else gradient).is_contiguous()
    output = described(gradient) if is_dense else dense
    each_gradient = (
        layer.problem("_input", None, weight=described(layer.weight), output=output),
        layer.problem("_weight", None, input=described(layer.input), output=output),
    )
    problems = list(compress(each_gradient, wanted))
    if reason := _why_left(layer, always):
        return Route(layer.record("_backward", "PyTorch", reason, problems))
    calls, reached = gradient_calls(layer.op_call, layer.input.shape, layer.weight.shape, gradient.shape)

    def operands(gradient: Any, input: Any, weight: Any) -> list[Sequence[Any]]:
        """The two operands of each of the calls."""
        if not is_dense:
            gradient = gradient.new_empty_strided(dense.shape, dense.strides).copy_(gradient)
        tensors = input, weight, cropped(gradient, reached)
        return [each.pick(tensors) for each in calls]

    to_input, to_weight = [
        _prepared(each.op_call, pair, last, pieces) if needed else None
        for needed, each, pair in zip(wanted, calls, operands(gradient, layer.input, layer.weight), strict=False)
    ]

    def run(numbers: Sequence[float], arrays: Sequence[Any]) -> tuple[Any, ...]:
        for_input, for_weight = operands(*arrays)
        return (
            to_input(numbers, for_input) if to_input else None,
            to_weight(numbers, for_weight) if to_weight else None,
            arrays[0].sum(others, dtype=dtype) if wanted[2] else None,
        )

    return Route(layer.record("_backward", "tilewright", kernel_names(pieces), problems), run, pieces)

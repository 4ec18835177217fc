"""A convolution or a transposed one, on a sharded image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.autograd import operators
from tilewright.autograd.front import perform
from tilewright.autograd.sharded.halos import Segment, joined, own_segments
from tilewright.autograd.sharded.shards import Shards, is_channels_last
from tilewright.ops.describe import OPERATIONS
from tilewright.ops.describe.fusions import PROLOGUE_TERMS
from tilewright.ops.execute.dispatch import concerns_pytorch
from tilewright.ops.op_call import OpCall, Tensors
from tilewright.ops.operation import OpKind
from tilewright.ops.request import DEFAULTS, Request
from tilewright.problem import Problem, ceil_div


@dataclass(frozen=True)
class _Window:
    """The whole image's layer, along one of its spatial axes."""

    problem: Problem
    axis: int
    is_transposed: bool

    def _along(self, *names: str) -> list[int]:
        return [int(getattr(self.problem, name)[self.axis]) for name in names]

    def needs(self, outputs: range) -> range:
        size, stride, before, reach = self._along("input_size", "stride", "padding_before", "reach")
        if not self.is_transposed:
            return range(max(outputs.start * stride - before, 0), min(outputs[-1] * stride - before + reach + 1, size))
        # The first input must not begin after the first output, even if no tap of it reaches that.
        first = min(ceil_div(outputs.start + before - reach, stride), (outputs.start + before) // stride, size - 1)
        return range(max(first, 0), min((outputs[-1] + before) // stride + 1, size))

    def options_for(self, segment: Segment) -> dict[str, Any]:
        (outputs, inputs, _), (stride, before, reach) = segment, self._along("stride", "padding_before", "reach")
        pads = [*self.problem.padding]
        if not self.is_transposed:
            first, stop = outputs.start * stride - before, outputs[-1] * stride - before + reach + 1
            pads[self.axis] = inputs.start - first, stop - inputs.stop
            return {"padding": tuple(pads)}
        each_axis = zip(
            self.problem.input_size,
            self.problem.stride,
            self.problem.reach,
            pads,
            self.problem.output_size,
            strict=True,
        )
        extras = [int(size - ((count - 1) * step + span + 1 - sum(pad))) for count, step, span, pad, size in each_axis]
        excess = inputs[-1] * stride - before + reach + 1 - outputs.stop
        pads[self.axis], extras[self.axis] = (
            (outputs.start + before - inputs.start * stride, max(excess, 0)),
            max(-excess, 0),
        )
        return {"padding": tuple(pads), "output_padding": tuple(extras)}


def _check(op_call: OpCall, tensors: Tensors, out: Any) -> None:
    if not hasattr(tensors[0], "device_mesh") or tensors[0].dim() != op_call.operation.rank + 2:
        raise ValueError("where any operand is a DTensor, the input must be one, with a dimension for its samples")
    named = [
        name
        for name in ("in_layout", "out_layout", "shuffle", "statistics")
        if op_call.options.get(name, DEFAULTS[name]) != DEFAULTS[name]
    ]
    if out is not None or named:
        raise NotImplementedError(f"a call on a DTensor takes no {named[0] if named else 'out'}")


def _check_window(window: _Window) -> None:
    """Every rank must refuse alike, or the others would wait for it."""
    (problem, axis), mode = (window.problem, window.axis), window.problem.padding_mode
    most = problem.reach[axis] // 2 if mode == "reflect" else 0 if mode == "circular" else problem.reach[axis]
    if not window.is_transposed and max(problem.padding[axis]) > most:
        raise NotImplementedError(
            f"{mode} padding along a sharded axis may be {most} at most, not {problem.padding[axis]}"
        )


def _local_residual(shards: Shards, residual: Any, shape: Sequence[int]) -> Any:
    if residual is None:
        return None
    residual = residual[(None,) * (len(shape) - residual.dim())] if residual.dim() < len(shape) else residual
    return shards.local(
        residual, [axis if size > 1 or shape[axis] == 1 else -1 for axis, size in enumerate(residual.shape)]
    )


def _in_segments(op_call: OpCall, local: Tensors, window: _Window, shards: Shards, image: Any) -> list[Any]:
    """`local` has this rank's tensors after the input."""
    (*others, residual), axis = local, window.axis + 2
    segments, rows = own_segments(shards, image, int(window.problem.output_size[window.axis]), window.needs)
    first, calls = segments[0][0].outputs.start, []
    for segment, input in segments:
        added = residual
        if residual is not None and residual.shape[axis] != 1:
            added = (
                residual.narrow(axis, segment.outputs.start - first, len(segment.outputs))
                if rows
                else residual.sum(axis, True)
            )
        calls.append((op_call.with_options(**window.options_for(segment)), [input, *others, added]))
    requests = [own.request(tensors) for own, tensors in calls]
    if len(calls) == 1 or op_call.options["preactivation"] or any(concerns_pytorch(each[2]) for each in requests):
        results = [each if isinstance(each, tuple) else (each,) for each in map(perform, requests)]
        return [joined(each, axis, rows) for each in zip(*results, strict=True)]
    # With no gradient to keep track of, each segment is written into its place.
    part, input = calls[0][0].describe(calls[0][1])[1], segments[0][1]
    order = [0, *range(2, input.dim()), 1] if is_channels_last(input) else [*range(input.dim())]
    shape = *part.shape[:axis], rows, *part.shape[axis + 1 :]
    output = torch.empty_permuted(shape, order, dtype=getattr(torch, part.dtype), device=input.device)
    for (own, tensors), out in zip(calls, output.split([len(each.outputs) for each, _ in segments], axis), strict=True):
        perform(own.request(tensors, out))
    return [output]


def _sharded_layer(op_call: OpCall, tensors: Tensors, out: Any) -> Any:
    """The result is sharded as the input is."""
    _check(op_call, tensors, out)
    (image, *whole, residual), shards = tensors, Shards(tensors[0])
    # Autocast may yet give them one type.
    problem, result = OpCall(op_call.operation, op_call.options | {"in_activation": None}).describe(
        [image, whole[0].to(image.dtype)]
    )
    local = [each if each is None else shards.local(each) for each in whole] + [
        _local_residual(shards, residual, result.shape)
    ]
    further = {
        name: shards.local(each, [0] if name in PROLOGUE_TERMS and each.dim() == 2 and len(each) > 1 else [])
        for name, each in op_call.further.items()
    }
    op_call = op_call._replace(further=further)
    if shards.axis is None:
        results = perform(op_call.request([shards.local_image(image), *local]))
        results = results if isinstance(results, tuple) else [results]
    else:
        _check_window(window := _Window(problem, shards.axis - 2, op_call.operation.kind is OpKind.TRANSPOSED))
        results = _in_segments(op_call, local, window, shards, image)
    output, *others = (shards.whole(each, result.shape) for each in results)
    return (output, *others) if others else output


@torch.compiler.allow_in_graph
def _in_graph(name: str, *arguments: Any) -> Any:
    """Dynamo cannot trace into it, but the tracers after Dynamo can."""
    return _sharded_layer(*operators.read(OPERATIONS[name], arguments), None)


def through_shards(request: Request) -> Any:
    op_call, tensors, out = OpCall.of(request)
    if torch.compiler.is_dynamo_compiling() and out is None:
        return _in_graph(op_call.operation.name, *operators.arguments(op_call, tensors))
    return _sharded_layer(op_call, tensors, out)

"""Our operations on PyTorch's own kernels, which give `warmup` true results while ours are not yet compiled."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from tilewright.autograd import unfused
from tilewright.autograd.activation import activate
from tilewright.ops.describe import layouts
from tilewright.ops.op_call import OpCall, Tensors
from tilewright.ops.operation import Operation, OpKind
from tilewright.ops.request import Request
from tilewright.problem import Problem
from tilewright.runtime.arrays import PyTorch


def _padded(input: Any, problem: Problem) -> Any:
    sides = [side for pad in problem.padding[::-1] for side in pad]
    return F.pad(input, sides, problem.padding_mode.replace("zeros", "constant")) if any(sides) else input


def _convolved(input: Any, weight: Any, problem: Problem, transposed: bool) -> Any:
    zeros = [0] * problem.rank
    return torch.convolution(
        input, weight, None, problem.stride, zeros, problem.dilation, transposed, zeros, problem.groups
    )


def _sums(operation: Operation, problem: Problem, first: Any, second: Any) -> Any:
    """The operands are logical, and images have a dimension for their samples."""
    if operation.kind is OpKind.MATMUL:
        return first @ second
    if operation.kind is OpKind.WGRAD:
        gradient = getattr(torch.nn.grad, operation.name)
        return gradient(
            _padded(second, problem), problem.weight.shape, first, problem.stride, 0, problem.dilation, problem.groups
        )
    if operation.kind is OpKind.FPROP:
        return _convolved(_padded(first, problem), second, problem, transposed=False)
    whole = _convolved(first, second, problem, transposed=True)
    kept = [
        slice(before, before + size) for before, size in zip(problem.padding_before, problem.output_size, strict=True)
    ]
    missing = (max(each.stop - size, 0) for each, size in zip(kept, whole.shape[2:], strict=True))
    return F.pad(whole, [side for after in [*missing][::-1] for side in (0, after)])[..., *kept]


def _computed(op_call: OpCall, problem: Problem, tensors: Tensors, shape: Any) -> Any:
    """In fp32, and in the output's layout."""
    wide: list[Any] = [each if each is None else each.float() for each in (*tensors, op_call.further.get("shift"))]
    first, second, bias, alpha, residual, shift = wide
    rank, (in_layout, out_layout) = op_call.operation.rank, map(op_call.options.get, ("in_layout", "out_layout"))
    first = layouts.from_layout(first, in_layout, problem.input.shape[1]) if in_layout else first
    first, second = (each[None] if rank and each.dim() == rank + 1 else each for each in (first, second))
    value = _sums(op_call.operation, problem, first, second)

    def each_filter(term: Any) -> Any:
        return term.reshape(-1, *[1] * rank) if term.numel() != 1 else term.reshape(())

    value = value if shift is None else value + each_filter(shift)
    value = value * (op_call.alpha if alpha is None else each_filter(alpha))
    value = value if bias is None else value + each_filter(bias)
    if residual is not None and op_call.beta:
        residual = residual.expand(shape)
        value = value + op_call.beta * (
            layouts.from_layout(residual, out_layout, problem.filters) if out_layout else residual
        )
    value = activate(op_call.activation, value) if op_call.activation else value
    return (layouts.to_layout(value, out_layout) if out_layout else value).reshape(shape)


def stand_in(request: Request) -> Any:
    """A call's result, or None where PyTorch cannot match it: then our kernel is compiled at once."""
    (operation, *_), _, arrays, _ = request
    if not isinstance(arrays[0], torch.Tensor) or operation.kind is OpKind.WGRAD_AND_BIAS:
        return None
    op_call, tensors, out = OpCall.of(request)
    if op_call.options.get("statistics") or unfused.first_step(op_call) or "unsummed" in op_call.further:
        return None
    problem, result = (op_call if out is None else op_call.with_options(out_dtype=out.dtype)).describe(tensors)
    theirs = PyTorch().default_precision(arrays[0].dtype, op_call.operation.precision_flag)
    if min(problem.input.itemsize, result.itemsize) == 1 or (theirs == "tf32" and not problem.allows_tf32):
        return None
    try:
        with torch.no_grad(), torch.autocast(arrays[0].device.type, enabled=False):
            value = _computed(op_call, problem, tensors, result.shape)
    except RuntimeError:
        # The fp32 copies may not fit in memory, and PyTorch refuses some empty operands.
        return None
    if out is None:
        out = value.new_empty_strided(result.shape, result.strides, dtype=getattr(torch, result.dtype))
    return out.copy_(value)

"""A convolution's statistics as PyTorch sees them: functions of its output."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tilewright.ops.describe import layouts
from tilewright.ops.op_call import OpCall


def _logical(op_call: OpCall, output: Any) -> Any:
    """As (N, K, pixels)."""
    output = layouts.from_layout(output, layout) if (layout := op_call.options["out_layout"]) else output
    return (output if output.dim() == op_call.operation.rank + 2 else output[None]).flatten(2)


def computed(op_call: OpCall, output: Any) -> tuple[Any, Any]:
    """The mean and the variance by PyTorch's own arithmetic, which any tracer or transform can follow."""
    axes = [0, 2] if op_call.options["statistics"] == "channel" else [2]
    return torch.var_mean(_logical(op_call, output).float(), axes, correction=0)[::-1]


class _Known(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Any, statistics: Sequence[Any]) -> tuple[Any, ...]:
        mean, variance = (each.clone() for each in statistics)
        context.save_for_backward(values, mean)
        return mean, variance

    @staticmethod
    def backward(context: Any, of_mean: Any, of_variance: Any) -> tuple[Any, ...]:
        values, mean = context.saved_tensors
        gradient = of_mean[..., None] + 2 * of_variance[..., None] * (values - mean[..., None])
        return (gradient * (mean.numel() / values.numel())).to(values.dtype), None


def attached(op_call: OpCall, output: Any, statistics: Sequence[Any]) -> tuple[Any, Any]:
    """The mean and the variance that a kernel has given, with their gradients."""
    return _Known.apply(_logical(op_call, output), statistics)

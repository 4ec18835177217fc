"""The gradients of each operation's two operands, as further operations of ours, and so to any order."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from tilewright.ops.backward import cropped, gradient_calls
from tilewright.ops.execute.dispatch import Perform
from tilewright.ops.op_call import OpCall
from tilewright.ops.operation import OpKind
from tilewright.ops.request import DEFAULTS

# Each works out one operand's gradient, if it is called.
Gradients = tuple[Callable[[], Any], Callable[[], Any]]


def _multiply(perform: Perform, op_call: OpCall, first: Any, second: Any) -> Any:
    return perform(op_call.request((first, second)))


def _of_convolution(perform: Perform, op_call: OpCall, first: Any, second: Any, gradient: Any) -> Gradients:
    calls, reached = gradient_calls(op_call, first.shape, second.shape, gradient.shape)
    tensors = first, second, cropped(gradient, reached)
    of_first, of_second = (partial(_multiply, perform, own, *pick(tensors)) for own, pick in calls)
    return of_first, of_second


def _of_matmul(perform: Perform, op_call: OpCall, a: Any, b: Any, gradient: Any) -> Gradients:
    multiply = partial(_multiply, perform, OpCall(op_call.operation, DEFAULTS, precision=op_call.precision))
    right, gradient = (b, gradient) if b.dim() > 1 else (b[:, None], gradient[..., None])
    left, gradient = (a, gradient) if a.dim() > 1 else (a[None], gradient[..., None, :])

    def of_b() -> Any:
        # One matrix for the whole batch gets one long sum, and a transposed one gets a transposed gradient.
        rows, sums = (left, gradient) if right.dim() > 2 else (left.flatten(0, -2), gradient.flatten(0, -2))
        product = multiply(rows.mT, sums) if right.is_contiguous() else multiply(sums.mT, rows).mT
        return product.sum_to_size(right.shape).reshape(b.shape)

    return lambda: multiply(gradient, right.mT).sum_to_size(left.shape).reshape(a.shape), of_b


def operand_gradients(perform: Perform, op_call: OpCall, first: Any, second: Any, gradient: Any) -> Gradients:
    """`gradient` is that of the bare sums. All three are logical, whatever layouts the call names."""
    formula = _of_matmul if op_call.operation.kind is OpKind.MATMUL else _of_convolution
    return formula(perform, op_call, first, second, gradient)

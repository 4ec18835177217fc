"""The gradients of each operation's two operands, as further operations of ours, and so to any order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilewright.ops.describe import epilogue, operation_for, window
from tilewright.ops.execute.dispatch import Perform
from tilewright.ops.op_call import OpCall
from tilewright.ops.operation import OpKind
from tilewright.ops.request import DEFAULTS

# Gradients are logical and have the operands' type, whatever the call asked of its own result.
_BARE = {name: DEFAULTS[name] for name in epilogue.OPTIONS}

# Each works out one operand's gradient, if it is called.
Gradients = tuple[Callable[[], Any], Callable[[], Any]]


class _Passes:
    """The forward pass and the two gradients of the convolution that has a call's window and precision."""

    def __init__(self, perform: Perform, op_call: OpCall) -> None:
        self._perform, self._op_call = perform, op_call
        self._options = DEFAULTS | op_call.options | _BARE

    def _run(self, kind: OpKind, first: Any, second: Any, size: Any = None) -> Any:
        operation = operation_for(kind, self._op_call.operation.rank)
        own = OpCall(operation, self._options | {"size": size}, precision=self._op_call.precision)
        return self._perform(own.request((first, second, None, None, None)))

    def fprop(self, input: Any, weight: Any) -> Callable[[], Any]:
        return partial(self._run, OpKind.FPROP, input, weight)

    def dgrad(self, input_size: Any, weight: Any, gradient: Any) -> Callable[[], Any]:
        return partial(self._run, OpKind.DGRAD, gradient, weight, input_size)

    def wgrad(self, input: Any, weight_size: Any, gradient: Any) -> Callable[[], Any]:
        return partial(self._run, OpKind.WGRAD, gradient, input, weight_size)


def _of_fprop(perform: Perform, op_call: OpCall, input: Any, weight: Any, gradient: Any) -> Gradients:
    passes = _Passes(perform, op_call)
    return passes.dgrad(input.shape, weight, gradient), passes.wgrad(input, weight.shape, gradient)


def _of_dgrad(perform: Perform, op_call: OpCall, grad_output: Any, weight: Any, gradient: Any) -> Gradients:
    passes = _Passes(perform, op_call)
    return passes.fprop(gradient, weight), passes.wgrad(gradient, weight.shape, grad_output)


def _of_wgrad(perform: Perform, op_call: OpCall, grad_output: Any, input: Any, gradient: Any) -> Gradients:
    passes = _Passes(perform, op_call)
    return passes.fprop(input, gradient), passes.dgrad(input.shape, gradient, grad_output)


def untransposed(op_call: OpCall, output_shape: Sequence[int]) -> tuple[OpCall, tuple[Any, ...]]:
    """The convolution whose input gradient is this transposed one, and the index of the outputs that it reaches."""
    size, options = output_shape[-op_call.operation.rank :], op_call.options
    padding, reached = window.untransposed(size, options["padding"], options["output_padding"])
    return op_call.with_options(padding=padding), (..., *(slice(each) for each in reached))


def _of_transposed(perform: Perform, op_call: OpCall, input: Any, weight: Any, gradient: Any) -> Gradients:
    op_call, reached = untransposed(op_call, gradient.shape)
    return _of_dgrad(perform, op_call, input, weight, gradient[reached])


def _of_matmul(perform: Perform, op_call: OpCall, a: Any, b: Any, gradient: Any) -> Gradients:
    bare = OpCall(op_call.operation, DEFAULTS, precision=op_call.precision)

    def multiply(first: Any, second: Any) -> Any:
        return perform(bare.request((first, second, None, None, None)))

    right, gradient = (b, gradient) if b.dim() > 1 else (b[:, None], gradient[..., None])
    left, gradient = (a, gradient) if a.dim() > 1 else (a[None], gradient[..., None, :])

    def of_b() -> Any:
        # One matrix for the whole batch gets one long sum, and a transposed one gets a transposed gradient.
        rows, sums = (left, gradient) if right.dim() > 2 else (left.flatten(0, -2), gradient.flatten(0, -2))
        product = multiply(rows.mT, sums) if right.is_contiguous() else multiply(sums.mT, rows).mT
        return product.sum_to_size(right.shape).reshape(b.shape)

    return lambda: multiply(gradient, right.mT).sum_to_size(left.shape).reshape(a.shape), of_b


_FORMULAS = {
    OpKind.FPROP: _of_fprop,
    OpKind.DGRAD: _of_dgrad,
    OpKind.WGRAD: _of_wgrad,
    OpKind.TRANSPOSED: _of_transposed,
    OpKind.MATMUL: _of_matmul,
}


def operand_gradients(perform: Perform, op_call: OpCall, first: Any, second: Any, gradient: Any) -> Gradients:
    """`gradient` is that of the bare sums. All three are logical, whatever layouts the call names."""
    return _FORMULAS[op_call.operation.kind](perform, op_call, first, second, gradient)

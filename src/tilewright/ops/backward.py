"""The calls that give the gradients of a convolution's two operands. Autograd, `enable` and the command share them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from tilewright.ops.describe import epilogue, operation_for, window
from tilewright.ops.op_call import OpCall
from tilewright.ops.operation import OpKind
from tilewright.ops.request import DEFAULTS
from tilewright.problem import Ints

# Gradients are logical and have the operands' type, whatever the call asked of its own result.
_BARE = {name: DEFAULTS[name] for name in (*epilogue.OPTIONS, "preactivation")}

# For each of an operation's two operands: the operation that gives its gradient, and what that one multiplies.
_FIRST, _SECOND, _GRADIENT = range(3)
_FORMULAS = {
    OpKind.FPROP: ((OpKind.DGRAD, _GRADIENT, _SECOND), (OpKind.WGRAD, _GRADIENT, _FIRST)),
    OpKind.DGRAD: ((OpKind.FPROP, _GRADIENT, _SECOND), (OpKind.WGRAD, _FIRST, _GRADIENT)),
    OpKind.WGRAD: ((OpKind.FPROP, _SECOND, _GRADIENT), (OpKind.DGRAD, _FIRST, _GRADIENT)),
}


class GradientCall(NamedTuple):
    """`pick` takes this call's two operands from the forward call's two and the gradient of its result."""

    op_call: OpCall
    pick: Callable[[Sequence[Any]], tuple[Any, ...]]


def gradient_calls(forward: OpCall, *shapes: Ints) -> tuple[list[GradientCall], Ints | None]:
    """From the shapes of the two operands and of the result: a call for each operand's gradient.

    A transposed convolution is the dgrad of a plain one, except that `output_padding` can add outputs that no tap
    reaches. So its gradient must first be `cropped` to the size that is returned beside the calls.
    """
    kind, rank, options = forward.operation.kind, forward.operation.rank, DEFAULTS | forward.options | _BARE
    reached = None
    if kind is OpKind.TRANSPOSED:
        size = shapes[_GRADIENT][-rank:]
        options["padding"], reached = window.untransposed(size, options["padding"], options["output_padding"])
        kind = OpKind.DGRAD
    calls = []
    for (own_kind, *operands), shape in zip(_FORMULAS[kind], shapes, strict=False):
        op_call = OpCall(operation_for(own_kind, rank), options | {"size": shape}, precision=forward.precision)
        calls.append(GradientCall(op_call, itemgetter(*operands)))
    return calls, reached


def cropped(gradient: Any, size: Ints | None) -> Any:
    return gradient if size is None else gradient[(..., *map(slice, size))]

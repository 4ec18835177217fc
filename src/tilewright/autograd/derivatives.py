"""Derivatives through `activation(alpha * sum + bias + beta * residual)`, backward and forward.

Nothing is kept but the operands, and the output where it shows the activation's slope. Any other activation's argument
is worked out again, so a call gives the same bits whether or not it is differentiated.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tilewright.autograd.activation import activate, name_and_parameters
from tilewright.autograd.products import operand_gradients
from tilewright.ops.describe import layouts
from tilewright.ops.execute.dispatch import Perform
from tilewright.ops.op_call import OpCall, Tensors

_aten = torch.ops.aten

# From a gradient, the output and the activation's parameters, to the gradient before the activation.
_FROM_OUTPUT: dict[str, Callable[..., Any]] = {
    "relu": lambda gradient, y: _aten.threshold_backward(gradient, y, 0),
    "relu6": lambda gradient, y: _aten.hardtanh_backward(gradient, y, 0, 6),
    "leaky_relu": lambda gradient, y, slope=0.01: _aten.leaky_relu_backward(gradient, y, slope, True),
    "sigmoid": _aten.sigmoid_backward,
    "tanh": _aten.tanh_backward,
}


def _shows_its_slope(activation: Any) -> bool:
    name, parameters = name_and_parameters(activation)
    return isinstance(name, str) and name in _FROM_OUTPUT and all(parameter >= 0 for parameter in parameters)


def save(context: Any, op_call: OpCall, tensors: Tensors, output: Any) -> list[Any]:
    """Gives the tensors that `Derivatives` will need."""
    first, second, bias, alpha, residual = tensors
    context.op_call, context.is_contiguous = op_call, output.is_contiguous()
    context.shapes = [each if each is None else (each.shape, each.dtype) for each in (bias, residual, output)]
    if _shows_its_slope(op_call.activation):
        return [first, second, None, alpha, None, output]
    return [*tensors, None] if op_call.activation else [first, second, None, alpha, None, None]


class Derivatives:
    """One saved call's derivatives. They are further calls of ours, which `perform` makes."""

    def __init__(self, context: Any, perform: Perform) -> None:
        self._perform = perform
        *self._tensors, self._output = context.saved_tensors
        self._op_call: OpCall = context.op_call
        (self._bias, self._residual, self._result), self._is_contiguous = context.shapes, context.is_contiguous
        self._first, self._second, _, self._alpha, _ = self._tensors
        self._in_layout, self._out_layout = map(self._op_call.options.get, ("in_layout", "out_layout"))
        self._plain = OpCall(self._op_call.operation, self._op_call.options, precision=self._op_call.precision)

    def _logical_first(self) -> Any:
        if not self._in_layout:
            return self._first
        return layouts.from_layout(self._first, self._in_layout, self._problem().input.shape[1])

    def _logical(self, output: Any) -> Any:
        return layouts.from_layout(output, self._out_layout, self._problem().filters) if self._out_layout else output

    def _stored(self, output: Any) -> Any:
        return layouts.to_layout(output, self._out_layout) if self._out_layout else output

    def _problem(self) -> Any:
        return self._plain.describe((self._first, self._second))[0]

    def _sums(self, first: Any, second: Any) -> Any:
        op_call = self._plain.with_options(out_dtype=torch.float32)
        return self._logical(self._perform(op_call.request((first, second))))

    def _each_filter(self, term: Any) -> Any:
        """Shaped to broadcast against a logical output. A product with a vector has no dimension for the filters."""
        return term.reshape(-1, *[1] * self._op_call.operation.rank) if term.numel() > 1 else term.reshape(())

    def _by_filter(self, values: Any, shape: Any, dtype: Any) -> Any:
        """The sums for a term of this shape."""
        values = values[None]
        kept = values.dim() - 1 - self._op_call.operation.rank if shape.numel() != 1 else None
        wide = torch.promote_types(values.dtype, dtype)
        return values.sum([axis for axis in range(values.dim()) if axis != kept], dtype=wide).reshape(shape).to(dtype)

    def _scaled(self, values: Any) -> Any:
        if self._alpha is not None:
            return values * self._each_filter(self._alpha)
        return values if self._op_call.alpha == 1 else values * self._op_call.alpha

    def _times_slope(self, values: Any) -> Any:
        """`values` lie as the output does."""
        if (activation := self._op_call.activation) is None:
            return values
        if self._output is not None:
            name, parameters = name_and_parameters(activation)
            return _FROM_OUTPUT[name](values, self._output, *parameters)
        argument = self._perform(self._op_call._replace(activation=None).request(self._tensors))
        return torch.func.vjp(partial(activate, activation), argument)[1](values)[0]

    def _laid_out(self, gradient: Any) -> Any:
        """As the output was. The gradient of a plain sum is one broadcast value, which the fast kernels do not read."""
        channels = -1 - self._op_call.operation.rank
        if self._is_contiguous:
            return gradient.contiguous()
        return gradient.movedim(channels, -1).contiguous().movedim(-1, channels)

    def backward(self, gradient: Any, needed: Tensors) -> list[Any]:
        """The gradients of the five tensors, for those that need one."""
        gradient = self._logical(self._times_slope(gradient))
        of_sums = self._laid_out(self._scaled(gradient).to(self._first.dtype)) if any(needed[:2]) else gradient
        of_first, of_second = operand_gradients(
            self._perform, self._plain, self._logical_first(), self._second, of_sums
        )
        alpha, beta = self._alpha, self._op_call.beta
        each: list[Callable[[], Any]] = [
            (lambda: layouts.to_layout(of_first(), self._in_layout)) if self._in_layout else of_first,
            lambda: of_second().to(self._second.dtype),
            lambda: self._by_filter(gradient, *self._bias),
            lambda: self._by_filter(gradient * self._sums(self._first, self._second), alpha.shape, alpha.dtype),
            lambda: self._stored(gradient if beta == 1 else gradient * beta).sum_to_size(self._residual[0]),
        ]
        return [find() if wanted else None for find, wanted in zip(each, needed, strict=True)]

    def forward(self, tangents: Tensors) -> Any:
        """The output's tangent, from those of the five tensors."""
        first, second, bias, alpha, residual = tangents
        shape, dtype = self._result
        total = self._logical(self._first.new_zeros(shape, dtype=torch.float32))
        for pair in ((first, self._second), (self._first, second)):
            total = total if any(each is None for each in pair) else total + self._scaled(self._sums(*pair))
        if alpha is not None:
            total = total + self._each_filter(alpha) * self._sums(self._first, self._second)
        if bias is not None:
            total = total + self._each_filter(bias)
        if residual is not None and self._op_call.beta:
            total = total + self._op_call.beta * self._logical(residual.expand(shape))
        return self._times_slope(self._stored(total).to(dtype))

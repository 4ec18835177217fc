"""Norms as `torch.ops.tilewright.norm` and `norm_backward`, with their derivatives.

Each returns the results that `describe_norm` lists. `options` has a `NormOptions`, as JSON.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tilewright.autograd import front, operators
from tilewright.autograd.activation import activate
from tilewright.ops import options_text
from tilewright.ops.describe.norm import NormOptions, describe_norm
from tilewright.ops.execute.norm_call import execute_norm, numbers_named
from tilewright.problem import activations
from tilewright.problem.derivative import derivative
from tilewright.problem.norm import Norm
from tilewright.runtime import dlpack

_TERMS = "Tensor? weight, Tensor? bias, Tensor? residual"
_LAST = "str options, Tensor? moments=None"
_RUNNING = "Tensor? running_mean, Tensor? running_variance"
operators.library.define(f"norm(Tensor input, {_TERMS}, {_RUNNING}, float eps, float? momentum, {_LAST}) -> Tensor[]")
operators.library.define(
    f"norm_backward(Tensor input, {_TERMS}, Tensor mean, Tensor rstd, Tensor gradient, {_LAST}) -> Tensor[]"
)

NORM, NORM_BACKWARD = torch.ops.tilewright.norm.default, torch.ops.tilewright.norm_backward.default
ARGUMENT_NAMES = {each: [argument.name for argument in each._schema.arguments] for each in (NORM, NORM_BACKWARD)}

_NUMBERS = "eps", "momentum"


def as_text(options: NormOptions) -> str:
    return operators.as_text(NormOptions._fields, options)


def options_from(text: str) -> NormOptions:
    options = options_text.from_text(text)
    return NormOptions(**{name: options[name] for name in NormOptions._fields if name in options})


def read(operator: Any, arguments: Sequence[Any]) -> tuple[NormOptions, dict[str, float], dict[str, Any]]:
    """The options, and the numbers and tensors that are not None."""
    given = {name: each for name, each in zip(ARGUMENT_NAMES[operator], arguments, strict=False) if each is not None}
    options = options_from(given.pop("options"))
    numbers = {name: given.pop(name) for name in _NUMBERS if name in given}
    return options, numbers, given


def described(operator: Any, arguments: Sequence[Any]) -> Norm:
    """The tensors need no memory."""
    options, numbers, given = read(operator, arguments)
    kind = dlpack.with_kind("input", given["input"])[1]
    tensors = {name: kind.describe(name, kind.outline(each)) for name, each in given.items()}
    return describe_norm(options, numbers_named(*numbers) | tensors)


def _compute(operator: Any, *arguments: Any) -> list[Any]:
    operators.check_no_tangents("norm")
    return execute_norm(*read(operator, arguments))


def _fake(operator: Any, *arguments: Any) -> list[Any]:
    new, results = arguments[0].new_empty_strided, described(operator, arguments).results
    return [new(each.shape, each.strides, dtype=getattr(torch, each.dtype)) for each in results]


def _by_formula(options: NormOptions, eps: float, input: Any, weight: Any, bias: Any, residual: Any) -> Any:
    """The output by PyTorch's own arithmetic, which any transform can follow."""
    grouped, each_channel = input.float().unflatten(1, (options.groups, -1)), (-1, *[1] * (input.dim() - 2))
    shared = [0] if options.across_samples else []
    variance, mean = torch.var_mean(grouped, [*shared, *range(2, grouped.dim())], correction=0, keepdim=True)
    value = ((grouped - mean) * torch.rsqrt(variance + eps)).flatten(1, 2)
    value = value if weight is None else value * weight.reshape(each_channel)
    value = value if bias is None else value + bias.reshape(each_channel)
    value = value if residual is None else value + residual
    value = activate(options.activation, value) if options.activation else value
    return value.to(getattr(torch, options.out_dtype) if options.out_dtype else input.dtype)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
    ctx.options, numbers, _ = read(NORM, inputs)
    ctx.eps = numbers["eps"]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:3], inputs[3] if ctx.options.activation else None, *output[1:3])


def _differentiable_gradients(context: Any, tensors: Sequence[Any], gradient: Any) -> list[Any]:
    present = {index: each for index, each in enumerate(tensors) if each is not None}

    def output(given: dict[int, Any]) -> Any:
        return _by_formula(context.options, context.eps, *map(given.get, range(len(tensors))))

    return [*map(torch.func.vjp(output, present)[1](gradient)[0].get, range(len(tensors)))]


def backward_options(options: NormOptions) -> NormOptions:
    slope = derivative(forward) if (forward := activations.resolved(options.activation)) else None
    return options._replace(activation=slope, out_dtype=None)


def _backward(context: Any, gradients: Sequence[Any]) -> tuple[Any, ...]:
    (*tensors, mean, rstd), gradient = context.saved_tensors, gradients[0]
    if gradient is None:
        return (None,) * len(context.needs_input_grad)
    if torch.is_grad_enabled() or 0 in gradient.shape:
        found = _differentiable_gradients(context, tensors, gradient)
    else:
        found = NORM_BACKWARD(*tensors, mean, rstd, gradient, as_text(backward_options(context.options)))
    found = [*found[:3], found[3] if tensors[3] is not None else gradient]
    return tuple(
        found[index] if needed and index < 4 else None for index, needed in enumerate(context.needs_input_grad)
    )


def through_pytorch(options: NormOptions, eps: float, tensors: Sequence[Any]) -> Any:
    """The output of a call that PyTorch must see. The tensors are the input, the weight, the bias and the residual."""
    arguments = *tensors, None, None, eps, None, as_text(options)
    if not front.is_transformed():
        return NORM(*arguments)[0]
    if not torch.compiler.is_dynamo_compiling():
        described(NORM, arguments)
    return _by_formula(options, eps, *tensors)


for _operator in ARGUMENT_NAMES:
    operators.library.impl(_operator, partial(_compute, _operator), "CompositeExplicitAutograd")
    torch.library.register_fake(_operator, partial(_fake, _operator), lib=operators.library)
torch.library.register_autograd(NORM, _backward, setup_context=_save, lib=operators.library)

"""Takes a call the quickest way that still lets PyTorch see it: as an operator, as an autograd function, or plainly."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tilewright.ops import call, public
from tilewright.ops.autograd import derivatives, operators
from tilewright.ops.autograd.recipe import Recipe, Tensors
from tilewright.ops.request import Structure

_HALVES = torch.float16, torch.bfloat16


class _Differentiated(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, recipe: Recipe, *tensors: Any) -> Any:
        output = call.execute(*recipe.request(tensors))
        context.save_for_backward(*derivatives.save(context, recipe, tensors, output))
        return output

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        return None, *derivatives.Derivatives(context).backward(gradient, context.needs_input_grad[1:])


class _Transformed(torch.autograd.Function):
    """The same in the form that `torch.func` needs, which is slower to call."""

    backward = _Differentiated.backward

    @staticmethod
    def forward(recipe: Recipe, *tensors: Any) -> Any:
        return call.execute(*recipe.request(tensors))

    @staticmethod
    def setup_context(context: Any, inputs: Tensors, output: Any) -> None:
        saved = derivatives.save(context, inputs[0], inputs[1:], output)
        context.save_for_backward(*saved)
        context.save_for_forward(*saved)

    @staticmethod
    def jvp(context: Any, _: None, *tangents: Any) -> Any:
        return derivatives.Derivatives(context).forward(tangents)

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], recipe: Recipe, *tensors: Any) -> tuple[Any, int]:
        def one(index: int) -> Any:
            own = [
                each if axis is None else each.select(axis, index) for each, axis in zip(tensors, axes[1:], strict=True)
            ]
            return public.perform(recipe.request(own))

        return torch.stack([one(index) for index in range(info.batch_size)]), 0


def _is_traced(tensors: Tensors) -> bool:
    """Whether PyTorch needs to see an operator, since it records the call, or the tensors may have no memory."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    return not {torch.Tensor, torch.nn.Parameter}.issuperset(map(type, tensors))


def _is_transformed() -> bool:
    """By `torch.func`, or by forward-mode differentiation."""
    return bool(torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0)


def _autocast(tensors: Tensors) -> Tensors:
    """The operands take autocast's type. The other terms may stay in fp32, in which they are added."""
    device = tensors[0].device.type
    if not torch.is_autocast_enabled(device):
        return tensors
    dtype, eligible = torch.get_autocast_dtype(device), [(*_HALVES, torch.float32)] * 2 + [_HALVES] * 3
    return [
        each.to(dtype) if each is not None and each.dtype in types else each
        for each, types in zip(tensors, eligible, strict=True)
    ]


def _check_differentiable(name: str, tensor: Any) -> None:
    if tensor.itemsize == 1:
        raise NotImplementedError(f"a gradient is needed, but there is none where {name} is {tensor.dtype}")


def perform(structure: Structure, numbers: Sequence[float], arrays: Tensors, precision: str | None) -> Any:
    operation, names, kinds, activation, *options = structure
    given = dict(zip(names, arrays, strict=True))
    scales = {kind[0]: each for kind, each in zip(kinds, numbers, strict=True)}
    recipe = Recipe(
        operation, dict(zip(operation.options, options, strict=True)), activation, precision=precision, **scales
    )
    tensors: Tensors = [given.get(name) for name in (*operation.names, "bias", "alpha", "residual")]
    traced, transformed = _is_traced(arrays), not torch.compiler.is_dynamo_compiling() and _is_transformed()
    needs_gradient = torch.is_grad_enabled() and any(array.requires_grad for array in arrays)

    if (out := given.get("out")) is not None:
        if needs_gradient or transformed:
            raise NotImplementedError("a gradient may be needed, but there is none through out=: use torch.no_grad()")
        if not traced:
            return call.execute(structure, numbers, arrays, precision)
        return out.copy_(operators.run(recipe.with_options(out_dtype=out.dtype), tensors))

    tensors = _autocast(tensors)
    if needs_gradient:
        _check_differentiable(operation.names[0], tensors[0])
    if transformed:
        output = _Transformed.apply(recipe, *tensors)
    elif traced:
        output = operators.run(recipe, tensors)
    else:
        output = _Differentiated.apply(recipe, *tensors) if needs_gradient else call.execute(*recipe.request(tensors))
    if needs_gradient:
        _check_differentiable("the output", output)
    return output

"""The gradients of each operation's two operands, as further operations of ours, and so to any order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilewright.ops import conv, gradients, window
from tilewright.ops.autograd.recipe import Recipe
from tilewright.ops.matmul import matmul

# Each works out one operand's gradient, if it is called.
Gradients = tuple[Callable[[], Any], Callable[[], Any]]


def _trio(recipe: Recipe) -> list[Callable[..., Any]]:
    """The convolution with a recipe's window, its input gradient and its weight gradient."""
    name = f"conv{recipe.operation.rank}d"
    functions = getattr(conv, name), getattr(gradients, f"{name}_input"), getattr(gradients, f"{name}_weight")
    options = {key: value for key, value in recipe.options.items() if key in window.OPTIONS}
    return [partial(function, precision=recipe.precision, **options) for function in functions]


def _of_convolution(recipe: Recipe, input: Any, weight: Any, gradient: Any) -> Gradients:
    _, to_input, to_weight = _trio(recipe)
    return partial(to_input, input.shape, weight, gradient), partial(to_weight, input, weight.shape, gradient)


def _of_input_gradient(recipe: Recipe, grad_output: Any, weight: Any, gradient: Any) -> Gradients:
    convolve, _, to_weight = _trio(recipe)
    return partial(convolve, gradient, weight), partial(to_weight, gradient, weight.shape, grad_output)


def _of_weight_gradient(recipe: Recipe, grad_output: Any, input: Any, gradient: Any) -> Gradients:
    convolve, to_input, _ = _trio(recipe)
    return partial(convolve, input, gradient), partial(to_input, input.shape, gradient, grad_output)


def untransposed(recipe: Recipe, output_shape: Sequence[int]) -> tuple[Recipe, tuple[Any, ...]]:
    """The convolution whose input gradient is this transposed one, and the index of the outputs that it reaches."""
    size, options = output_shape[-recipe.operation.rank :], recipe.options
    padding, reached = window.untransposed(size, options["padding"], options["output_padding"])
    return recipe.with_options(padding=padding), (..., *(slice(each) for each in reached))


def _of_transposed(recipe: Recipe, input: Any, weight: Any, gradient: Any) -> Gradients:
    recipe, reached = untransposed(recipe, gradient.shape)
    return _of_input_gradient(recipe, input, weight, gradient[reached])


def _of_matmul(recipe: Recipe, a: Any, b: Any, gradient: Any) -> Gradients:
    multiply = partial(matmul, precision=recipe.precision)
    right, gradient = (b, gradient) if b.dim() > 1 else (b[:, None], gradient[..., None])
    left, gradient = (a, gradient) if a.dim() > 1 else (a[None], gradient[..., None, :])

    def of_b() -> Any:
        # One matrix for the whole batch gets one long sum, and a transposed one gets a transposed gradient.
        rows, sums = (left, gradient) if right.dim() > 2 else (left.flatten(0, -2), gradient.flatten(0, -2))
        product = multiply(rows.mT, sums) if right.is_contiguous() else multiply(sums.mT, rows).mT
        return product.sum_to_size(right.shape).reshape(b.shape)

    return lambda: multiply(gradient, right.mT).sum_to_size(left.shape).reshape(a.shape), of_b


_FORMULAS = {
    "conv": _of_convolution,
    "conv_input": _of_input_gradient,
    "conv_weight": _of_weight_gradient,
    "conv_transpose": _of_transposed,
    "matmul": _of_matmul,
}


def operand_gradients(recipe: Recipe, first: Any, second: Any, gradient: Any) -> Gradients:
    """`gradient` is that of the bare sums. All three are logical, whatever layouts the recipe names."""
    operation = recipe.operation
    return _FORMULAS[operation.name.replace(f"{operation.rank}d", "")](recipe, first, second, gradient)

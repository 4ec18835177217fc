"""A call's arguments, sorted into those that a plan depends on and those that change from call to call.

This is on the path of every call, so it builds plain tuples: a record would take a microsecond.
"""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from tilewright.ops.operation import Operation
from tilewright.problem import activations
from tilewright.problem.activations import TERMS

# Asking `Real` is slow, so the usual type comes first.
_NUMBER: Any = (float, Real)

# The defaults of the options that PyTorch's own convolutions do not have.
DEFAULTS = {
    "padding_mode": "zeros",
    "out_dtype": None,
    "in_layout": None,
    "out_layout": None,
    "accumulate": "fp32",
    "in_activation": None,
    "preactivation": False,
    "shuffle": 1,
    "statistics": None,
    "winograd": False,
}

# The arrays that few calls have. Only the backend gives a norm's, or a `shift`, which is added to sums before alpha.
# `unsummed` is the weight of a layer with `upsample`, which runs as a transposed one.
FURTHER = "shift", *TERMS, "in_scale", "in_shift", "norm_mean", "norm_rstd", "norm_weight", "norm_bias", "unsummed"

# The operation; the names of the arrays; the names and types of the numbers; and the activation with all other options.
Structure = tuple[Any, ...]

# The structure, the numbers, the arrays in the order of `Problem.operands`, and the precision.
Request = tuple[Structure, tuple[float, ...], Sequence[Any], str | None]


def hashable(sizes: Any) -> Any:
    return tuple(map(hashable, sizes)) if isinstance(sizes, list) else sizes


def hashable_activation(activation: Any) -> Any:
    return activations.traced(activation) if callable(activation) else hashable(activation)


def _named_terms(activation: Any, terms: list[Any]) -> Any:
    """An activation with parameters, or several in turn, with names in the place of arrays. Those go into `terms`."""
    if isinstance(activation, tuple | list):
        return tuple([_named_terms(each, terms) for each in activation])
    if isinstance(activation, _NUMBER) or not hasattr(activation, "shape"):
        return activation
    if len(terms) == len(TERMS):
        raise ValueError(f"activation takes at most {len(TERMS)} arrays")
    terms.append(activation)
    return TERMS[len(terms) - 1]


def _has_function(activation: Any) -> bool:
    return any(map(_has_function, activation)) if isinstance(activation, tuple) else callable(activation)


def _number(name: str, value: Any) -> tuple[tuple[str, str], float]:
    if not isinstance(value, _NUMBER):
        raise TypeError(f"{name} must be a number, not {value!r}")
    # The default of 1.0 must pass for an integer, and so may the 0.0 that turns a residual off.
    if value in (0, 1) or (isinstance(value, Integral) and abs(int(value)) < 2**31):
        return (name, "int32"), int(value)
    return (name, "float32"), float(value)


def request(
    operation: Operation,
    arrays: list[Any],
    bias: Any,
    alpha: Any,
    residual: Any,
    beta: Any,
    activation: Any,
    out: Any,
    options: tuple[Any, ...],
    precision: str | None,
    further: Sequence[tuple[str, Any]] = (),
) -> Request:
    """`further` has other arrays, or None, by name. They come in the order of `FURTHER`."""
    names: tuple[str, ...] = operation.names
    scales = []
    if bias is not None:
        names += ("bias",)
        arrays.append(bias)
    if not isinstance(alpha, _NUMBER):
        names += ("alpha",)
        arrays.append(alpha)
    elif alpha != 1:
        scales.append(_number("alpha", alpha))
    if residual is not None:
        names += ("residual",)
        arrays.append(residual)
        scales.append(_number("beta", beta))
    elif type(beta) is not float:
        _number("beta", beta)
    if type(activation) is tuple or type(activation) is list:
        terms: list[Any] = []
        activation = _named_terms(activation, terms)
        activation = activations.named(activation) if _has_function(activation) else activation
        further = [*zip(TERMS, terms, strict=False), *further]
    for name, array in further:
        if array is not None:
            names += (name,)
            arrays.append(array)
    if out is not None:
        names += ("out",)
        arrays.append(out)
    if callable(activation):
        # Traced anew at each call: a function's closure may have changed, and a new lambda may be the same function.
        activation = activations.traced(activation)
    kinds, numbers = zip(*scales, strict=True) if scales else ((), ())
    return (operation, names, kinds, activation, *options), numbers, arrays, precision

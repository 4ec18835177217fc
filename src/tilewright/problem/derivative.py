"""An activation's derivative, by the chain rule over its steps. It is traced like one, and so runs in a kernel too."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from tilewright.problem.activations import Activation, traced_derivative

_LOG_2 = math.log(2)

# From the gradient g of a step's result y, and its arguments, to each argument's gradient, or None. A choice passes
# the gradient on or drops it, with no product, so an Inf that it drops makes no NaN. A tie goes to the second argument:
# as in PyTorch, ReLU then has no slope at 0.
_RULES: dict[str, Callable[..., Sequence[Any]]] = {
    "add": lambda g, y, a, b: (g, g),
    "subtract": lambda g, y, a, b: (g, -g),
    "multiply": lambda g, y, a, b: (g * b, g * a),
    "divide": lambda g, y, a, b: (g / b, -g * y / b),
    "negative": lambda g, y, a: (-g,),
    "absolute": lambda g, y, a: (np.where(a < 0, -g, g),),
    "maximum": lambda g, y, a, b: (np.where(a <= b, 0, g), np.where(a <= b, g, 0)),
    "minimum": lambda g, y, a, b: (np.where(a >= b, 0, g), np.where(a >= b, g, 0)),
    "where": lambda g, y, condition, a, b: (None, np.where(condition, g, 0), np.where(condition, 0, g)),
    # Where an exponential has overflowed, the step after it has often made g zero.
    "exp": lambda g, y, a: (np.where(g == 0, 0, g * y),),
    "exp2": lambda g, y, a: (np.where(g == 0, 0, g * y * _LOG_2),),
    "expm1": lambda g, y, a: (np.where(g == 0, 0, g * (y + 1)),),
    "log": lambda g, y, a: (g / a,),
    "log2": lambda g, y, a: (g / (a * _LOG_2),),
    "log1p": lambda g, y, a: (g / (1 + a),),
    "sqrt": lambda g, y, a: (g / (2 * y),),
    "tanh": lambda g, y, a: (g * (1 - y * y),),
    "sin": lambda g, y, a: (g * np.cos(a),),
    "cos": lambda g, y, a: (-g * np.sin(a),),
}


@lru_cache(maxsize=256)
def derivative(activation: Activation) -> Activation:
    def backward(x: Any, gradient: Any) -> Any:
        values = activation.every_step(x, lambda name: getattr(np, name), x.constant)
        gradients = {activation.result: gradient}
        for step, (name, *arguments) in reversed([*enumerate(activation.steps, 1)]):
            if step in gradients and name in _RULES:
                shares = _RULES[name](gradients[step], values[step], *(values[each] for each in arguments))
                for argument, share in zip(arguments, shares, strict=True):
                    if share is not None:
                        gradients[argument] = gradients[argument] + share if argument in gradients else share
        return gradients.get(0, 0.0)

    return traced_derivative(backward)

"""An activation by PyTorch's own arithmetic, which it can differentiate or trace."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from tilewright.problem import activations
from tilewright.problem.activations import CHANNEL_NORMS, REDUCTIONS, Activation


def name_and_parameters(activation: Any) -> tuple[Any, list[Any]]:
    name, *parameters = activation if isinstance(activation, tuple | list) else (activation,)
    return name, parameters


def _function_named(shape: Any, name: str) -> Callable[..., Any]:
    function = getattr(torch, "round" if name == "rint" else name)
    return (lambda value: function(value.expand(shape), -1, keepdim=True)) if name in REDUCTIONS else function


@torch.compiler.assume_constant_result
def _steps(activation: Any) -> tuple[Any, int]:
    found = activations.resolved(activation)
    assert found
    return found.steps, found.result


def activate(activation: Any, value: Any, terms: Mapping[str, Any] = {}) -> Any:
    """For an activation with `terms`, or one that sums, the channels come last."""
    name, parameters = name_and_parameters(activation)
    if name == "gelu_tanh":
        return F.gelu(value, approximate="tanh")
    if isinstance(name, str) and hasattr(F, name) and name not in CHANNEL_NORMS and not terms:
        return getattr(F, name)(value, *parameters)
    steps = Activation(*_steps(activation))
    return steps.follow(value, partial(_function_named, value.shape), partial(value.new_full, ()), terms=terms)


def sums_channels(activation: Any) -> bool:
    if isinstance(activation, tuple | list):
        return any(sums_channels(each) for each in activation)
    if isinstance(activation, Activation):
        return any(name in REDUCTIONS for name, *_ in activation.steps)
    return isinstance(activation, str) and activation in CHANNEL_NORMS

"""Finds an activation in a graph. Inductor has broken those up, so it is any run of arithmetic on one value."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from tilewright import activations
from tilewright.activations import Activation
from tilewright.torch.nodes import CONVERT, readers, value

_aten = torch.ops.aten


def _erf(x: Any) -> Any:
    size = 1 - 2 * activations.normal_tail(x * math.sqrt(2))
    return np.where(x < 0, -size, size)


# As Inductor spells it. Our own takes half the steps.
_GELU = activations.traced(lambda x: x * 0.5 * (_erf(x * math.sqrt(0.5)) + 1))

_SAME_NAMES = "exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "tanh", "sin", "cos", "abs", "maximum", "minimum"
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(_aten, name): getattr(np, name) for name in (*_SAME_NAMES, "where")},
    **{getattr(_aten, name): getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge")},
    **{getattr(_aten, name): activations.NAMED[name] for name in ("relu", "sigmoid")},
    _aten.div: operator.truediv,
    _aten.clamp_min: np.maximum,
    _aten.clamp_max: np.minimum,
    _aten.erf: _erf,
    CONVERT.overloadpacket: lambda x, dtype: x,
}


def _function(node: Node) -> Callable[..., Any] | None:
    """Integers would need their own rounding, and keywords change what an operation means."""
    function = _FUNCTIONS.get(getattr(node.target, "overloadpacket", None))
    if function is None or node.kwargs:
        return None
    dtype = value(node).dtype
    exact = dtype in (torch.float16, torch.bfloat16, torch.float32) or (dtype == torch.bool and node.target != CONVERT)
    return function if exact else None


def _traced(start: Node, nodes: list[Node]) -> Activation | None:
    def activation(argument: Any) -> Any:
        values = {start: argument}
        for node in nodes:
            values[node] = _FUNCTIONS[node.target.overloadpacket](*torch.fx.map_arg(node.args, values.__getitem__))
        return values[nodes[-1]]

    try:
        found = activations.traced(activation)
    except TypeError:
        return None
    return activations.named("gelu") if found == _GELU else found


def activations_from(start: Node) -> Iterator[tuple[Node, Activation]]:
    """Each node that is a function of `start` alone, and through which all of `start`'s uses go."""
    nodes: list[Node] = []
    waiting = set(readers(start))
    while waiting:
        node = min(waiting)
        if not _function(node) or not {start, *nodes}.issuperset(node.all_input_nodes):
            return
        nodes.append(node)
        waiting.remove(node)
        if not waiting and (activation := _traced(start, nodes)):
            yield node, activation
        waiting.update(readers(node))

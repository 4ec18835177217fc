"""Finds an activation in a graph. Inductor has broken those up, so it is any run of arithmetic on one value."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from tilewright.problem import activations
from tilewright.problem.activations import Activation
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


_COMPARISONS = _aten.lt, _aten.le, _aten.gt, _aten.ge

# Ours are good to 1e-6 absolutely, which near their zeros is less than fp32 promises.
_ROUGH = _aten.erf, _aten.sin, _aten.cos, _aten.log, _aten.log2


def _is_fp32_arithmetic(node: Node, dtype: Any) -> bool:
    """Whether the epilogue computes the same as this node, but for rounding to the layer's own `dtype`.

    Masks add as a logical or, other types have their own rounding, and keywords change what an operation means.
    """
    packet = getattr(node.target, "overloadpacket", None)
    if packet not in _FUNCTIONS or node.kwargs:
        return False
    return packet in _COMPARISONS or value(node).dtype in (dtype, torch.float32)


def _traced(start: Node, nodes: list[Node], dtype: Any) -> Activation | None:
    def activation(argument: Any) -> Any:
        values = {start: argument}
        for node in nodes:
            values[node] = _FUNCTIONS[node.target.overloadpacket](*torch.fx.map_arg(node.args, values.__getitem__))
        return values[nodes[-1]]

    try:
        found = activations.traced(activation)
    except TypeError:
        return None
    if found == _GELU:
        return activations.named("gelu")
    is_rough = any(node.target.overloadpacket in _ROUGH for node in nodes)
    return None if is_rough and dtype == torch.float32 else found


def activations_from(start: Node, dtype: Any) -> Iterator[tuple[Node, Activation]]:
    """Each node that is a function of `start` alone, and through which all of `start`'s uses go.

    `dtype` is that of the layer's result.
    """
    nodes: list[Node] = []
    waiting = set(readers(start))
    while waiting:
        node = min(waiting)
        if not _is_fp32_arithmetic(node, dtype) or not {start, *nodes}.issuperset(node.all_input_nodes):
            return
        nodes.append(node)
        waiting.remove(node)
        if not waiting and (activation := _traced(start, nodes, dtype)):
            yield node, activation
        waiting.update(readers(node))

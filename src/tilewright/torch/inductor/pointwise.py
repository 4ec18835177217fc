"""Finds an activation in a graph. Inductor has broken those up, so it is any run of arithmetic on one value."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from tilewright.problem import activations
from tilewright.problem.activations import Activation
from tilewright.torch.nodes import CONVERT, readers, same, value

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
    _aten.reciprocal: lambda x: 1 / x,
    _aten.bitwise_and: operator.and_,
    _aten.bitwise_or: operator.or_,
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
    if packet in (_aten.bitwise_and, _aten.bitwise_or):
        return bool(value(node).dtype == torch.bool)
    return packet in _COMPARISONS or value(node).dtype in (dtype, torch.float32)


def _followed(values: dict[Node, Any], nodes: Sequence[Node]) -> Any:
    """The last node's value, from those that the nodes start with."""
    for node in nodes:
        values[node] = _FUNCTIONS[node.target.overloadpacket](*torch.fx.map_arg(node.args, values.__getitem__))
    return values[nodes[-1]]


def _is_too_rough(nodes: Sequence[Node], dtype: Any) -> bool:
    return dtype == torch.float32 and any(node.target.overloadpacket in _ROUGH for node in nodes)


def _traced(start: Node, nodes: list[Node], dtype: Any) -> Activation | None:
    try:
        found = activations.traced(lambda argument: _followed({start: argument}, nodes))
    except TypeError:
        return None
    return activations.named("gelu") if found == _GELU else None if _is_too_rough(nodes, dtype) else found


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


def _is_constant(node: Node) -> bool:
    return (
        node.target == _aten.full.default and isinstance(node.args[1], int | float) and value(node).is_floating_point()
    )


def _functions_of(start: Node, dtype: Any) -> set[Node]:
    """The nodes that are arithmetic on `start` alone, and that node itself."""
    found, waiting = {start}, set(start.users)
    while waiting:
        waiting.remove(node := min(waiting))
        if _is_fp32_arithmetic(node, dtype) and all(
            each in found or _is_constant(each) for each in node.all_input_nodes
        ):
            found.add(node)
            waiting.update(node.users)
    return found


def _cut(end: Node, own: set[Node], dtype: Any) -> tuple[Node, list[Node]] | None:
    """The one other tensor from which, with its `own` nodes, `end` is worked out, and the nodes on the way.

    It goes back from `end` for as long as that takes in more of those nodes, and nothing else reads what it passes.
    """
    found, nodes, others, has_more = None, list[Node](), {end}, False
    while others and _is_fp32_arithmetic(node := max(others), dtype) and (node is end or set(node.users) <= set(nodes)):
        nodes.append(node)
        has_more |= not own.isdisjoint(node.all_input_nodes)
        others = others - {node} | {each for each in node.all_input_nodes if each not in own and not _is_constant(each)}
        if has_more and len(others) == 1:
            found, has_more = (max(others), nodes.copy()), False
    return found


def derivative_at(end: Node, start: Node, dtype: Any) -> tuple[Node, Activation] | None:
    """If `end` is arithmetic on `start` and one other tensor of its shape, that tensor and that function.

    It is then the gradient before an activation whose argument is `start`, and the other is the gradient after it.
    """
    if not (found := _cut(end, own := _functions_of(start, dtype), dtype)):
        return None
    gradient, nodes = found
    for node in sorted(own - {start}, reverse=True):
        if any(user in nodes for user in node.users):
            nodes.append(node)
    nodes.sort()
    example = gradient.meta.get("val")
    fits = isinstance(example, torch.Tensor) and example.dtype in (dtype, torch.float32)
    if not fits or not same(value(gradient).shape, value(start).shape) or _is_too_rough(nodes, dtype):
        return None
    constants = {each: each.args[1] for node in nodes for each in node.all_input_nodes if _is_constant(each)}
    try:
        return gradient, activations.traced_derivative(
            lambda x, g: _followed(constants | {start: x, gradient: g}, nodes)
        )
    except TypeError:
        return None

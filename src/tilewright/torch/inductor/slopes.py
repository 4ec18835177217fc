"""Finds an activation's derivative in the joint graph of a forward and a backward pass."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from tilewright.problem import activations
from tilewright.problem.activations import Activation
from tilewright.torch.inductor.pointwise import followed, is_fp32_arithmetic, is_too_rough
from tilewright.torch.nodes import same, value

_aten = torch.ops.aten


def _is_constant(node: Node) -> bool:
    return (
        node.target == _aten.full.default and isinstance(node.args[1], int | float) and value(node).is_floating_point()
    )


def _functions_of(start: Node, dtype: Any) -> set[Node]:
    """The nodes that are arithmetic on `start` alone, and that node itself."""
    found, waiting = {start}, set(start.users)
    while waiting:
        waiting.remove(node := min(waiting))
        if is_fp32_arithmetic(node, dtype) and all(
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
    while others and is_fp32_arithmetic(node := max(others), dtype) and (node is end or set(node.users) <= set(nodes)):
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
    if not fits or not same(value(gradient).shape, value(start).shape) or is_too_rough(nodes, dtype):
        return None
    constants = {each: each.args[1] for node in nodes for each in node.all_input_nodes if _is_constant(each)}
    try:
        return gradient, activations.traced_derivative(
            lambda x, g: followed(constants | {start: x, gradient: g}, nodes)
        )
    except TypeError:
        return None

"""Changes a graph, and keeps its nodes' values true as new layouts spread through it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch.fx import Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from tilewright.torch.nodes import base, erase_unread, same, value

_aten = torch.ops.aten

# The operators whose results' strides follow from their operands'.
_FOLLOWING_LAYOUTS = "aten", "prims", "tilewright"

_WHOLE_VIEWS = _aten.permute, _aten.reshape, _aten.view, _aten.squeeze, _aten.unsqueeze, _aten.alias


class Editor:
    """A graph, with the nodes whose layouts have `changed`."""

    def __init__(self, graph: Any) -> None:
        self.graph, self.changed = graph, set[Node]()

    def refresh(self, node: Node) -> None:
        """A new layout carries on through the operations that follow it, as far as strides.py lets it."""
        plain = node.target is operator.getitem or getattr(node.target, "namespace", None) in _FOLLOWING_LAYOUTS
        if plain and not self.changed.isdisjoint(node.all_input_nodes) and "unbacked_bindings" not in node.meta:
            arguments, keywords = map_arg((node.args, node.kwargs), value)
            with detect_fake_mode(arguments):
                was, node.meta["val"] = node.meta.get("val"), node.target(*arguments, **keywords)
            # One of our results may have been given a place in a concatenation's buffer.
            node.meta["val"] = value(node.meta.get("place", node))
            # Views must go on sharing its memory.
            is_viewed = any(base(user) is not user or user.target is operator.getitem for user in node.users)
            if is_viewed or not (isinstance(was, torch.Tensor) and same(was.stride(), value(node).stride())):
                self.changed.add(node)

    def refresh_all(self) -> None:
        self.graph.eliminate_dead_code()
        for node in self.graph.nodes if self.changed else ():
            self.refresh(node)
        self.changed.clear()

    def put(self, new: Node, old: Node) -> None:
        old.replace_all_uses_with(new)
        self.changed.add(new)
        erase_unread(old)

    def traced(self, function: Callable[..., Any], operands: Sequence[Node], before: Node) -> Any:
        """The nodes for what `function` returns. It gets a tensor for each operand, by node."""
        operands = list(dict.fromkeys(operands))
        examples = [value(each).detach() for each in operands]
        with detect_fake_mode(examples), torch.no_grad():
            tracing = make_fx(lambda *given: function(dict(zip(operands, given, strict=True))), select_decomp_table())
            piece = tracing(*examples)
        view_to_reshape(piece)
        with self.graph.inserting_before(before):
            inputs = dict(zip(piece.graph.find_nodes(op="placeholder"), operands, strict=True))
            return self.graph.graph_copy(piece.graph, inputs)


def new_node(before: Node, target: Any, *arguments: Any) -> Node:
    """A call of an operator, with its value."""
    examples = map_arg(arguments, value)
    with before.graph.inserting_before(before), detect_fake_mode(examples):
        node = before.graph.call_function(target, arguments)
        node.meta["val"] = target(*examples)
    return node


def whole_views(node: Node) -> Iterator[list[Node]]:
    """The ways from a node to each view of all its elements. The first is empty, and stands for the node itself."""
    yield []
    for user in list(node.users):
        if getattr(user.target, "overloadpacket", None) in _WHOLE_VIEWS and torch._C._is_alias_of(
            value(user), value(node)
        ):
            yield from ([user, *rest] for rest in whole_views(user))


def hoist(nodes: Sequence[Node], before: Node) -> bool:
    """Moves nodes up, with all that they need, unless that includes the node which they are to come `before`."""
    late, waiting = set[Node](), list(nodes)
    while waiting:
        if (node := waiting.pop()) >= before and node not in late:
            if node is before or node.is_impure():
                return False
            late.add(node)
            waiting += node.all_input_nodes
    for node in sorted(late):
        before.prepend(node)
    return True


def marked_node(before: Node, target: Any, example: Any, *arguments: Node) -> Node:
    """A node whose target is only a mark, which lowering.py replaces."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, arguments)
    node.meta["val"] = example
    return node


def before_copy(node: Node) -> Node:
    """The tensor of which a node is only a copy, perhaps in another layout. Otherwise the node itself."""
    if node.target == _aten.clone.default:
        return before_copy(node.args[0])
    if node.target != _aten.permute.default or (copy := node.args[0]).target != _aten.clone.default:
        return node
    moved, axes = copy.args[0], [*range(value(node).dim())]
    is_undone = moved.target == node.target and [axes[moved.args[1][each]] for each in node.args[1]] == axes
    return before_copy(moved.args[0]) if is_undone else node

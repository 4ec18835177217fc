"""Keeps the strides that a program can see, although the backend makes the tensors between layers channels-last.

It runs while a graph's nodes still have the strides that eager PyTorch gives them, and asks for those wherever they
matter. Inductor later removes each such copy that changes nothing.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._inductor import lowering
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from tilewright.torch.nodes import (
    CONVOLUTIONS,
    NORMS,
    OURS,
    base,
    depends_on_data,
    hint,
    is_dense,
    same,
    strided_view,
    value,
)

_aten = torch.ops.aten

# PyTorch's own operations whose meaning depends on where a tensor's elements lie. So does a view as another type.
_BY_STRIDES = {
    *(_aten.as_strided, _aten.as_strided_copy, _aten.as_strided_scatter, _aten._reshape_alias, _aten._unsafe_view),
    *(_aten.resize, _aten.resize_as, _aten.set_, _aten.sym_stride, _aten.sym_storage_offset, _aten.view_as_complex),
}


def _is_anothers_operator(node: Node) -> bool:
    target = node.target
    is_operator = node.op == "call_function" and target is not operator.getitem and hasattr(target, "namespace")
    return is_operator and target not in CONVOLUTIONS and target.namespace != "tilewright"


def depends_on_strides(node: Node) -> bool:
    """Whether the program could tell its operands' strides through this node.

    A custom operator may read memory as it likes. Random numbers are dealt out in memory's order.
    """
    if not _is_anothers_operator(node):
        return node.op == "output"
    target = node.target
    return (
        target.namespace not in ("aten", "prims")
        or torch.Tag.nondeterministic_seeded in target.tags
        or target.overloadpacket in _BY_STRIDES
        or target == _aten.view.dtype
        or depends_on_data(node.meta.get("val"))
    )


def _matters_to_inductor(shows_results: bool, node: Node) -> bool:
    """An operator that Inductor does not write itself may misstate its result's strides."""
    if not _is_anothers_operator(node):
        return shows_results and node.op == "output"
    return node.target in lowering.fallbacks or node.target not in lowering.lowerings or depends_on_strides(node)


def _seen_by(node: Node, sees: Callable[[Node], bool]) -> list[Node]:
    """The operands whose strides matter. Inductor restores a forward graph's results itself, unless they are views."""
    if sees(node):
        return list(node.all_input_nodes)
    visible = (tree_leaves(node.args)[index] for index in node.meta.get("user_visible_output_idxs", ()))
    return [each for each in visible if isinstance(each, Node) and base(each) is not each]


def _to_restore(seen: Node, reader: Node) -> Node:
    """All of the tensor that is viewed, unless the view is a dense result that shares its memory with no other."""
    if reader.op != "output" or not isinstance(value(seen), torch.Tensor) or base(seen).op == "placeholder":
        return base(seen)
    sharers = [each for each in tree_leaves(reader.args) if isinstance(each, Node) and base(each) is base(seen)]
    return seen if len(sharers) == len(seen.users) == 1 and is_dense(value(seen)) else base(seen)


def _restore(node: Node) -> None:
    """Gives all of a node's users a copy with its present order of dimensions."""
    tensor, graph, users = value(node), node.graph, list(node.users)
    order = sorted(range(tensor.dim()), key=lambda axis: -hint(tensor.stride(axis)))
    steps: list[tuple[Any, ...]] = [(_aten.clone.default, (), {"memory_format": torch.contiguous_format})]
    if order != sorted(order):
        back = [order.index(axis) for axis in range(len(order))]
        steps = [(_aten.permute.default, (order,), {}), *steps, (_aten.permute.default, (back,), {})]
    copy = node
    with graph.inserting_before(next(each for each in graph.nodes if each in users)), detect_fake_mode([tensor]):
        for target, arguments, keywords in steps:
            copy = graph.call_function(target, (copy, *arguments), keywords)
            copy.meta["val"] = tensor = target(tensor, *arguments, **keywords)
    for user in users:
        user.replace_input_with(node, copy)


def restore_where_seen(graph: Any, moved: set[Node], sees: Callable[[Node], bool]) -> None:
    """Before each node that `sees` strides. `moved` has the inputs that arrive in another layout."""
    seen: dict[Node, None] = {}
    for node in graph.nodes:
        inputs = moved.intersection(node.all_input_nodes)
        seen |= dict.fromkeys(_to_restore(each, node) for each in _seen_by(node, sees) if each in inputs)
        if inputs or node.target in CONVOLUTIONS or node.target in NORMS:
            moved.add(node)
    for node in seen:
        if node in moved and isinstance(tensor := node.meta.get("val"), torch.Tensor) and tensor.dim() > 1:
            _restore(node)


def keep_visible_strides(module: Any, examples: Sequence[Any], is_backward: bool) -> None:
    """A backward graph's `examples` have the strides in which the forward one really left the tensors that it saved."""
    inputs = zip(module.graph.find_nodes(op="placeholder"), examples, strict=False)
    moved = {
        node
        for node, example in inputs
        if is_backward and isinstance(example, torch.Tensor) and not same(example.stride(), value(node).stride())
    }
    for each in module.modules():
        if isinstance(each, torch.fx.GraphModule):
            # The branches of a `cond` must agree on their results' strides.
            restore_where_seen(each.graph, moved, partial(_matters_to_inductor, is_backward or each is not module))
            each.recompile()


def expose_noop_copies(graph: Any) -> None:
    """Inductor keeps a copy that changes only the strides of dimensions of size 1, as that of a 1x1 filter's gradient
    may. A view that changes them first lets it see that the copy does nothing."""
    for copy in graph.find_nodes(op="call_function", target=_aten.clone.default):
        source, wanted = copy.args[0], value(copy).stride()
        axes = zip(value(source).shape, value(source).stride(), wanted, strict=True)
        is_static = all(isinstance(each, int) for each in (*value(copy).shape, *wanted))
        is_ours = base(source).target in OURS and same(value(source).storage_offset(), 0)
        if is_ours and is_static and all(size == 1 or same(*pair) for size, *pair in axes):
            copy.update_arg(0, strided_view(source, copy, value(source).shape, wanted))

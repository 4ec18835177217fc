"""Folds an activation into a convolution whose result has other readers too. That result becomes a second output."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from tilewright.ops.operation import OpKind
from tilewright.torch.inductor.call_nodes import INPUT, CallNode, call_nodes, takes_sums, with_activation
from tilewright.torch.inductor.chains import read_by
from tilewright.torch.inductor.editing import Editor, hoist, marked_node, new_node, whole_views
from tilewright.torch.inductor.pointwise import Branch, branches
from tilewright.torch.nodes import NORMS, OURS, base, readers, same, value

_aten = torch.ops.aten

# No axis has the filters, so an activation's terms can only be single values.
_NOWHERE = -1


def preactivation(call: Any) -> None:
    """Marks a node that stands for a call's second output."""


class Found(NamedTuple):
    """A branch that starts from a call's result, after these views."""

    views: list[Node]
    branch: Branch


def _channel_axis(layer: CallNode, views: list[Node]) -> int:
    """Where a view has the filters. A shuffled result has none."""
    result, options = value(layer.node), layer.op_call.options
    if options["shuffle"] != 1 or options["out_layout"] not in ("NHWC", "NCHW"):
        return _NOWHERE
    if options["out_layout"] == "NCHW":
        return _NOWHERE if views else 1
    seen = value(views[-1]) if views else result
    axes = [
        axis
        for axis, each in enumerate(zip(seen.shape, seen.stride(), strict=True))
        if same(each, (result.shape[-1], 1))
    ]
    return axes[0] if len(axes) == 1 else _NOWHERE


def longest_branches(layer: CallNode) -> Iterator[Found]:
    """Those that end in the layer's own type, and that no other goes on from."""
    dtype = value(layer.node).dtype
    for views in whole_views(layer.node):
        start = views[-1] if views else layer.node
        found = [each for each in branches(start, dtype, _channel_axis(layer, views)) if value(each.end).dtype == dtype]
        inner = {node for each in found for node in each.nodes[:-1]}
        yield from (Found(views, each) for each in found if each.end not in inner and each.activation.steps)


def _is_stored(node: Node) -> bool:
    """Whether Inductor would write it out. Otherwise it may well compute it for nothing inside some other kernel."""
    return any(
        each.target in (*OURS, *NORMS, _aten.cat.default)
        or ((base(each) is not each or each.target == _aten.clone.default) and _is_stored(each))
        for each in readers(node)
    )


def _takes_all(layer: CallNode, found: Found) -> bool:
    way = [layer.node, *found.views]
    return all(len(each.users) == 1 for each in way[:-1]) and set(way[-1].users) <= set(found.branch.nodes)


def _pays(layer: CallNode, found: Found) -> bool:
    if found.branch.activation.sums_channels:
        return takes_sums(layer.op_call, value(layer.tensors[INPUT]))
    return _takes_all(layer, found) or _is_stored(found.branch.end)


def _fuse(editor: Editor, layer: CallNode, alike: list[Found]) -> None:
    call, (_, branch) = layer.node, alike[0]
    second = marked_node(call.next, preactivation, value(call), call)
    call.replace_all_uses_with(second, lambda user: user is not second)
    terms = (
        editor.traced(lambda given: [given[each].flatten().float() for each in branch.terms], branch.terms, call)
        if branch.terms
        else []
    )
    for views, (nodes, *_) in alike:
        activated = call
        for view in views:
            activated = new_node(nodes[-1], view.target, activated, *view.args[1:])
        editor.put(activated, nodes[-1])
    op_call = with_activation(layer.op_call, branch.activation, terms)
    layer.change(op_call.with_options(preactivation=not second._erased), layer.tensors)
    call.meta["stopped_by"] = read_by(activated)


def fuse_later_activations(graph: Any) -> None:
    editor = Editor(graph)
    for layer in call_nodes(graph):
        if layer.operation.kind not in (OpKind.FPROP, OpKind.TRANSPOSED) or not layer.is_plain_float:
            continue
        if layer.op_call.activation or layer.op_call.options["statistics"]:
            continue
        worth = [each for each in longest_branches(layer) if _pays(layer, each)]
        if worth and hoist(worth[0].branch.terms, before=layer.node):
            _fuse(editor, layer, [each for each in worth if each.branch[1:] == worth[0].branch[1:]])
            editor.refresh_all()

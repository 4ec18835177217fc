"""Folds `pixel_shuffle` into the convolution before it. Inductor has made it a permuted copy between two reshapes."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from tilewright.autograd import operators
from tilewright.ops.operation import OpKind
from tilewright.torch.inductor.call_nodes import RESIDUAL, CallNode
from tilewright.torch.inductor.chains import read_by
from tilewright.torch.inductor.editing import Editor, new_node
from tilewright.torch.nodes import same, value

_aten = torch.ops.aten
_STEPS = _aten.reshape.default, _aten.permute.default, _aten.clone.default, _aten.reshape.default


def _only_user(node: Node, target: Any) -> Node | None:
    return user if len(node.users) == 1 and (user := next(iter(node.users))).target == target else None


def _shuffled(image: Node) -> tuple[Node, int] | None:
    """The shuffled image and the factor, if that is all that becomes of this one."""
    nodes = [image]
    for target in _STEPS:
        if not (user := _only_user(nodes[-1], target)):
            return None
        nodes.append(user)
    (samples, _, height, width), (_, squares, moved, _, result) = value(image).shape, map(value, nodes)
    if (
        squares.dim() != 6
        or list(nodes[2].args[1]) != [0, 1, 4, 2, 5, 3]
        or not isinstance(factor := moved.shape[3], int)
    ):
        return None
    channels = squares.shape[1]
    wanted = samples, channels, factor, factor, height, width, samples, channels, height * factor, width * factor
    return (nodes[-1], factor) if same((*squares.shape, *result.shape), wanted) else None


def _logical_result(layer: CallNode) -> Node | None:
    if layer.op_call.options["out_layout"] != "NHWC":
        return layer.node if layer.op_call.options["out_layout"] == "NCHW" else None
    view = _only_user(layer.node, _aten.permute.default)
    return view if view and [each % 4 for each in view.args[1]] == [0, 3, 1, 2] else None


def fold_shuffle(editor: Editor, layer: CallNode) -> None:
    op_call = layer.op_call
    if (layer.operation.kind, layer.operation.rank) != (OpKind.FPROP, 2) or op_call.options["groups"] > 1:
        return
    if layer.tensors[RESIDUAL] or getattr(op_call.activation, "sums_channels", False):
        return
    if (image := _logical_result(layer)) and (found := _shuffled(image)):
        arguments = operators.arguments(op_call.with_options(shuffle=found[1], out_layout=None), layer.tensors)
        shuffling = new_node(layer.node, layer.node.target, *arguments)
        # PyTorch may end a shuffle with one more copy. One that strides.py has asked for would come after that.
        editor.put(shuffling, _only_user(found[0], _aten.clone.default) or found[0])
        shuffling.meta["stopped_by"] = read_by(shuffling)

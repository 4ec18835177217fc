"""Leaves a norm's last pass, or an activation, to the loader of the next convolution, where that is quicker."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from tilewright.autograd.norms import NORM
from tilewright.kernels.passes.cost import pass_cost
from tilewright.kernels.proposers.fprop import IN_LOADER
from tilewright.ops.describe.fusions import PROLOGUE_TERMS
from tilewright.ops.op_call import OpCall
from tilewright.torch.inductor.call_nodes import INPUT, CallNode, call_nodes
from tilewright.torch.inductor.editing import new_node
from tilewright.torch.inductor.norm_fusion import NormNode
from tilewright.torch.inductor.preactivations import longest_branches
from tilewright.torch.nodes import FPROPS, LAYERS, erase_unread, lies_as, measurers, readers, value


def _with_prologue(layer: CallNode, activation: Any, scale: Any, shift: Any) -> OpCall:
    further = {**layer.op_call.further, **dict(zip(PROLOGUE_TERMS, (scale, shift), strict=True))}
    return layer.op_call._replace(further=further).with_options(in_activation=activation)


def _only_reader(result: Node, source: Node) -> CallNode | None:
    """The convolution that takes the result as its input, if nothing else reads that. It could read the source too."""
    if value(result).dtype != value(source).dtype or not lies_as(result, source):
        return None
    if len(found := readers(result)) != 1 or found[0].target not in FPROPS or found[0].args.count(result) > 1:
        return None
    layer = CallNode(found[0])
    return layer if layer.tensors[INPUT] is result and layer.is_plain_float else None


def _fuse_norm(norm: NormNode, layer: CallNode) -> None:
    input, terms, activation = norm["input"], layer.tensors[INPUT], norm.options.activation
    samples, channels, *_ = value(input).shape
    with value(input).fake_mode:
        term = value(input).new_empty((1 if norm.options.across_samples else samples, channels), dtype=torch.float32)
    plans = layer.best_plans(_with_prologue(layer, activation, term, term), layer.tensors)
    if not (plans and plans[0].choices[IN_LOADER]):
        return
    for each in measurers(terms):
        each.update_arg(0, input)
    norm.change_options(gives="terms", activation=None)
    scale, shift = (new_node(layer.node, torch.ops.aten.select.int, terms, 0, index) for index in range(2))
    layer.change(_with_prologue(layer, activation, scale, shift), layer.replacing(INPUT, input))


def _fuse_activation(source: Node, activation: Any, layer: CallNode) -> None:
    """Otherwise the layer before would store the activated image too, which is what the loader has to beat."""
    op_call, activated = _with_prologue(layer, activation, None, None), layer.tensors[INPUT]
    for fused, bare in zip(*(layer.best_plans(each, layer.tensors) for each in (op_call, layer.op_call)), strict=True):
        storing_us = pass_cost("sum_parts", bare.problem.input.bytes, bare.chip)()
        if fused.choices[IN_LOADER] and fused.predicted_us < bare.predicted_us + storing_us:
            layer.change(op_call, layer.replacing(INPUT, source))
            erase_unread(activated)


def fuse_prologues(graph: Any) -> None:
    for norm in map(NormNode, graph.find_nodes(op="call_function", target=NORM)):
        output = norm.options.gives == "output" and not norm["residual"] and norm.result(0)
        if output and (layer := _only_reader(output, norm["input"])):
            _fuse_norm(norm, layer)
    for producer in (each for each in call_nodes(graph) if each.node.target in LAYERS):
        for views, (nodes, activation, terms) in [*longest_branches(producer)]:
            source = views[-1] if views else producer.node
            if not terms and not activation.sums_channels and (layer := _only_reader(nodes[-1], source)):
                _fuse_activation(source, activation, layer)

"""Leaves a norm's last pass to the loader of the convolution that reads it, where planning says that is quicker."""

from __future__ import annotations

from typing import Any

import torch

from tilewright.autograd.norms import NORM
from tilewright.kernels.proposers.fprop import IN_LOADER
from tilewright.ops.describe.fusions import PROLOGUE_TERMS
from tilewright.ops.op_call import OpCall
from tilewright.torch.inductor.call_nodes import INPUT, CallNode, new_node
from tilewright.torch.inductor.norm_fusion import NormNode
from tilewright.torch.nodes import PADDED, lies_as, measurers, readers, value


def _with_prologue(layer: CallNode, activation: Any, scale: Any, shift: Any) -> OpCall:
    further = {**layer.op_call.further, **dict(zip(PROLOGUE_TERMS, (scale, shift), strict=True))}
    return layer.op_call._replace(further=further).with_options(in_activation=activation)


def _only_reader(norm: NormNode) -> CallNode | None:
    """The convolution that takes the norm's output as its input, if nothing else reads that."""
    output, input = norm.result(0), norm["input"]
    if not output or norm["residual"] or value(output).dtype != value(input).dtype or not lies_as(output, input):
        return None
    if len(found := readers(output)) != 1 or found[0].target not in PADDED or found[0].args.count(output) > 1:
        return None
    layer = CallNode(found[0])
    return layer if layer.tensors[INPUT] is output and not layer.op_call.options["in_layout"] else None


def _fuse(norm: NormNode, layer: CallNode) -> None:
    input, terms, activation = norm["input"], layer.tensors[INPUT], norm.options.activation
    samples, channels, *_ = value(input).shape
    with value(input).fake_mode:
        term = value(input).new_empty((1 if norm.options.across_samples else samples, channels), dtype=torch.float32)
    plans = layer.best_plans(_with_prologue(layer, activation, term, term), layer.tensors)
    if not (plans and plans[0].choices[IN_LOADER]):
        return
    for each in measurers(terms):
        each.update_arg(0, input)
    norm.change_options(gives_terms=True, activation=None)
    scale, shift = (new_node(layer.node, torch.ops.aten.select.int, terms, 0, index) for index in range(2))
    layer.change(_with_prologue(layer, activation, scale, shift), layer.replacing(INPUT, input))


def fuse_prologues(graph: Any) -> None:
    for norm in map(NormNode, graph.find_nodes(op="call_function", target=NORM)):
        if layer := _only_reader(norm):
            _fuse(norm, layer)

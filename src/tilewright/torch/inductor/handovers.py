"""Finds the norms whose sums can come from the epilogue of the convolution before them, in either pass."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from tilewright.autograd.norms import NORM, NORM_BACKWARD
from tilewright.kernels.passes.cost import pass_cost
from tilewright.ops.describe.fusions import NORM_TERMS
from tilewright.problem import as_gemm
from tilewright.problem.norm import MOMENTS
from tilewright.torch.inductor.call_nodes import RESIDUAL, CallNode
from tilewright.torch.inductor.gradients import takes_a_residual
from tilewright.torch.inductor.norm_fusion import NormNode
from tilewright.torch.nodes import FPROPS, lies_as, value


@dataclass
class Handover:
    """A convolution's second result, which norms read. Lowering the convolution makes the tensor."""

    example: Any
    lowered: Any = None

    @classmethod
    def to(cls, norm: NormNode) -> Handover:
        input = value(norm["input"])
        with input.fake_mode:
            shape = 1 if norm.options.across_samples else input.shape[0], input.shape[1], MOMENTS
            return cls(input.new_empty(shape, dtype=torch.float32))


def _producer(input: Node) -> CallNode | None:
    """The dense, channels-last convolution that gives this image. The others would only take a pass of their own."""
    if input.target != torch.ops.aten.permute.default or input.args[0].target not in FPROPS:
        return None
    options, rank = (layer := CallNode(input.args[0])).op_call.options, layer.operation.rank
    is_logical = [each % value(input).dim() for each in input.args[1]] == [0, rank + 1, *range(1, rank + 1)]
    return layer if is_logical and options["out_layout"] == "NHWC" and options["groups"] == 1 else None


def _asks_for_moments(norm: NormNode) -> Node | None:
    """The convolution that now gives them. It has only one kind for all its readers."""
    statistics = "channel" if norm.options.across_samples else "sample"
    if not (layer := _producer(norm["input"])) or layer.op_call.options["statistics"] not in (None, statistics):
        return None
    layer.change(layer.op_call.with_options(statistics=statistics), layer.tensors)
    return layer.node


def _asks_for_sums(norm: NormNode) -> Node | None:
    """The input gradient that now gives them, if planning says that is quicker than a pass over both images."""
    gradient, input = norm["gradient"], norm["input"]
    if norm["residual"] or not takes_a_residual(gradient) or not lies_as(input, gradient):
        return None
    if value(input).dtype != value(gradient).dtype or norm.node.args.count(gradient) > 1:
        return None
    layer, terms = CallNode(gradient), {name: norm[name.removeprefix("norm_")] for name in NORM_TERMS}
    summing = (
        layer.op_call._replace(activation=norm.options.activation, further=terms),
        layer.replacing(RESIDUAL, input),
    )
    fused, bare = layer.best_plans(*summing), layer.best_plans(layer.op_call, layer.tensors)
    if len(fused) != 1 or not as_gemm(fused[0].main.problem).epilogue.norm:
        return None
    pass_us = pass_cost("sum_parts", 2 * bare[0].problem.output.bytes, bare[0].chip)()
    if fused[0].predicted_us >= bare[0].predicted_us + pass_us:
        return None
    norm.node.prepend(gradient)
    layer.change(*summing)
    return gradient


def handovers(graph: Any) -> dict[Node, Handover]:
    """For each such convolution, and for each norm that reads it."""
    found: dict[Node, Handover] = {}
    for target, asks in ((NORM, _asks_for_moments), (NORM_BACKWARD, _asks_for_sums)):
        for norm in map(NormNode, graph.find_nodes(op="call_function", target=target)):
            if not norm["moments"] and norm.options.gives != "moments" and (layer := asks(norm)):
                found[norm.node] = found.setdefault(layer, Handover.to(norm))
    return found

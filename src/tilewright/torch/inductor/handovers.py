"""Finds the norms whose statistics can come from the epilogue of the convolution before them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from tilewright.autograd import operators
from tilewright.autograd.norms import NORM
from tilewright.problem.norm import MOMENTS
from tilewright.torch.inductor.norm_fusion import NormNode
from tilewright.torch.nodes import PADDED, value


@dataclass
class Handover:
    """A convolution's moments, with `statistics` as its keyword has them. Lowering the convolution makes the tensor."""

    statistics: str
    example: Any
    lowered: Any = None


def _producer(input: Node) -> Node | None:
    """The dense, channels-last convolution that gives this image. The others would only take a pass of their own."""
    if input.target != torch.ops.aten.permute.default or (layer := input.args[0]).target not in PADDED:
        return None
    options, rank = operators.read(PADDED[layer.target], layer.args)[0].options, PADDED[layer.target].rank
    is_logical = [each % value(input).dim() for each in input.args[1]] == [0, rank + 1, *range(1, rank + 1)]
    return layer if is_logical and options["out_layout"] == "NHWC" and options["groups"] == 1 else None


def handovers(graph: Any) -> dict[Node, Handover]:
    """For each such convolution, and for each norm that reads it."""
    found: dict[Node, Handover] = {}
    for norm in map(NormNode, graph.find_nodes(op="call_function", target=NORM)):
        if layer := _producer(norm["input"]):
            input, statistics = value(norm["input"]), "channel" if norm.options.across_samples else "sample"
            with input.fake_mode:
                shape = input.shape[0] if statistics == "sample" else 1, input.shape[1], MOMENTS
                handover = found.setdefault(layer, Handover(statistics, input.new_empty(shape, dtype=torch.float32)))
            if handover.statistics == statistics:
                found[norm.node] = handover
    return found

"""Folds `F.pad` into the convolution that follows it, in a graph of calls as the user wrote them.

A padded copy may have another layout than its input, and pass that on. The fold is made only where no stride changes.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from tilewright.ops.describe import window
from tilewright.torch.inductor.user_calls import (
    OUR_FUNCTIONS,
    are_sizes,
    conv_arguments,
    example,
    holds_still,
    keeps_strides,
    takes,
)

_PADS = torch._C._nn.pad, F.pad


def _pad_arguments(input: Any, pad: Any, mode: str = "constant", value: Any = None) -> tuple[Any, ...]:
    return input, pad, "zeros" if mode == "constant" else mode, value


def _fold(node: Any, always: bool) -> None:
    pad, weight, bias, stride, padding, dilation, groups = conv_arguments(*node.args, **node.kwargs)
    if pad.target not in _PADS:
        return
    (input, sides, mode, value), rank = _pad_arguments(*pad.args, **pad.kwargs), example(weight).dim() - 2
    if value or not are_sizes((sides, stride, padding, dilation, groups)) or len(sides) > 2 * rank:
        return
    if not takes(always, groups, input, weight, bias) or not holds_still(input, [pad, node]):
        return
    every_side, own = [*sides, *[0] * (2 * rank - len(sides))], window.integers("padding", padding, rank, least=0)
    if mode != "zeros" and any(own):
        return
    pairs = zip(every_side[-2::-2], every_side[::-2], own, strict=True)
    folded = stride, tuple((before + both, after + both) for before, after, both in pairs), dilation, groups

    def theirs(x: Any, w: Any) -> Any:
        padded = F.pad(x, sides, mode.replace("zeros", "constant"))
        return node.target(padded, w.to(x.dtype), None, stride, padding, dilation, groups)

    def ours(x: Any, w: Any) -> Any:
        return OUR_FUNCTIONS[node.target](x, w.to(x.dtype), None, *folded, padding_mode=mode)

    if keeps_strides(node, theirs, ours, input, weight):
        node.target, node.kwargs = OUR_FUNCTIONS[node.target], {"padding_mode": mode}
        node.args = input, weight, bias, *folded
        node.graph.erase_node(pad)


def fold_padding(graph: Any, always: bool) -> None:
    for node in graph.nodes:
        if node.op == "call_function" and node.target in OUR_FUNCTIONS:
            _fold(node, always)

"""Folds `F.pad` into the convolution that follows it, in a graph of calls as the user wrote them."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensor

from tilewright.ops import conv, window
from tilewright.torch.layer import why_not_ours

_PADS = torch._C._nn.pad, F.pad
_OURS = {torch.conv1d: conv.conv1d, torch.conv2d: conv.conv2d, torch.conv3d: conv.conv3d}


def _pad_arguments(input: Any, pad: Any, mode: str = "constant", value: Any = None) -> tuple[Any, ...]:
    return input, pad, "zeros" if mode == "constant" else mode, value


def _conv_arguments(
    input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1
) -> tuple[Any, ...]:
    return input, weight, bias, stride, padding, dilation, groups


def _are_sizes(values: Any) -> bool:
    return all(type(each) is int and each >= 0 for each in (values if isinstance(values, list | tuple) else [values]))


def _follows(node: Any, earlier: Any) -> bool:
    """With nothing between that could write to the padding's input."""
    between = node.prev
    while between.op in ("placeholder", "get_attr"):
        between = between.prev
    return between is earlier


def _fold(node: Any) -> None:
    pad, weight, bias, stride, padding, dilation, groups = _conv_arguments(*node.args, **node.kwargs)
    if pad.target not in _PADS or len(pad.users) > 1 or not _follows(node, pad):
        return
    input, sides, mode, value = _pad_arguments(*pad.args, **pad.kwargs)
    examples = [each.meta["example_value"] for each in (input, weight)]
    rank = examples[1].dim() - 2
    # A subclass, or a tensor that torch.func has wrapped, may know only PyTorch's own convolution.
    if any(type(each) is not FakeTensor for each in examples):
        return
    if value or not _are_sizes(sides) or not _are_sizes(padding) or len(sides) > 2 * rank or why_not_ours(*examples):
        return
    sides, own = [*sides, *[0] * (2 * rank - len(sides))], window.integers("padding", padding, rank, least=0)
    if mode == "zeros" or not any(own):
        pairs = zip(sides[-2::-2], sides[::-2], own, strict=True)
        padding = tuple((before + both, after + both) for before, after, both in pairs)
        node.target, node.kwargs = _OURS[node.target], {"padding_mode": mode}
        node.args = input, weight, bias, stride, padding, dilation, groups
        node.graph.erase_node(pad)


def fold_padding(graph: Any) -> None:
    for node in graph.nodes:
        if node.op == "call_function" and node.target in _OURS:
            _fold(node)

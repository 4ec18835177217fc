"""Folds `F.pad` into the convolution that follows it, in a graph of calls as the user wrote them.

A padded copy may have another layout than its input, and pass that on. The fold is made only where no stride changes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensor

from tilewright.api import conv
from tilewright.ops.describe import window
from tilewright.torch.layer import why_not_faster, why_not_ours
from tilewright.torch.nodes import same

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


def _visible_strides(function: Callable[..., Any], examples: Sequence[Any], differentiated: bool) -> list[Any]:
    """Those of a function's result and of its gradients, but for dimensions of size one."""
    leaves = [each.detach().requires_grad_(differentiated and each.requires_grad) for each in examples]
    with examples[0].fake_mode, torch.enable_grad():
        tensors = [result := function(leaves[0], leaves[1].to(leaves[0].dtype))]
        if wanted := [each for each in leaves if each.requires_grad]:
            tensors += torch.autograd.grad(result, wanted, torch.empty_like(result))
    return [
        stride for each in tensors for size, stride in zip(each.shape, each.stride(), strict=True) if not same(size, 1)
    ]


def _fold(node: Any, always: bool) -> None:
    pad, weight, bias, stride, padding, dilation, groups = arguments = _conv_arguments(*node.args, **node.kwargs)
    uses = sum(each is pad for each in arguments)
    if pad.target not in _PADS or len(pad.users) > 1 or uses > 1 or not _follows(node, pad):
        return
    input, sides, mode, value = _pad_arguments(*pad.args, **pad.kwargs)
    examples = [each.meta["example_value"] for each in (input, weight, bias) if each is not None]
    rank = examples[1].dim() - 2
    # A subclass, or a tensor that torch.func has wrapped, may know only PyTorch's own convolution.
    if any(type(each) is not FakeTensor for each in examples) or why_not_ours(*examples):
        return
    if value or not all(map(_are_sizes, (sides, stride, padding, dilation, groups))) or len(sides) > 2 * rank:
        return
    if not always and why_not_faster(examples[0], groups):
        return
    every_side, own = [*sides, *[0] * (2 * rank - len(sides))], window.integers("padding", padding, rank, least=0)
    if mode != "zeros" and any(own):
        return
    pairs = zip(every_side[-2::-2], every_side[::-2], own, strict=True)
    folded = stride, tuple((before + both, after + both) for before, after, both in pairs), dilation, groups

    def theirs(x: Any, w: Any) -> Any:
        return node.target(
            F.pad(x, sides, mode.replace("zeros", "constant")), w, None, stride, padding, dilation, groups
        )

    def ours(x: Any, w: Any) -> Any:
        return _OURS[node.target](x, w, None, *folded, padding_mode=mode)

    differentiated = node.meta["example_value"].requires_grad
    if same(*(_visible_strides(each, examples[:2], differentiated) for each in (theirs, ours))):
        node.target, node.kwargs = _OURS[node.target], {"padding_mode": mode}
        node.args = input, weight, bias, *folded
        node.graph.erase_node(pad)


def fold_padding(graph: Any, always: bool) -> None:
    for node in graph.nodes:
        if node.op == "call_function" and node.target in _OURS:
            _fold(node, always)

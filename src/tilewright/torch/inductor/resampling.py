"""Folds nearest upsampling and `pixel_unshuffle` into the convolution that follows, in a graph of the user's calls."""

from __future__ import annotations

import operator
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import map_arg
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._pytree import tree_leaves

from tilewright.api import conv
from tilewright.ops.describe.window import integers
from tilewright.torch.inductor.user_calls import (
    OUR_FUNCTIONS,
    are_sizes,
    conv_arguments,
    example,
    holds_still,
    keeps_strides,
    takes,
)
from tilewright.torch.nodes import hint, same

# For larger factors, PyTorch's fp32 arithmetic may pick a neighbour of the nearest pixel.
_FACTORS = 1, 2, 3, 4, 8

# These may come between, since they do the same to the smaller image.
_CASTS = "contiguous", "to", "type_as", "float", "half", "bfloat16"


def _interpolation(
    input: Any, size: Any = None, scale_factor: Any = None, mode: str = "nearest", *others: Any, **named: Any
) -> tuple[Any, Any, str]:
    return input, scale_factor, mode


def _keyword_for(node: Any) -> tuple[Any, dict[str, Any]] | None:
    """The input of a node that resamples it, and our keyword for that."""
    if node.target is F.pixel_unshuffle and len(node.args) == 2 and are_sizes(node.args[1]):
        return node.args[0], {"unshuffle": node.args[1]}
    if node.target is not F.interpolate:
        return None
    input, scales, mode = _interpolation(*node.args, **node.kwargs)
    sizes = [*zip(example(input).shape[2:], example(node).shape[2:], strict=True)]
    factors = tuple(hint(after) // max(hint(before), 1) for before, after in sizes)
    if mode not in ("nearest", "nearest-exact") or not all(each in _FACTORS for each in factors) or max(factors) == 1:
        return None
    if scales is None:
        is_exact = all(same(before * factor, after) for (before, after), factor in zip(sizes, factors, strict=True))
    else:
        scales = map_arg(scales, lambda each: guard_scalar(example(each)))
        is_exact = factors == (tuple(scales) if isinstance(scales, Sequence) else (scales,) * len(factors))
    return (input, {"upsample": factors}) if is_exact else None


def _replayed(nodes: Sequence[Any], start: Any, x: Any) -> Any:
    """What these nodes make of another tensor than `start`'s."""
    for node in nodes:
        arguments, keywords = map_arg((node.args, node.kwargs), lambda each: x if each is start else example(each))  # noqa: B023
        x = (
            getattr(torch.Tensor, node.target)(*arguments, **keywords)
            if node.op == "call_method"
            else node.target(*arguments, **keywords)
        )
        start = node
    return x


def _way_from_resampling(*last: Any) -> list[Any]:
    way = [*last]
    while way[0].op == "call_method" and way[0].target in _CASTS:
        way.insert(0, way[0].args[0])
    return way


def _fold(node: Any, always: bool) -> None:
    mode = (keywords := dict(node.kwargs)).pop("padding_mode", "zeros")
    first, weight, bias, *window = conv_arguments(*node.args, **keywords)
    way = _way_from_resampling(first, node)
    if mode != "zeros" or not are_sizes(window) or not (found := _keyword_for(way[0])):
        return
    (input, keyword), function = found, OUR_FUNCTIONS.get(node.target, node.target)
    if "upsample" in keyword and example(node).requires_grad:
        return
    if (
        not holds_still(input, way)
        or not takes(always, window[-1], first, weight, bias)
        or not takes(always, window[-1], input)
    ):
        return

    def theirs(x: Any, w: Any) -> Any:
        return node.target(x := _replayed(way[:-1], input, x), w.to(x.dtype), None, *window)

    def ours(x: Any, w: Any) -> Any:
        return function(x := _replayed(way[1:-1], way[0], x), w.to(x.dtype), None, *window, **keyword)

    try:
        if not keeps_strides(node, theirs, ours, input, weight):
            return
    except ValueError:
        # The layer has a window that the keyword does not take.
        return
    node.target, node.args, node.kwargs = function, (first, weight, bias, *window), keyword
    way[0].replace_all_uses_with(input)
    node.graph.erase_node(way[0])


def _is_sharded(node: Any, name: str) -> bool:
    """Whether it calls this function of sharding.py, which only a distributed program has loaded."""
    return node.target is getattr(sys.modules.get("tilewright.torch.sharding"), name, name + " is not loaded")


def _fold_sharded(node: Any) -> None:
    first, weight, _, stride, padding, dilation, _ = conv_arguments(*node.args, **node.kwargs)
    if not _is_sharded((way := _way_from_resampling(first, node))[0], "enlarge") or not are_sizes(
        (stride, padding, dilation)
    ):
        return
    (input, factors), pads = way[0].args, integers("padding", padding, example(weight).dim() - 2, least=0)
    fits = all(map(operator.lt, pads, example(weight).shape[2:])) and max(tree_leaves((stride, dilation))) == 1
    if fits and not example(node).requires_grad and holds_still(input, way):
        node.kwargs = {**node.kwargs, "upsample": factors}
        way[0].replace_all_uses_with(input)
        node.graph.erase_node(way[0])


def fold_resampling(graph: Any, always: bool) -> None:
    """It comes after padding.py, whose calls are ours already. The user's own calls of ours have been traced into."""
    for node in graph.nodes:
        if node.op == "call_function" and node.target in (*OUR_FUNCTIONS, conv.conv1d, conv.conv2d, conv.conv3d):
            _fold(node, always)
        elif node.op == "call_function" and _is_sharded(node, "convolve"):
            _fold_sharded(node)

"""Folds `F.pad` into the convolution that follows it, in a graph of calls as the user wrote them.

A padded copy may have another layout than its input, and pass that on. The fold is made only where no stride changes.
"""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_scalar, statically_known_true
from torch.utils._pytree import tree_map_only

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
from tilewright.torch.nodes import hint

# Each value of such padding gets a graph of its own.
MOST_SYMBOLIC_PADDING = 3

_PADS = torch._C._nn.pad, F.pad


def _pad_arguments(input: Any, pad: Any, mode: str = "constant", value: Any = None) -> tuple[Any, ...]:
    return input, pad, "zeros" if mode == "constant" else mode, value


def _amount(side: Any) -> Any:
    """One that depends on sizes is taken if it is known to be small, as what a causal cache lacks is."""
    amount = side.meta.get("example_value") if isinstance(side, Node) else side
    is_small = isinstance(amount, torch.SymInt) and statically_known_true(amount <= MOST_SYMBOLIC_PADDING)
    return amount if is_small and hint(amount) < math.inf else side


def _fold(node: Any, always: bool) -> None:
    pad, weight, bias, stride, padding, dilation, groups = conv_arguments(*node.args, **node.kwargs)
    if pad.target not in _PADS:
        return
    (input, sides, mode, value), rank = _pad_arguments(*pad.args, **pad.kwargs), example(weight).dim() - 2
    amounts = [*map(_amount, sides)]
    if (
        value
        or not are_sizes((tree_map_only(torch.SymInt, hint, amounts), stride, padding, dilation, groups))
        or len(sides) > 2 * rank
    ):
        return
    if not takes(always, groups, input, weight, bias) or not holds_still(input, [pad, node]):
        return
    sides = [*map(guard_scalar, amounts)]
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

"""What the passes over Dynamo's graph ask of a convolution as the user wrote it, and of the calls before it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves

from tilewright.api import conv
from tilewright.torch.layer import why_not_faster, why_not_ours
from tilewright.torch.nodes import hint, same

OUR_FUNCTIONS = {torch.conv1d: conv.conv1d, torch.conv2d: conv.conv2d, torch.conv3d: conv.conv3d}


def example(node: Any) -> Any:
    return node.meta["example_value"]


def conv_arguments(
    input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1
) -> tuple[Any, ...]:
    return input, weight, bias, stride, padding, dilation, groups


def are_sizes(values: Any) -> bool:
    return all(type(each) is int and each >= 0 for each in tree_leaves(values))


def takes(always: bool, groups: Any, *operands: Any) -> bool:
    """A subclass, or a tensor that torch.func has wrapped, may know only PyTorch's own convolution."""
    examples = [example(each) for each in operands if each is not None]
    if any(type(each) is not FakeTensor for each in examples) or why_not_ours(*examples):
        return False
    return always or not why_not_faster(examples[0], groups)


def holds_still(input: Any, way: Sequence[Any]) -> bool:
    """Whether the last of these nodes could read the first one's `input` itself.

    Each must be the only user of the one before, and nothing between them may get hold of that input's memory.
    """
    if any(
        list(node.users) != [user] or tree_leaves((user.args, user.kwargs)).count(node) > 1
        for node, user in pairwise(way)
    ):
        return False
    between = way[0]
    while (between := between.next) is not way[-1]:
        given = tree_leaves([each.meta.get("example_value") for each in between.all_input_nodes])
        if between not in way and any(
            isinstance(each, torch.Tensor) and torch._C._is_alias_of(each, example(input)) for each in given
        ):
            return False
    return True


def _visible_strides(function: Callable[..., Any], examples: Sequence[Any], differentiated: bool) -> list[Any]:
    """Those of a function's result and of its gradients, but for dimensions of size one."""
    leaves = [each.detach().requires_grad_(differentiated and each.requires_grad) for each in examples]
    with examples[0].fake_mode, enable_python_dispatcher(), torch.enable_grad():
        tensors = [result := function(*leaves)]
        if wanted := [each for each in leaves if each.requires_grad]:
            tensors += torch.autograd.grad(result, wanted, torch.empty_like(result))
    return [
        stride for each in tensors for size, stride in zip(each.shape, each.stride(), strict=True) if not same(size, 1)
    ]


def keeps_strides(node: Any, theirs: Callable[..., Any], ours: Callable[..., Any], *operands: Any) -> bool:
    """Whether two functions of the input and the weight would show a program the same strides, in a node's place."""
    examples, differentiated = [*map(example, operands)], example(node).requires_grad
    first, second = ([*map(hint, _visible_strides(each, examples, differentiated))] for each in (theirs, ours))
    return first == second

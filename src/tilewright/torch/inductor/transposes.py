"""Finds the large copies between channels-first and channels-last at a graph's edges, which our own kernel makes.

They are a cache that comes in as a piece of a concatenation, and any result that must leave in eager PyTorch's layout.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from tilewright.problem import VECTOR_BYTES
from tilewright.torch.inductor.concatenations import copied, new_buffer, slice_of
from tilewright.torch.inductor.editing import before_copy, marked_node
from tilewright.torch.inductor.preactivations import preactivation
from tilewright.torch.layer import why_not_ours
from tilewright.torch.nodes import LAYERS, NORMS, base, hint, is_dense, same, value

# Inductor can share one launch between smaller copies.
LEAST_BYTES = 4 << 20

# The sizes and strides of (samples, slices, channels, pixels).
Matrices = tuple[tuple[Any, ...], tuple[Any, ...]]


def transposed(place: Any, source: Any) -> None:
    """As `copied`, by our kernel."""


def as_matrices(image: Any, other: Any) -> Matrices:
    """Its innermost pixels are taken together, as far as they are evenly spaced in both tensors. If more than
    one axis of them is left, it gives nothing.
    """
    last, first = image.dim() - 1, image.dim() - 1
    while first > 2 and all(
        same(each.shape[first - 1], 1)
        or same(each.stride(first - 1), math.prod(each.shape[first:]) * each.stride(last))
        for each in (image, other)
    ):
        first -= 1
    if first > 3:
        return (), ()
    slices = (image.shape[2], image.stride(2)) if first == 3 else (1, 0)
    axes = (image.shape[0], image.stride(0)), slices, (image.shape[1], image.stride(1))
    sizes, strides = zip(*axes, (math.prod(image.shape[first:]), image.stride(last)), strict=True)
    return sizes, strides


def _is_in_memory(node: Node) -> bool:
    origin = base(node)
    origin = origin.args[0] if origin.target is operator.getitem else origin
    is_view = origin.target in NORMS or torch._C._is_alias_of(value(node), value(origin))
    return is_view and (origin.op == "placeholder" or origin.target in (*LAYERS, *NORMS, slice_of, preactivation))


def _suits(source: Node, place: Any) -> bool:
    image = value(source)
    if image.dim() < 3 or why_not_ours(image) or not hint(image.numel()) * image.itemsize >= LEAST_BYTES:
        return False
    crosses = any(same((a.stride(1), b.stride(-1)), (1, 1)) for a, b in ((image, place), (place, image)))
    if not (crosses and _is_in_memory(source) and (sizes := as_matrices(image, place)[0])):
        return False
    return all(1 < hint(size) < 2**30 and hint(size) * image.itemsize % VECTOR_BYTES == 0 for size in sizes[2:])


def _transpose_results(output: Node) -> None:
    """A result that shares its memory with another must go on doing so."""
    results, wanted = tree_leaves(output.args), output.meta.get("original_output_strides")
    sharers = Counter(base(each) for each in results if isinstance(each, Node))
    for index in output.meta.get("user_visible_output_idxs", ()) if wanted else ():
        if not isinstance(result := results[index], Node) or sharers[base(result)] > 1 or wanted[index] is None:
            continue
        if base(result).op == "placeholder":
            continue
        with (image := value(source := before_copy(result))).fake_mode:
            place = image.new_empty_strided(image.shape, wanted[index])
        if is_dense(place) and _suits(source, place):
            after = source.next
            while after.op == "placeholder":
                after = after.next
            output.replace_input_with(
                result, marked_node(after, transposed, place, marked_node(after, new_buffer, place), source)
            )


def take_transposes(graph: Any) -> None:
    for node in graph.find_nodes(op="call_function", target=copied):
        node.target = transposed if _suits(node.args[1], value(node)) else copied
    _transpose_results(graph.output_node())
    graph.eliminate_dead_code()

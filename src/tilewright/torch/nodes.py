"""What the backend asks of the nodes of Inductor's graphs."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils._pytree import tree_leaves

from tilewright.autograd.norms import NORM, NORM_BACKWARD
from tilewright.ops.describe import OPERATIONS
from tilewright.ops.operation import OpKind

CONVERT = torch.ops.prims.convert_element_type.default

OURS = {getattr(torch.ops.tilewright, name).default: operation for name, operation in OPERATIONS.items()}

# Our own convolutions, without and with the transposed ones. Before the rewrite, a graph holds those into which padding
# or resampling has been folded.
FPROPS = {target for target, operation in OURS.items() if operation.kind is OpKind.FPROP}
LAYERS = FPROPS | {target for target, operation in OURS.items() if operation.kind is OpKind.TRANSPOSED}
CONVOLUTIONS = {torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default, *LAYERS}
NORMS = {NORM, NORM_BACKWARD}


def value(node: Node) -> Any:
    """A tensor with no memory that stands for the node's."""
    return node.meta["val"]


def same(first: Any, second: Any) -> bool:
    """Of sizes or shapes, whatever their symbols stand for."""
    return bool(statically_known_true(sym_eq(first, second)))


def lies_as(node: Any, other: Node) -> bool:
    """Whether an argument is a tensor with the other's shape and strides."""
    first, second = isinstance(node, Node) and node.meta.get("val"), value(other)
    return isinstance(first, torch.Tensor) and same((*first.shape, *first.stride()), (*second.shape, *second.stride()))


def is_dense(tensor: Any) -> bool:
    """Whether its elements fill their memory, in any order of dimensions."""
    axes = sorted(zip(tensor.shape, tensor.stride(), strict=True), key=lambda axis: hint(axis[1]))
    sizes, strides = [size for size, _ in axes], [stride for _, stride in axes]
    return all(same(sizes[index], 1) or same(stride, math.prod(sizes[:index])) for index, stride in enumerate(strides))


def is_for_each_channel(term: Any, image: Any, axis: int) -> bool:
    """Whether a tensor broadcasts to an image, and varies only along that axis of it."""
    if (first := image.dim() - term.dim()) < 0:
        return False
    sizes = enumerate(term.shape, first)
    return all(same(size, 1) or (each == axis and same(size, image.shape[axis])) for each, size in sizes)


def hint(size: Any) -> float:
    """What a size is in the call that is being compiled. One that depends on data counts as larger than any other."""
    known = size if isinstance(size, int) else size.node.hint
    return math.inf if known is None else int(known)


def depends_on_data(values: Any) -> bool:
    """Whether a size among these tensors' is known only once the graph runs, so that nothing may be asked about it."""
    tensors = [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]
    return any(hint(size) == math.inf for each in tensors for size in each.shape)


def base(node: Node) -> Node:
    """The node whose memory this one views, or else itself."""
    source = node.args[0] if node.target is operator.getitem else node
    return base(source.args[0]) if getattr(source.target, "is_view", False) else node


def measurers(node: Node) -> list[Node]:
    """The users that take only a size of it."""
    return [user for user in node.users if user.target == torch.ops.aten.sym_size.int]


def readers(node: Node) -> list[Node]:
    return [user for user in node.users if user not in measurers(node)]


def erase_unread(node: Node) -> None:
    """Erases a node that nothing reads, and so whatever only it has read."""
    unread = [node]
    while unread:
        if not (node := unread.pop()).users and not node._erased and node.op == "call_function":
            unread += node.all_input_nodes
            node.graph.erase_node(node)


def is_saved(node: Node) -> bool:
    """Whether a tensor is saved for the backward graph, and is otherwise read only by our calls."""
    others = [user for user in node.users if user.target not in OURS and user.target not in NORMS]
    if [user.op for user in others] != ["output"]:
        return False
    results, visible = tree_leaves(others[0].args), others[0].meta.get("user_visible_output_idxs")
    return visible is not None and not any(results[index] is node for index in visible)


def strided_view(source: Node, before: Node, *layout: Any) -> Node:
    """A new `as_strided` node. `layout` is its shape and strides, and perhaps its offset."""
    with source.graph.inserting_before(before), value(source).fake_mode:
        view = source.graph.call_function(torch.ops.aten.as_strided.default, (source, *layout))
        view.meta["val"] = value(source).as_strided(*layout)
    return view

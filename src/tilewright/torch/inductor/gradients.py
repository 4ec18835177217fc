"""Which of our calls give the gradients that a graph takes from one `aten::convolution_backward`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from tilewright.autograd.front import perform
from tilewright.autograd.products import operand_gradients
from tilewright.ops.describe import window
from tilewright.ops.op_call import OpCall
from tilewright.ops.operation import OpKind
from tilewright.ops.request import Request
from tilewright.torch.inductor.call_nodes import RESIDUAL, CallNode
from tilewright.torch.layer import Layer, dense_result, weight_and_bias
from tilewright.torch.nodes import CONVERT, NORMS, OURS, lies_as, value

# Among its results, after the input's gradient.
_OF_WEIGHT, _OF_BIAS = 1, 2


def _is_widened(node: Node) -> bool:
    """Whether a bf16 tensor is only converted to fp32. Rounding to fp16 could make an Inf, so that has to stay."""
    readers = [(each.target, *each.args[1:]) for each in node.users]
    return value(node).dtype == torch.bfloat16 and readers == [(CONVERT, torch.float32)]


def _channel_sums(backward: Node) -> Node | None:
    """The node that sums a bias's gradient. On a GPU, Inductor has taken that out of the `backward` call."""
    gradient = backward.args[0]
    others = [0, *range(2, value(gradient).dim())]
    for user in gradient.users:
        if (user.target, user.args[1:], user.kwargs) == (torch.ops.aten.sum.dim_IntList, (others,), {}):
            # The call that replaces the two stands where the backward one did, which must come before any reader.
            waiting = [each for each in user.users if each < backward]
            if all(each.target == CONVERT and min(each.users, default=backward) > backward for each in waiting):
                for each in waiting:
                    backward.append(each)
                return user
    return None


class Gradients:
    """`replaced` has the nodes that `compute` stands for. Images have their channels `last` or first."""

    def __init__(self, backward: Node, layer: Layer, last: bool) -> None:
        self._layer, self._last = layer, last
        self.replaced: dict[int, Node] = {user.args[1]: user for user in backward.users}
        both = layer.weight_and_bias_call(last) if _OF_WEIGHT in self.replaced else None
        if both and _OF_BIAS not in self.replaced and (sums := _channel_sums(backward)):
            self.replaced[_OF_BIAS] = sums
        self._both = both if _OF_BIAS in self.replaced else None
        summed = [_OF_WEIGHT, _OF_BIAS] if self._both else [_OF_WEIGHT]
        self._widens = all(index in self.replaced and _is_widened(self.replaced[index]) for index in summed)
        if self._widens:
            self.replaced |= {index: next(iter(self.replaced[index].users)) for index in summed}

    def _perform_wgrad(self, request: Request) -> Any:
        op_call, tensors, _ = OpCall.of(request)
        return perform(op_call.with_options(out_dtype="float32" if self._widens else None).request(tensors))

    def compute(self, gradient: Any, input: Any, weight: Any) -> list[Any]:
        factors = self._layer.op_call, input, weight, gradient
        each: list[Callable[[], Any]] = [
            operand_gradients(perform, *factors)[0],
            operand_gradients(self._perform_wgrad, *factors)[1],
            lambda: gradient.sum([0, *range(2, gradient.dim())]),
        ]
        if self._both:
            flat = self._perform_wgrad(self._both.request([gradient, input]))
            of_weight, of_bias = weight_and_bias(flat, dense_result(weight.shape, self._last))
            each[_OF_WEIGHT:] = lambda: of_weight, lambda: of_bias
        return [each[index]() for index in self.replaced]


def takes_a_residual(node: Any) -> bool:
    """Whether it is an input's gradient that nothing else reads, and whose sums reach every output."""
    if not isinstance(node, Node) or node.target not in OURS or OURS[node.target].kind is not OpKind.DGRAD:
        return False
    layer = CallNode(node)
    strides = window.integers("stride", layer.op_call.options["stride"], layer.operation.rank, least=1)
    return len(node.users) == 1 and layer.tensors[RESIDUAL] is None and max(strides) == 1


def fold_gradient_sums(graph: Any) -> None:
    """Where a tensor has two readers, its gradient is a sum. An input gradient's epilogue adds the other term, if
    Inductor would otherwise need a pass for that alone."""
    for add in graph.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor)[::-1]:
        if add.kwargs or not all(each.target in NORMS or each.target in OURS for each in add.users):
            continue
        for ours, other in (add.args, add.args[::-1]):
            if takes_a_residual(ours) and other is not ours and all(lies_as(each, add) for each in add.args):
                if value(ours).dtype == value(other).dtype:
                    add.prepend(ours)
                    ours.update_arg(RESIDUAL, other)
                    add.replace_all_uses_with(ours)
                    graph.erase_node(add)
                break

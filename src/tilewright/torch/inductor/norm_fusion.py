"""Folds what surrounds a norm into it: casts, a residual and an activation, with that activation's derivative.

It runs on the joint graph of the forward and the backward pass, before Inductor decides what to save. The backward
kernels work the activation's argument out again from the norm's input, so it is never stored.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Node, map_arg

from tilewright.autograd.norms import ARGUMENT_NAMES, NORM, NORM_BACKWARD, as_text, read
from tilewright.ops.describe import checks
from tilewright.problem.norm import IMAGES
from tilewright.torch.inductor.pointwise import activations_from
from tilewright.torch.inductor.slopes import derivative_at
from tilewright.torch.nodes import CONVERT, CONVOLUTIONS, erase_unread, lies_as, measurers, value

_CLONE = torch.ops.aten.clone.default

# Among the results.
_OUTPUT, _MEAN, _RSTD, _OF_RESIDUAL = 0, 1, 2, 3


class NormNode:
    """A call of `NORM` or `NORM_BACKWARD`, with its arguments by name."""

    def __init__(self, node: Node) -> None:
        self.node = node

    def __getitem__(self, name: str) -> Any:
        return (*self.node.args, None)[ARGUMENT_NAMES[self.node.target].index(name)]

    @property
    def options(self) -> Any:
        return read(self.node.target, self.node.args)[0]

    @property
    def images(self) -> list[Node | None]:
        return [self[name] for name in ARGUMENT_NAMES[self.node.target] if name in IMAGES]

    def result(self, index: int) -> Node | None:
        return next((each for each in self.node.users if each.args[1] == index), None)

    def change(self, **arguments: Any) -> None:
        for name, each in arguments.items():
            self.node.update_arg(ARGUMENT_NAMES[self.node.target].index(name), each)
        with value(self["input"]).fake_mode, torch.no_grad():
            self.node.meta["val"] = self.node.target(*map_arg(self.node.args, value))
        for user in self.node.users:
            user.meta["val"] = value(self.node)[user.args[1]]

    def change_options(self, **options: Any) -> None:
        self.change(options=as_text(self.options._replace(**options)))

    def move_before(self, other: Node) -> None:
        for each in (self.node, *self.node.users):
            other.prepend(each)


def _before_widening(node: Node) -> Node:
    is_widened = node.target == CONVERT and value(node).dtype == torch.float32
    return node.args[0] if is_widened and value(node.args[0]).dtype in (torch.float16, torch.bfloat16) else node


def _through_casts(node: Node) -> list[Node]:
    return [each for user in node.users for each in (_through_casts(user) if user.target == CONVERT else [user])]


def _backward_of(forward: NormNode) -> NormNode | None:
    """It is given the statistics before PyTorch would round them, and the gradient before PyTorch would copy it."""
    mean, rstd = forward.result(_MEAN), forward.result(_RSTD)
    found = [each for each in _through_casts(mean) if each.target == NORM_BACKWARD] if mean and rstd else []
    if len(found) != 1 or found[0] not in _through_casts(rstd) or NormNode(found[0])["weight"] is not forward["weight"]:
        return None
    gradient = (backward := NormNode(found[0]))["gradient"]
    backward.change(mean=mean, rstd=rstd, gradient=gradient.args[0] if gradient.target == _CLONE else gradient)
    erase_unread(gradient)
    return backward


def _narrowed(input: Node) -> Node:
    """The 16-bit tensor that a norm's input was widened from, if any. A copy that came between is made of that."""
    if input.target != _CLONE:
        return _before_widening(input)
    if (narrow := _before_widening(input.args[0])) is input.args[0]:
        return input
    with input.graph.inserting_after(input), value(narrow).fake_mode:
        copy = input.graph.call_function(input.target, (narrow,), input.kwargs)
        copy.meta = input.meta | {"val": input.target(value(narrow), **input.kwargs)}
    return copy


def _narrow_input(forward: NormNode, backward: NormNode | None) -> None:
    """Autocast runs a group norm in fp32, which the kernels do by themselves."""
    if (narrow := _narrowed(forward["input"])) is forward["input"]:
        return
    forward.change_options(out_dtype="float32")
    forward.change(input=narrow)
    if backward and (result := backward.result(0)):
        (cast, *others) = result.users
        if not others and cast.target == CONVERT and value(cast).dtype == value(narrow).dtype:
            backward.change(input=narrow)
            cast.replace_all_uses_with(result)


def _added(forward: NormNode, output: Node) -> tuple[Node, Node] | None:
    """The node that adds a residual to the output, and that residual. The norm must be able to wait for it."""
    add, *others = output.users
    if others or add.target != torch.ops.aten.add.Tensor or add.kwargs or not lies_as(add, output):
        return None
    residual = add.args[1] if add.args[0] is output else add.args[0]
    if residual is output or not lies_as(residual, output):
        return None
    can_wait = all(reader >= add for result in forward.node.users for reader in result.users)
    return (add, residual) if can_wait and value(residual).dtype == value(output).dtype else None


def _fuse_derivative(forward: NormNode, backward: NormNode, start: Node, residual: Node | None) -> None:
    """`start` is the activation's argument. A residual is read again only if a convolution saves it anyway."""
    before, bias, dtype = backward["gradient"], forward["bias"], value(forward["input"]).dtype
    if residual and not any(each.target in CONVOLUTIONS for each in residual.users):
        return
    if bias and value(bias).dtype != value(backward.node)[2].dtype:
        return
    if not (found := derivative_at(before, start, dtype)) or (residual and not lies_as(before, start)):
        return
    backward.change(gradient=_before_widening(found[0]), bias=bias, residual=residual)
    backward.change_options(activation=found[1])
    if residual and before.users and all(each < before for each in backward.node.all_input_nodes):
        backward.move_before(before)
        with before.graph.inserting_before(before):
            stored = before.graph.call_function(operator.getitem, (backward.node, _OF_RESIDUAL))
        stored.meta = before.meta | {"val": value(backward.node)[_OF_RESIDUAL]}
        before.replace_all_uses_with(stored)
    erase_unread(before)


def _fuse(forward: NormNode) -> None:
    if (
        not (output := forward.result(_OUTPUT))
        or forward.options.activation
        or forward["residual"]
        or forward.options.gives != "output"
    ):
        return
    _narrow_input(forward, backward := _backward_of(forward))
    end, residual = _added(forward, output) or (output, None)
    if backward:
        _fuse_derivative(forward, backward, end, residual)
        backward.change(gradient=_before_widening(backward["gradient"]))
    if residual:
        forward.move_before(end)
        forward.change(residual=residual)
    dtypes, activation = (value(forward["input"]).dtype, value(output).dtype), None
    for branch in [*activations_from(end, dtypes[0])] if not measurers(end) else []:
        if value(branch.end).dtype in dtypes and lies_as(branch.end, output):
            end, activation = branch.end, branch.activation if branch.activation.steps else None
    if end is not output:
        forward.change_options(activation=activation, out_dtype=checks.dtype_name(value(end).dtype))
        end.replace_all_uses_with(output)
        erase_unread(end)


def fuse_norms(graph: Any) -> None:
    for node in graph.find_nodes(op="call_function", target=NORM):
        _fuse(NormNode(node))
    graph.eliminate_dead_code()

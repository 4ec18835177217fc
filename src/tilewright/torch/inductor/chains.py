"""What follows a convolution or a product in a graph, as far as it fits our epilogue."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from tilewright.problem.activations import Activation
from tilewright.torch.inductor.pointwise import activations_from
from tilewright.torch.nodes import CONVERT, base, is_for_each_channel, measurers, readers, same, value

_aten = torch.ops.aten
_ADD, _SUBTRACT, _MULTIPLY, _DIVIDE = _aten.add.Tensor, _aten.sub.Tensor, _aten.mul.Tensor, _aten.div.Tensor
_SCALES = _MULTIPLY, _DIVIDE

# The layer's own bias (b), further shifts (s) and scales (m), as the epilogue can take them: it adds, scales and adds.
# Only a batch norm's mean and the bias before it are added to each other first.
_ORDERS = re.compile("b?s?m+s?|[bs]?s?")


@dataclass(frozen=True)
class Chain:
    """From `head` to `end`, whose channels lie along `axis`. A reshape and then a permutation may come on the way.

    `steps` are arithmetic with a number or with a value for each channel. The residual comes with the views before it.
    """

    head: Node
    end: Node
    axis: int
    has_bias: bool
    views: tuple[Node, ...] = ()
    steps: tuple[tuple[Any, Any], ...] = ()
    residual: tuple[Node, tuple[Node, ...]] | None = None
    activation: Activation | None = None
    activation_terms: tuple[Node, ...] = ()

    @property
    def operands(self) -> list[Node]:
        terms = [operand for _, operand in self.steps if isinstance(operand, Node)] + [*self.activation_terms]
        return [*terms, self.residual[0]] if self.residual else terms

    @property
    def measurers(self) -> set[Node]:
        """The `sym_size` nodes that read an intermediate result, which fusion removes."""
        found, waiting = set(), {self.head}
        while (node := min(waiting)) is not self.end:
            found.update(measurers(node))
            waiting = waiting - {node} | set(readers(node))
        return found

    @property
    def keeps_its_order(self) -> bool:
        """Whether the epilogue can take the steps as they come. Another order could make a NaN, or lose a rounding."""
        letters = "".join("m" if target in _SCALES else "s" for target, _ in self.steps)
        return bool(_ORDERS.fullmatch(f"b{letters}" if self.has_bias else letters))

    @property
    def stopped_by(self) -> str:
        return read_by(self.end)

    def terms(self, like: Any, bias: Any, tensors: Mapping[Node, Any]) -> tuple[Any, Any, Any]:
        """The epilogue's shift, alpha and bias, from the layer's own bias and the operands' tensors."""
        filters, alpha = value(self.head).shape[1], 1.0
        before: list[Any] = [bias] if self.has_bias else []
        after: list[Any] = []
        addends = before
        for target, operand in self.steps:
            term = tensors[operand].flatten().float() if isinstance(operand, Node) else operand
            if target in _SCALES:
                alpha, addends = alpha * (term if target == _MULTIPLY else 1 / term), after
            else:
                term = term if isinstance(operand, Node) else like.new_full((1,), term, dtype=torch.float32)
                addends.append((term if target == _ADD else -term).expand(int(filters)))
        if addends is before:
            before, after = before[:-1], before[-1:]
        return sum(before[1:], before[0]) if before else None, alpha, after[0] if after else None

    def residual_in(self, tensors: Mapping[Node, Any]) -> Any:
        """The residual's tensor, shaped as the head's result."""
        if self.residual is None:
            return None
        node, views = self.residual
        residual = tensors[node]
        for view in views[::-1]:
            if view.target == _aten.permute.default:
                residual = residual.movedim(list(range(residual.dim())), view.args[1])
            else:
                residual = residual.flatten(0, -2)
        return residual


def _reader_names(node: Node) -> Iterator[str]:
    for reader in readers(node):
        if reader.op == "output":
            yield "the graph's end"
        elif base(reader) is not reader:
            yield from _reader_names(reader)
        else:
            target = reader.meta.get("original_aten") or reader.target
            yield getattr(target, "overloadpacket", target).__name__.strip("_")


def read_by(node: Node) -> str:
    """What reads a node, by the names of PyTorch's operators before Inductor broke them up."""
    names = dict.fromkeys(_reader_names(node))
    return ", ".join(names) if len(names) < 2 else f"several readers: {', '.join(names)}"


def _viewed(chain: Chain, node: Node) -> Chain | None:
    before, after = value(chain.end), value(node)
    if node.target == _aten.permute.default and all(view.target != node.target for view in chain.views):
        axis = [each % after.dim() for each in node.args[1]].index(chain.axis)
    elif node.target == _aten.reshape.default and not chain.views and before.dim() == 2 <= after.dim():
        if not same(before.shape[-1], after.shape[-1]):
            return None
        axis = after.dim() - 1
    else:
        return None
    return replace(chain, end=node, axis=axis, views=(*chain.views, node))


def _combined(chain: Chain, node: Node) -> Chain | None:
    if node.target not in (_ADD, _SUBTRACT, _MULTIPLY, _DIVIDE) or node.kwargs:
        return None
    own, other = node.args if node.args[0] is chain.end or node.target in (_SUBTRACT, _DIVIDE) else node.args[::-1]
    if own is not chain.end or other is own or not same(value(node).shape, value(own).shape):
        return None
    step = replace(chain, end=node, steps=(*chain.steps, (node.target, other)))
    in_order = chain.residual is None and step.keeps_its_order
    if not isinstance(other, Node):
        if other == (1 if node.target in _SCALES else 0):
            return replace(chain, end=node)
        return step if in_order and other != 0 else None
    if not isinstance(operand := value(other), torch.Tensor) or operand.device != value(own).device:
        return None
    if is_for_each_channel(operand, value(own), chain.axis):
        return step if in_order else None
    if node.target != _ADD or chain.residual or (chain.views and not same(operand.shape, value(own).shape)):
        return None
    is_widened = other.target == CONVERT and operand.dtype == torch.float32
    if is_widened and value(other.args[0]).dtype == value(chain.head).dtype:
        other = other.args[0]
    fits = value(other).dtype in (value(chain.head).dtype, torch.float32)
    return replace(chain, end=node, residual=(other, chain.views)) if fits else None


def _longer(chain: Chain) -> Chain | None:
    if len(readers(chain.end)) != 1:
        return None
    (node,) = readers(chain.end)
    if getattr(node.meta.get("val"), "dtype", None) not in (value(chain.head).dtype, torch.float32):
        return None
    return replace(chain, end=node) if node.target == CONVERT else _viewed(chain, node) or _combined(chain, node)


def _chains(chain: Chain | None) -> Iterator[Chain]:
    while chain:
        yield chain
        yield from (
            replace(chain, end=each.end, activation=each.activation, activation_terms=each.terms)
            for each in activations_from(chain.end, value(chain.head).dtype, chain.axis)
        )
        chain = _longer(chain)


def _is_whole(chain: Chain) -> bool:
    """A wider result would take more traffic than the fusion saves. Sizes can be had only once the result is there."""
    return value(chain.end).dtype == value(chain.head).dtype and all(each > chain.end for each in chain.measurers)


def longest(head: Node, has_bias: bool, takes_sums: bool) -> Chain:
    """Its activation sums over the channels only if the head `takes_sums`."""
    whole = filter(_is_whole, _chains(Chain(head, head, 1, has_bias)))
    found = (each for each in whole if takes_sums or not (each.activation and each.activation.sums_channels))
    return max(
        found, key=lambda each: (each.end, each.activation is None, -len(each.activation_terms), -len(each.steps))
    )

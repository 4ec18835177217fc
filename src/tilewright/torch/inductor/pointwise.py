"""Finds an activation in a graph. Inductor has broken those up, so it is any run of arithmetic on one value.

After a convolution that arithmetic may also take terms for each channel, and sum over the channels.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.fx import Node

from tilewright.problem import activations
from tilewright.problem.activations import TERMS, Activation, channel_mean
from tilewright.torch.nodes import CONVERT, is_for_each_channel, readers, same, value

_aten = torch.ops.aten

MOST_NODES = 64


def _erf(x: Any) -> Any:
    size = 1 - 2 * activations.normal_tail(x * math.sqrt(2))
    return np.where(x < 0, -size, size)


def _power(base: Any, exponent: Any) -> Any:
    if abs(exponent) == 0.5:
        return np.sqrt(base) if exponent > 0 else 1 / np.sqrt(base)
    # The logarithm would make a NaN of this one negative number too.
    return np.where(base == -math.inf, math.inf, base) ** exponent if exponent % 1 else base**exponent


def _variance_and_mean(x: Any, _: Any) -> tuple[Any, Any]:
    distance = x - (mean := channel_mean(x))
    return channel_mean(distance * distance), mean


# As Inductor spells it. Our own takes half the steps.
_GELU = activations.traced(lambda x: x * 0.5 * (_erf(x * math.sqrt(0.5)) + 1))

_SAME_NAMES = "exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "tanh", "sin", "cos", "abs", "maximum", "minimum"
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(_aten, name): getattr(np, name) for name in (*_SAME_NAMES, "where")},
    **{getattr(_aten, name): getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge")},
    **{getattr(_aten, name): activations.NAMED[name] for name in ("relu", "sigmoid")},
    _aten.div: operator.truediv,
    _aten.reciprocal: lambda x: 1 / x,
    _aten.rsqrt: lambda x: 1 / np.sqrt(x),
    _aten.bitwise_and: operator.and_,
    _aten.bitwise_or: operator.or_,
    _aten.clamp_min: np.maximum,
    _aten.clamp_max: np.minimum,
    _aten.erf: _erf,
    _aten.pow.Tensor_Scalar: _power,
    CONVERT.overloadpacket: lambda x, dtype: x,
}

_REDUCTIONS: dict[Any, Callable[..., Any]] = {
    _aten.sum.dim_IntList: lambda x, *_: np.sum(x, axis=-1, keepdims=True),
    _aten.mean.dim: lambda x, *_: channel_mean(x),
    _aten.var_mean.correction: _variance_and_mean,
    _aten.var.correction: lambda *arguments: _variance_and_mean(*arguments)[0],
}

# They come with reductions, and change no value.
_PASSING: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((_aten.expand.default, _aten.clone.default), lambda x, *_: x),
    operator.getitem: operator.getitem,
}

_COMPARISONS = _aten.lt, _aten.le, _aten.gt, _aten.ge

# Ours are good to 1e-6 absolutely, which near their zeros is less than fp32 promises.
_ROUGH = _aten.erf, _aten.sin, _aten.cos, _aten.log, _aten.log2


def _packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def is_fp32_arithmetic(node: Node, dtype: Any) -> bool:
    """Whether the epilogue computes the same as this node, but for rounding to the layer's own `dtype`.

    Masks add as a logical or, other types have their own rounding, and keywords change what an operation means.
    """
    if not (node.target in _FUNCTIONS or _packet(node) in _FUNCTIONS) or node.kwargs:
        return False
    if _packet(node) in (_aten.bitwise_and, _aten.bitwise_or):
        return bool(value(node).dtype == torch.bool)
    return _packet(node) in _COMPARISONS or value(node).dtype in (dtype, torch.float32)


def followed(values: dict[Node, Any], nodes: Sequence[Node]) -> Any:
    """The last node's value, from those that the nodes start with."""
    functions = _FUNCTIONS | _REDUCTIONS | _PASSING
    for node in nodes:
        function = functions.get(node.target) or functions[_packet(node)]
        values[node] = function(*torch.fx.map_arg(node.args, values.__getitem__))
    return values[nodes[-1]]


def is_too_rough(nodes: Sequence[Node], dtype: Any) -> bool:
    def is_rough(node: Node) -> bool:
        return _packet(node) in _ROUGH or (_packet(node) is _aten.pow and node.args[1] % 1 and abs(node.args[1]) != 0.5)

    return dtype == torch.float32 and any(map(is_rough, nodes))


class Branch(NamedTuple):
    """Arithmetic on one tensor: its `nodes` in order, of which nothing else reads any but the last."""

    nodes: list[Node]
    activation: Activation
    terms: tuple[Node, ...]

    @property
    def end(self) -> Node:
        return self.nodes[-1]


class _Finder:
    """For a `start` whose channels lie along `axis`. Without one, there are no terms for each channel and no sums."""

    def __init__(self, start: Node, dtype: Any, axis: int | None) -> None:
        self._start, self._dtype, self._axis, self._example = start, dtype, axis, value(start)
        # For each node that is a function of the start, all those on the way to it.
        self._ways: dict[Node, set[Node]] = {start: set()}

    def _is_term(self, node: Node) -> bool:
        term = node.meta.get("val")
        if self._axis is None or not isinstance(term, torch.Tensor) or not term.is_floating_point():
            return False
        fits = term.device == self._example.device and term.itemsize in (2, 4)
        return fits and is_for_each_channel(term, self._example, self._axis)

    def _is_channel_sum(self, node: Node) -> bool:
        if node.target not in _REDUCTIONS or len(node.args) < 2 or node.args[1] is None:
            return False
        summed, axes, *keeps = node.args
        is_kept = (
            node.kwargs == {"correction": 0, "keepdim": True} if "var" in node.target.__name__ else keeps == [True]
        )
        is_whole = same(value(summed).shape, self._example.shape) and value(summed).is_floating_point()
        is_plain = is_whole and is_kept and node.kwargs.get("dtype") in (None, torch.float32)
        return is_plain and [each % self._example.dim() for each in axes] == [self._axis]

    def _follows(self, node: Node) -> bool:
        if node.target in _PASSING:
            is_wider = node.target == _aten.expand.default and not same(value(node).shape, self._example.shape)
            return self._axis is not None and node.args[0] in self._ways and not is_wider
        is_known = all(each in self._ways or self._is_term(each) for each in node.all_input_nodes)
        return is_known and (is_fp32_arithmetic(node, self._dtype) or self._is_channel_sum(node))

    def _branch(self, end: Node) -> Branch | None:
        nodes, result = sorted(self._ways[end]), value(end)
        is_closed = all(reader in self._ways[end] for node in nodes[:-1] for reader in readers(node))
        if not is_closed or end.target in _PASSING or not same(getattr(result, "shape", ()), self._example.shape):
            return None
        inputs = (each for node in nodes if node.target not in _PASSING for each in node.all_input_nodes)
        terms = tuple(dict.fromkeys(each for each in inputs if each not in self._ways))
        if len(terms) > len(TERMS) or is_too_rough(nodes, self._dtype):
            return None

        def function(x: Any, *given: Any) -> Any:
            return followed(defaultdict(int, zip((self._start, *terms), (x, *given), strict=True)), nodes)

        try:
            found = activations.traced(function, *TERMS[: len(terms)])
        except TypeError:
            return None
        return Branch(nodes, activations.named("gelu") if found == _GELU else found, terms)

    def branches(self) -> Iterator[Branch]:
        waiting = set(readers(self._start))
        while waiting and len(self._ways) < MOST_NODES:
            waiting.remove(node := min(waiting))
            if self._follows(node):
                self._ways[node] = {node}.union(*(self._ways.get(each, ()) for each in node.all_input_nodes))
                waiting.update(readers(node))
                if branch := self._branch(node):
                    yield branch


def branches(start: Node, dtype: Any, axis: int | None = None) -> Iterator[Branch]:
    """Each function of `start` that an epilogue can compute, in the graph's order. `dtype` is the layer's."""
    return _Finder(start, dtype, axis).branches()


def activations_from(start: Node, dtype: Any, axis: int | None = None) -> Iterator[Branch]:
    """Those through which all of `start`'s uses go."""
    return (each for each in branches(start, dtype, axis) if set(readers(start)) <= set(each.nodes))

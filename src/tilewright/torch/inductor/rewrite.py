"""Puts our operators in the place of a graph's convolutions, their gradients, and the products that gain by it.

It also gives the norms between them their layout.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node, map_arg

from tilewright.autograd import operators
from tilewright.autograd.norms import NORM
from tilewright.ops.describe import OPERATIONS
from tilewright.ops.op_call import OpCall
from tilewright.ops.permissions import Permissions
from tilewright.ops.request import DEFAULTS
from tilewright.problem import VECTOR_BYTES
from tilewright.runtime import emulation
from tilewright.runtime.engines import engine_for
from tilewright.torch.inductor.call_nodes import CallNode, call_nodes, takes_sums, with_activation
from tilewright.torch.inductor.chains import Chain, longest, read_by
from tilewright.torch.inductor.editing import Editor
from tilewright.torch.inductor.gradients import Gradients, fold_gradient_sums
from tilewright.torch.inductor.norm_fusion import NormNode
from tilewright.torch.inductor.prologues import fuse_prologues
from tilewright.torch.inductor.shuffles import fold_shuffle
from tilewright.torch.inductor.timing import is_timed, why_slower
from tilewright.torch.layer import Layer, why_not_faster, why_not_ours
from tilewright.torch.nodes import CONVOLUTIONS, LAYERS, NORMS, OURS, base, hint, is_saved, same, value

_aten = torch.ops.aten

# By whether the channels come last. A product has no such choice.
_LAYOUTS = {True: "NHWC", False: "NCHW", None: None}


def _in_a_row(nodes: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """The nodes that a convolution reaches, from neighbour to neighbour."""
    reached: set[Node] = set()
    for node in nodes:
        if node in reached or node.target in CONVOLUTIONS:
            reached.update(neighbours(node))
    return reached


def _is_channels_last(tensor: Any) -> bool:
    return bool(tensor.movedim(1, -1).is_contiguous() and not tensor.is_contiguous())


def _laid_out(tensor: Any, last: bool) -> Any:
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if last else tensor.contiguous()


def _suits_tma(image: Any) -> bool:
    """Whether its channels are adjacent, in aligned rows. They may be a slice of more."""
    starts = image.storage_offset(), *(stride for axis, stride in enumerate(image.stride()) if axis != 1)
    return same(image.stride(1), 1) and all(same(each * image.itemsize % VECTOR_BYTES, 0) for each in starts)


def _is_stored(node: Node) -> bool:
    """Otherwise Inductor computes it, and writes it in any layout at little cost."""
    return node.op != "call_function"


def _serves_only_norms(copy: Node) -> bool:
    """One that is saved for the backward graph counts, unless it keeps the values of an input that may then change."""
    return all(each.target in NORMS for each in copy.users) or (is_saved(copy) and not _is_stored(base(copy.args[0])))


class _Rewriter:
    """One pass over one graph, which replaces each layer that we take, together with the chain that fuses into it."""

    def __init__(self, graph: Any, always: bool) -> None:
        self._graph, self._always, nodes = graph, always, list(graph.nodes)
        # Channels-last is faster, but pays for its conversions only where convolutions follow each other.
        self._connected = _in_a_row(nodes, lambda node: node.users)
        self._connected |= _in_a_row(nodes[::-1], lambda node: node.all_input_nodes)
        self._editor = Editor(graph)

    def run(self) -> None:
        for node in list(self._graph.nodes):
            if node._erased:
                continue
            self._editor.refresh(node)
            if node.target == _aten.convolution_backward.default:
                self._replace_gradients(node)
            elif node.target in CONVOLUTIONS:
                self._replace_convolution(node)
            elif node.target in (_aten.mm.default, _aten.addmm.default):
                self._replace_product(node)
            elif node.target in NORMS:
                self._lay_out_norm(NormNode(node))
        # A residual may come from a layer that was replaced after the one that adds it.
        self._editor.refresh_all()

    def _takes(self, node: Node, layer: Layer, third: Any) -> bool:
        """Whether we run this layer. If not, the node keeps the reason, for `report`."""
        why = layer.why_not_ours(third)
        if not why and not self._always and (by_rule := why_not_faster(layer.input, layer.groups)):
            why = why_slower(node) if is_timed(layer) else by_rule
        if why:
            is_backward = node.target == _aten.convolution_backward.default
            node.meta["left_with_pytorch"] = layer, "_backward" if is_backward else "", why
        return not why

    def _fuse(self, chain: Chain, op_call: OpCall, operands: Sequence[Any], last: bool | None = None) -> None:
        """The operands are the two factors and the bias. An image's result has its channels `last` or first."""

        def fused(tensors: dict[Node, Any]) -> Any:
            first, second, bias = (each and tensors[each] for each in operands)
            shift, alpha, bias = chain.terms(first, bias, tensors)
            residual = chain.residual_in(tensors)
            if last and not _is_stored(operands[0]) and not _suits_tma(first):
                first = _laid_out(first, last)
            if last is not None and residual is not None:
                residual = residual[(None,) * (first.dim() - residual.dim())].movedim(1, -1 if last else 1)
            further = {name: tensors[each] for name, each in op_call.further.items()} | {"shift": shift}
            own = op_call._replace(further=further).with_options(out_layout=_LAYOUTS[last])
            own = with_activation(
                own, chain.activation, [tensors[each].flatten().float() for each in chain.activation_terms]
            )
            scales, alpha = (alpha, 1.0) if isinstance(alpha, torch.Tensor) else (None, alpha)
            result = operators.run(own._replace(alpha=alpha), [first, second, bias, scales, residual])
            return result.movedim(-1, 1) if last else result

        given = [*filter(None, operands), *op_call.further.values(), *chain.operands]
        results = [self._editor.traced(fused, given, before=chain.end)]
        call = results[0] if results[0].target in OURS else results[0].args[0]
        call.meta["stopped_by"] = chain.stopped_by
        with self._graph.inserting_before(chain.end):
            for view in chain.views:
                self._editor.changed.add(results[-1])
                results.append(self._graph.call_function(view.target, (results[-1], *view.args[1:])))
                self._editor.refresh(results[-1])
        for node in chain.measurers:
            node.update_arg(0, next(each for each in results if same(value(each).shape, value(node.args[0]).shape)))
        self._editor.put(results[-1], chain.end)
        fold_shuffle(self._editor, CallNode(call))

    def _replace_convolution(self, node: Node) -> None:
        operands, arguments = node.args[:3], map_arg(node.args, value)
        if node.target in LAYERS:
            op_call, (input, weight, _, *fused) = CallNode(node).op_call, arguments[:5]
            named = (op_call.options[name] for name in ("in_layout", "out_layout", "out_dtype"))
            is_bare = op_call.alpha == 1 and all(each is None for each in (*fused, op_call.activation, *named))
            is_bare = is_bare and op_call.further.keys() <= {"unsummed"}
            if not is_bare or input.dim() != weight.dim() or why_not_ours(input, weight):
                return
        else:
            layer = Layer(*arguments[:2], *arguments[3:])
            if not self._takes(node, layer, arguments[2]):
                return
            op_call = layer.op_call
        pays = node in self._connected
        chain = longest(node, has_bias=operands[2] is not None, takes_sums=takes_sums(op_call, arguments[0]))
        self._fuse(chain, op_call, operands, pays or _is_channels_last(value(node)))

    def _replace_product(self, node: Node) -> None:
        """Our bare products only tie with cuBLAS, and only on Hopper. The gain is the pass that fusing saves."""
        *bias, a, b = node.args
        if node.kwargs or why_not_ours(value(a), value(b)) or value(a).itemsize != 2:
            return
        engine = engine_for(value(a).device.index, emulation.chip)
        chain = longest(node, has_bias=bool(bias), takes_sums=False)
        aligned = all(isinstance(size, int) and size % 8 == 0 for size in value(b).shape)
        suits = aligned and all(value(each).shape == value(b).shape[1:] for each in bias)
        if suits and engine and engine.chip.target == "sm90" and (chain.activation or chain.residual):
            self._fuse(chain, OpCall(OPERATIONS["matmul"], DEFAULTS), [a, b, *bias, None][:3])

    def _copied(self, image: Node, last: bool, before: Node) -> Any:
        return self._editor.traced(lambda tensors: _laid_out(tensors[image], last), [image], before)

    def _lay_out_norm(self, norm: NormNode) -> None:
        """Its images all lie alike, and between convolutions channels-last, although PyTorch would have copied them."""
        copy = norm["input"]
        if copy.target == _aten.clone.default and _serves_only_norms(copy):
            self._editor.put(copy.args[0], copy)
        input = norm["input"]
        pays = norm.node in self._connected and not _is_stored(input)
        last = pays or _is_channels_last(value(input))
        for image in dict.fromkeys(filter(None, norm.images)):
            if not (value(image).movedim(1, -1) if last else value(image)).is_contiguous():
                norm.node.replace_input_with(image, self._copied(image, last, before=norm.node))
        norm.change()
        if norm.node.target == NORM and (output := norm.result(0)):
            norm.node.meta["stopped_by"] = read_by(output)
        self._editor.changed.update(norm.node.users)

    def _replace_gradients(self, node: Node) -> None:
        operands, (gradient, *arguments, _) = node.args[:3], map_arg(node.args, value)
        layer = Layer(*arguments[:2], *arguments[3:])
        if not self._takes(node, layer, gradient):
            return
        last = any(map(_is_channels_last, arguments[:2]))
        # After a stem, a norm's gradient would be far more to copy than the input is.
        is_normed = operands[0].target is operator.getitem and operands[0].args[0].target in NORMS
        copies_input = (
            not last
            and is_normed
            and _is_channels_last(gradient)
            and hint(gradient.numel()) > hint(layer.input.numel())
        )
        gradients = Gradients(node, layer, last := last or copies_input)

        def computed(tensors: dict[Node, Any]) -> list[Any]:
            gradient, input, weight = map(tensors.__getitem__, operands)
            return gradients.compute(
                _laid_out(gradient, last), _laid_out(input, last) if copies_input else input, weight
            )

        for new, old in zip(
            self._editor.traced(computed, operands, before=node), gradients.replaced.values(), strict=True
        ):
            self._editor.put(new, old)


def _permit(graph: Any, name: str, setting: Any) -> None:
    for layer in call_nodes(graph):
        if name in layer.operation.options:
            layer.change(layer.op_call.with_options(**{name: setting}), layer.tensors)


def rewrite(graph: Any, always: bool, permissions: Permissions) -> None:
    _Rewriter(graph, always).run()
    for name, setting in permissions.given.items():
        _permit(graph, name, setting)
    fold_gradient_sums(graph)
    fuse_prologues(graph)

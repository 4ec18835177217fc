"""Turns our operators in a graph into lines of Inductor's Python code, which call the objects of `sites.py`.

Inductor allocates each output, and reuses and frees it like its own.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_map, tree_map_only

from tilewright.autograd.norms import ARGUMENT_NAMES, NORM
from tilewright.problem.norm import RUNNING
from tilewright.torch.inductor.concatenations import copied, new_buffer, remove_concatenations, slice_of
from tilewright.torch.inductor.handovers import Handover, handovers
from tilewright.torch.inductor.norm_fusion import NormNode
from tilewright.torch.inductor.preactivations import fuse_later_activations, preactivation
from tilewright.torch.inductor.site_ir import (
    SiteKernel,
    Stored,
    buffers_and_arguments,
    laid_out,
    layout_of,
    new_tensor,
    operand_of,
    view_of,
)
from tilewright.torch.inductor.sites import Call, LeftLayer, NormCall, Operand, Transpose, Weights
from tilewright.torch.inductor.strides import expose_noop_copies
from tilewright.torch.inductor.transposes import as_matrices, take_transposes, transposed
from tilewright.torch.inductor.weights import Use, WeightBatch, weight_batches
from tilewright.torch.layer import Layer
from tilewright.torch.nodes import NORMS, OURS, is_saved, strided_view, value


def _lowering(function: Callable[..., Any], result: Any, *fixed: Any) -> Callable[..., Any]:
    """A node's target, which Inductor lowers as `function(result, *fixed, *arguments)`.

    Inductor also runs the graphs of branches and loops on tensors with no memory. Then it gives one like `result`.
    """

    def target(*arguments: Any) -> Any:
        if getattr(getattr(V.graph, "current_node", None), "target", None) is target:
            return function(result, *fixed, *arguments)
        return tree_map_only(torch.Tensor, lambda each: each.new_empty_strided(each.shape, each.stride()), result)

    target.__name__ = target.__qualname__ = function.__name__
    target._inductor_lowering_function = True  # type: ignore[attr-defined]
    return target


def _lower_weights(result: Any, batch: WeightBatch, examples: Sequence[Any], *lowered: Any) -> Any:
    buffers, operands = zip(*map(laid_out, lowered, examples), strict=True) if lowered else ((), ())
    starts = zip(operands, batch.sources, strict=True)
    offsets_bytes = [operand.offset_bytes + source.offset * operand.dtype.itemsize for operand, source in starts]
    return ir.TensorBox.create(SiteKernel(layout_of(result), buffers, Weights, (batch.jobs, offsets_bytes)))


def _lower_call(
    result: Any,
    stored: Stored,
    name: str,
    examples: Sequence[Any],
    further_results: Sequence[Handover],
    stopped_by: str,
    *lowered: Any,
) -> Any:
    """After its arguments may come the place for its result. Otherwise the site allocates that."""
    buffers, arguments = buffers_and_arguments(stored, examples, lowered[: len(examples)])
    for each in further_results:
        each.lowered = new_tensor(each.example)
    written = [stored.laid_out(each.lowered, each.example)[0] for each in further_results]
    layout, out = layout_of(result), operand_of(result)
    if places := lowered[len(examples) :]:
        layout, (buffer, out) = ir.NoneLayout(device=result.device), stored.laid_out(places[0], result)
        written.append(buffer)
    site = SiteKernel(layout, [*buffers, *written], Call, (arguments, out, stopped_by), name, examples[0].dtype)
    site.writes_to(written)
    return places[0] if places else ir.TensorBox.create(site)


def _lower_handover(result: Any, handover: Handover, call: Any) -> Any:
    return handover.lowered


def _lower_slice(result: Any, buffer: Any, *written: Any) -> Any:
    return view_of(buffer, result)


def _lower_copy(result: Any, place: Any, source: Any) -> Any:
    return lowering.copy_(place, source)


def _lower_transpose(result: Any, stored: Stored, image: Any, place: Any, source: Any) -> Any:
    buffers, (read, written) = buffers_and_arguments(stored, [image, result], [source, place])
    definition = (
        Operand(read.dtype, *as_matrices(image, result), read.offset_bytes),
        Operand(written.dtype, *as_matrices(result, image), written.offset_bytes),
    )
    SiteKernel(ir.NoneLayout(device=result.device), buffers, Transpose, definition).writes_to(buffers[1:])
    return place


_OF_CONCATENATIONS: dict[Any, Callable[..., Any]] = {
    new_buffer: new_tensor,
    slice_of: _lower_slice,
    copied: _lower_copy,
}


def _lower_norm(
    examples: Sequence[Any],
    stored: Stored,
    name: str,
    given: Sequence[Any],
    in_place: Mapping[int, int],
    moments: Handover | None,
    stopped_by: str,
    *lowered: Any,
) -> list[Any]:
    """A site can allocate only one result, so this one fills empty tensors, or the arguments that are `in_place`."""
    buffers, arguments = buffers_and_arguments(stored, given, lowered[: len(given)])
    results = [
        lowered[in_place[index]] if index in in_place else new_tensor(each) for index, each in enumerate(examples)
    ]
    written, operands = buffers_and_arguments(stored, examples, results)
    read, (known,) = buffers_and_arguments(stored, [moments and moments.example], [moments and moments.lowered])
    nothing, definition = ir.NoneLayout(device=examples[0].device), (arguments, known, operands, stopped_by)
    SiteKernel(nothing, [*buffers, *read, *written], NormCall, definition, name).writes_to(written)
    return results


def _update_in_place(norm: NormNode) -> dict[int, int]:
    """Takes over the copies of new running statistics into the graph's inputs. Gives each result's argument."""
    found = {}
    for index, name in enumerate(RUNNING, 3) if norm.node.target == NORM else ():
        if (result := norm.result(index)) and len(result.users) == 1:
            (copy,), running = result.users, norm[name]
            is_own = running.op == "placeholder" and set(running.users) == {norm.node, copy}
            if (
                is_own
                and copy.target == torch.ops.aten.copy_.default
                and not copy.users
                and value(running).stride() == (1,)
            ):
                norm.node.graph.erase_node(copy)
                found[index] = ARGUMENT_NAMES[NORM].index(name)
    return found


def _lower_left_layer(result: None, layer: Layer, suffix: str, why: str) -> None:
    def known(size: Any) -> Any:
        return 0 if isinstance(size, torch.SymInt) and free_unbacked_symbols(size) else size

    fields = vars(layer) | {"input": operand_of(layer.input), "weight": operand_of(layer.weight)}
    definition = tree_map(known, (list(fields.items()), suffix, why))
    SiteKernel(ir.NoneLayout(device=layer.input.device), [], LeftLayer, definition)


def _count_left_layer(node: Node) -> None:
    with node.graph.inserting_before(node):
        counter = node.graph.call_function(_lowering(_lower_left_layer, None, *node.meta["left_with_pytorch"]))
    # Nothing reads it, so it would otherwise count as dead code.
    counter.is_impure = lambda *_, **__: True


def _save_from(buffer: Node, weight: Node, use: Use) -> None:
    """The backward graph gets a job's result, so that Inductor does not compute the weight again."""
    output = buffer.graph.output_node()
    layout = value(weight).shape, use.strides, use.offset_bytes // value(buffer).itemsize
    output.replace_input_with(weight, strided_view(buffer, output, *layout))


def _prepare_weights(batch: WeightBatch, examples: Mapping[Node, list[Any]]) -> None:
    """Puts the batch before its first use. Each use then takes the batch's buffer, and its example says where in it."""
    first, sources = batch.uses[0].call, tuple(source.node for source in batch.sources)
    for constant in (each for each in sources if each > first):
        first.prepend(constant)
    saved = {weight: use for use in batch.uses if is_saved(weight := use.call.args[use.position])}
    dtype = next((value(each).dtype for each in saved), torch.uint8)
    with first.graph.inserting_before(first), value(first).fake_mode:
        buffer = value(first).new_empty(batch.bytes // dtype.itemsize, dtype=dtype)
        node = first.graph.call_function(_lowering(_lower_weights, buffer, batch, [*map(value, sources)]), sources)
    node.meta["val"] = buffer
    for weight in (each for each in saved if value(each).dtype == dtype):
        _save_from(node, weight, saved[weight])
    for call, position, strides, offset_bytes in batch.uses:
        examples[call][position] = operand_of(examples[call][position], offset_bytes)._replace(strides=strides)
        call.update_arg(position, node)


def _take_place(node: Node, result: Node | None) -> bool:
    """If a result has a place in a concatenation's buffer, that becomes its node's last argument."""
    if place := result and result.meta.get("place"):
        node.args = *node.args, place
    return bool(place)


def _lower_norms(graph: Any, stored: Stored, moments: Mapping[Node, Handover]) -> None:
    for node in [each for each in graph.nodes if each.target in NORMS]:
        name, given, results = node.target._opname, map_arg(node.args, value), [*value(node)]
        in_place, output = _update_in_place(NormNode(node)), NormNode(node).result(0)
        if _take_place(node, output):
            in_place[0], results[0] = len(given), value(output)
        fixed = name, given, in_place, moments.get(node), node.meta.get("stopped_by", "")
        node.target = _lowering(_lower_norm, results, stored, *fixed)


def launch_directly(graph: Any) -> None:
    """It starts with the fusions that no operator can stand for: further results, and results inside other tensors."""
    fuse_later_activations(graph)
    remove_concatenations(graph)
    take_transposes(graph)
    expose_noop_copies(graph)
    calls = [node for node in graph.nodes if node.target in OURS]
    for node in calls:
        node.args, node.kwargs = (*node.args, *node.kwargs.values()), {}
    stored, moments = Stored(), handovers(graph)
    examples = {node: [*map_arg(node.args, value)] for node in calls}
    for batch in weight_batches(graph):
        _prepare_weights(batch, examples)
    seconds = {node.args[0]: node for node in graph.find_nodes(op="call_function", target=preactivation)}
    for node in calls:
        further = [moments[node]] if node in moments else []
        if second := seconds.get(node):
            further.insert(0, Handover(value(second)))
            second.target = _lowering(_lower_handover, value(second), further[0])
        fixed = OURS[node.target].name, examples[node], further, node.meta.get("stopped_by", "")
        _take_place(node, node)
        node.target = _lowering(_lower_call, value(node), stored, *fixed)
    _lower_norms(graph, stored, moments)
    for node in list(graph.nodes):
        if node.op == "call_function" and node.target in _OF_CONCATENATIONS:
            node.target = _lowering(_OF_CONCATENATIONS[node.target], value(node))
        elif node.target is transposed:
            node.target = _lowering(_lower_transpose, value(node), stored, value(node.args[1]))
        elif "left_with_pytorch" in node.meta:
            _count_left_layer(node)
    graph.eliminate_dead_code()

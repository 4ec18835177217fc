"""Turns our operators in a graph into lines of Inductor's Python code, which call the objects of `sites.py`.

Inductor allocates each output, and reuses and frees it like its own.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.codegen.wrapper import pexpr
from torch._inductor.virtualized import V
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tilewright.autograd.norms import ARGUMENT_NAMES, NORM
from tilewright.runtime.arrays import PyTorch
from tilewright.torch.inductor.handovers import Handover, handovers
from tilewright.torch.inductor.norm_fusion import NormNode
from tilewright.torch.inductor.sites import Call, LeftLayer, NormCall, Operand, Site, Weights
from tilewright.torch.inductor.weights import Use, WeightBatch, weight_batches
from tilewright.torch.layer import Layer
from tilewright.torch.nodes import NORMS, OURS, is_saved, strided_view, value


def _expression(size: Any) -> Any:
    return V.graph.sizevars.simplify(size.node.expr) if isinstance(size, torch.SymInt) else size


def _text(part: Any, wrapper: Any) -> str:
    """Python's source for a part of a definition. The classes that it names are imported into the graph's code."""
    if isinstance(part, type):
        wrapper.add_import_once(f"from {part.__module__} import {part.__name__} as Tw{part.__name__}")
        return f"Tw{part.__name__}"
    if not isinstance(part, tuple | list):
        return pexpr(part) if isinstance(part, sympy.Expr) else repr(part)
    items = ", ".join(_text(each, wrapper) for each in part)
    if hasattr(part, "_fields"):
        return f"{_text(type(part), wrapper)}({items})"
    return f"({items},)" if len(part) == 1 else f"({items})"


class _SiteKernel(ir.ExternKernel):
    """A site in Inductor's IR. It is an instance of `kind`, whose constructor takes the `definition` and `others`."""

    def __init__(self, layout: Any, buffers: Sequence[Any], kind: type[Site], definition: Any, *others: Any) -> None:
        self._kind, self._others = kind, others
        self._definition = tree_map(_expression, definition)
        sizes = [each for each in tree_leaves(self._definition) if isinstance(each, sympy.Expr)]
        # As constant arguments, the symbols are passed on to whatever partition of the graph the site is put in.
        symbols = sorted({symbol for size in sizes for symbol in size.free_symbols}, key=str)
        super().__init__(None, layout, self.unwrap_storage(buffers), constant_args=symbols)
        self.name = V.graph.register_buffer(self)
        V.graph.register_operation(self)
        if not symbols and PyTorch().gpu(self.get_device()) is not None:
            # Inductor's own work leaves the other cores idle for a long time yet.
            plain = tree_map_only(sympy.Expr, int, self._definition)
            kind({}, str(self.get_device()), lambda: plain, *others).begin_compiling()

    def should_allocate(self) -> bool:
        return not isinstance(self.layout, ir.NoneLayout)

    def has_side_effects(self) -> bool:
        """A site with no output of its own writes to its arguments, or is there to be counted."""
        return not self.should_allocate()

    def codegen(self, wrapper: Any) -> None:
        site, symbols = f"tw_site_{wrapper.next_kernel_suffix()}", tuple(self.constant_args)
        definition = f"lambda {', '.join(map(str, symbols))}: {_text(self._definition, wrapper)}"
        arguments = "globals()", repr(str(self.get_device())), definition, *map(repr, self._others)
        wrapper.header.writeline(f"{site} = {_text(self._kind, wrapper)}({', '.join(arguments)})")
        names = [_passed(each) for each in self.inputs]
        if self.should_allocate():
            names.append(self.name)
        else:
            wrapper.writeline(f"{self.name} = None")
        wrapper.writeline(f"{site}({', '.join([_text(symbols, wrapper), *names])})")


def _is_plain_view(buffer: Any) -> bool:
    """Whether it is its buffer's elements at an offset. Otherwise it is a whole buffer, or a view as another type."""
    return isinstance(buffer, ir.ReinterpretView) and buffer.get_dtype() == V.graph.get_dtype(buffer.get_name())


def _passed(buffer: Any) -> str:
    return buffer.get_name() if _is_plain_view(buffer) else buffer.codegen_reference()


def _laid_out(lowered: Any, example: Any) -> tuple[Any, Operand]:
    """A lowered tensor in memory, with the strides that the graph gave it."""
    realized = ir.ExternKernel.require_exact_strides(lowered, [*map(_expression, example.stride())])
    buffer = ir.InputsKernel.unwrap_storage_for_input(ir.ExternKernel.realize_input(realized))
    offset = V.graph.sizevars.simplify(buffer.get_layout().offset) if _is_plain_view(buffer) else 0
    return buffer, _operand(example, offset * example.itemsize)


class _Stored:
    """Lays each lowered tensor out once. Inductor would store a cheap one again for each call that reads it."""

    def __init__(self) -> None:
        self._found: dict[int, tuple[Any, tuple[Any, Operand]]] = {}

    def laid_out(self, lowered: Any, example: Any) -> tuple[Any, Operand]:
        if id(lowered) not in self._found:
            # The tensor is kept too, so that no other gets its id.
            self._found[id(lowered)] = lowered, _laid_out(lowered, example)
        return self._found[id(lowered)][1]


def _operand(example: Any, offset_bytes: Any = 0) -> Operand:
    return Operand(example.dtype, tuple(example.shape), tuple(example.stride()), offset_bytes)


def _layout(example: Any) -> Any:
    sizes, strides = ([sympy.sympify(_expression(size)) for size in each] for each in (example.shape, example.stride()))
    return ir.FixedLayout(example.device, example.dtype, sizes, strides)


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
    buffers, operands = zip(*map(_laid_out, lowered, examples), strict=True) if lowered else ((), ())
    starts = zip(operands, batch.sources, strict=True)
    offsets_bytes = [operand.offset_bytes + source.offset * operand.dtype.itemsize for operand, source in starts]
    return ir.TensorBox.create(_SiteKernel(_layout(result), buffers, Weights, (batch.jobs, offsets_bytes)))


def _arguments(stored: _Stored, examples: Sequence[Any], lowered: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """A call's buffers, and its arguments as a definition has them.

    An example that is an `Operand` already lies in the buffer that is lowered in its place.
    """
    buffers, arguments = [], []
    for each, example in zip(lowered, examples, strict=True):
        if isinstance(example, torch.Tensor):
            each, example = stored.laid_out(each, example)
        if isinstance(example, Operand):
            buffers.append(each)
        arguments.append(example)
    return buffers, arguments


def _writes_to(site: _SiteKernel, buffers: Sequence[Any]) -> None:
    site.mutation_outputs = [ir.MutationOutput(ir.NoneLayout(device=site.get_device()), each, site) for each in buffers]


def _lower_call(
    result: Any,
    stored: _Stored,
    name: str,
    examples: Sequence[Any],
    moments: Handover | None,
    stopped_by: str,
    *lowered: Any,
) -> Any:
    buffers, arguments = _arguments(stored, examples, lowered)
    written = []
    if moments:
        moments.lowered = _new_tensor(moments.example)
        written.append(stored.laid_out(moments.lowered, moments.example)[0])
    others = name, examples[0].dtype, moments and moments.statistics
    site = _SiteKernel(_layout(result), [*buffers, *written], Call, (arguments, _operand(result), stopped_by), *others)
    _writes_to(site, written)
    return ir.TensorBox.create(site)


def _new_tensor(example: Any) -> Any:
    layout = _layout(example)
    return lowering.empty_strided(layout.size, layout.stride, dtype=example.dtype, device=example.device)


def _lower_norm(
    examples: Sequence[Any],
    stored: _Stored,
    name: str,
    given: Sequence[Any],
    in_place: Mapping[int, int],
    moments: Handover | None,
    stopped_by: str,
    *lowered: Any,
) -> list[Any]:
    """A site can allocate only one result, so this one fills empty tensors, or the arguments that are `in_place`."""
    buffers, arguments = _arguments(stored, given, lowered)
    results = [
        lowered[in_place[index]] if index in in_place else _new_tensor(each) for index, each in enumerate(examples)
    ]
    written, operands = _arguments(stored, examples, results)
    read, (known,) = _arguments(stored, [moments and moments.example], [moments and moments.lowered])
    nothing, definition = ir.NoneLayout(device=examples[0].device), (arguments, known, operands, stopped_by)
    _writes_to(_SiteKernel(nothing, [*buffers, *read, *written], NormCall, definition, name), written)
    return results


def _update_in_place(norm: NormNode) -> dict[int, int]:
    """Takes over the copies of new running statistics into the graph's inputs. Gives each result's argument."""
    found = {}
    for index, name in enumerate(("running_mean", "running_variance"), 3) if norm.node.target == NORM else ():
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

    input, weight, *options = vars(layer).values()
    definition = tree_map(known, (_operand(input), _operand(weight), options, suffix, why))
    _SiteKernel(ir.NoneLayout(device=input.device), [], LeftLayer, definition)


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
        examples[call][position] = _operand(examples[call][position], offset_bytes)._replace(strides=strides)
        call.update_arg(position, node)


def launch_directly(graph: Any) -> None:
    calls = [node for node in graph.nodes if node.target in OURS]
    for node in calls:
        node.args, node.kwargs = (*node.args, *node.kwargs.values()), {}
    examples = {node: [*map_arg(node.args, value)] for node in calls}
    for batch in weight_batches(graph):
        _prepare_weights(batch, examples)
    stored, moments = _Stored(), handovers(graph)
    for node in calls:
        name, stopped_by = OURS[node.target].name, node.meta.get("stopped_by", "")
        node.target = _lowering(_lower_call, value(node), stored, name, examples[node], moments.get(node), stopped_by)
    for node in [each for each in graph.nodes if each.target in NORMS]:
        fixed = node.target._opname, map_arg(node.args, value), _update_in_place(NormNode(node)), moments.get(node)
        node.target = _lowering(_lower_norm, value(node), stored, *fixed, node.meta.get("stopped_by", ""))
    for node in [each for each in graph.nodes if "left_with_pytorch" in each.meta]:
        _count_left_layer(node)
    graph.eliminate_dead_code()

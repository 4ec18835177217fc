"""Works out once all that an exported program does to its weights for our calls, and lays the filters out for them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Node, map_arg

from tilewright.autograd import operators
from tilewright.problem import Ints, Tensor, channels_last
from tilewright.torch.exported.programs import decomposed, editing, rebuilt
from tilewright.torch.inductor.call_nodes import WEIGHT, CallNode, described
from tilewright.torch.inductor.editing import new_node
from tilewright.torch.nodes import NORMS, OURS, erase_unread, same, value


def _stored(program: ExportedProgram) -> dict[str, Any]:
    """The weights that the program never changes, by their placeholders' names."""
    signature, tensors = program.graph_signature, program.state_dict | program.constants
    changed = {each.target for each in signature.output_specs}
    specs = (each for each in signature.input_specs if each.target not in changed)
    return {each.arg.name: tensors[each.target] for each in specs if isinstance(tensors.get(each.target), torch.Tensor)}


def _constant_nodes(graph: Any, stored: Mapping[str, Any]) -> set[Node]:
    found: set[Node] = set()
    for node in graph.nodes:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        is_plain = getattr(node.target, "namespace", "aten") in ("aten", "prims") and not is_random
        if node.name in stored or (node.op == "call_function" and is_plain and found.issuperset(node.all_input_nodes)):
            found.add(node)
    return found


def _computed(node: Node, stored: Mapping[str, Any], known: dict[Node, Any]) -> Any:
    if node.op == "placeholder":
        return stored[node.name].detach()
    if node not in known:
        arguments, keywords = map_arg((node.args, node.kwargs), lambda each: _computed(each, stored, known))
        known[node] = node.target(*arguments, **keywords)
    return known[node]


def _quickest_order(layer: CallNode) -> Ints | None:
    """The order of its weight's dimensions, the fastest first, that planning prefers. None is for its own."""
    weight, tensors = described(layer.operation.names[WEIGHT], layer.tensors[WEIGHT]), [*map_arg(layer.tensors, value)]
    examples = layer.op_call._replace(further=map_arg(dict(layer.op_call.further), value))

    def time_us(order: Ints | None) -> float:
        laid_out = Tensor.dense(weight.name, weight.dtype, weight.shape, order) if order else weight
        with tensors[WEIGHT].fake_mode:
            tensors[WEIGHT] = tensors[WEIGHT].new_empty_strided(laid_out.shape, laid_out.strides)
            # A result with no named layout follows its weight's.
            if not same(operators.run(examples, tensors).stride(), value(layer.node).stride()):
                return math.inf
        return sum(plan.predicted_us for plan in layer.best_plans(layer.op_call, layer.replacing(WEIGHT, laid_out)))

    # A transposed layer sums over its weight's first dimension.
    last = channels_last(len(weight.shape))
    return min([None, last, (0, *last[1:-1], 1)], key=time_us) if layer.operation.rank else None


class _Freezer:
    """One pass over a program of our own, whose `inputs` and `state` it keeps in step with the graph."""

    def __init__(self, program: ExportedProgram) -> None:
        self._graph, self._stored = program.graph, _stored(program)
        self.state, self.constants = dict(program.state_dict), dict(program.constants)
        self.inputs = dict(
            zip(self._graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True)
        )
        self._prepared: dict[tuple[Node, Ints | None], Node] = {}

    def _buffer(self, tensor: Any, like: Node) -> Node:
        name = next(
            name for count in itertools.count() if (name := f"prepared_{count}") not in self.state | self.constants
        )
        # Weights come before the user's inputs.
        with self._graph.inserting_before(next(each for each in self._graph.nodes if each.name not in self._stored)):
            node = self._graph.placeholder(f"b_{name}")
        node.target, node.meta["val"] = node.name, value(like).fake_mode.from_tensor(tensor, static_shapes=True)
        self.inputs[node] = InputSpec(InputKind.BUFFER, TensorArgument(node.name), name, persistent=True)
        self.state[name] = tensor
        return node

    def _worked_out(self, source: Node, order: Ints | None, call: Node) -> Node:
        """It is stored as a contiguous tensor, which saving and moving keep as it is, and the call takes a view."""
        tensor = _computed(source, self._stored, {})
        axes = order[::-1] if order else sorted(range(tensor.dim()), key=lambda axis: -tensor.stride(axis))
        node = self._buffer(tensor.permute(axes).clone(memory_format=torch.contiguous_format), source)
        back = [axes.index(axis) for axis in range(len(axes))]
        return node if back == sorted(back) else new_node(call, torch.ops.aten.permute.default, node, back)

    def _prepare(self, call: Node, position: int) -> None:
        source = call.args[position]
        order = _quickest_order(CallNode(call)) if call.target in OURS and position == WEIGHT else None
        if order or source.op != "placeholder":
            if (source, order) not in self._prepared:
                self._prepared[source, order] = self._worked_out(source, order, call)
            call.update_arg(position, self._prepared[source, order])

    def run(self) -> None:
        constant = _constant_nodes(self._graph, self._stored)
        for call in [each for each in self._graph.nodes if each.target in OURS or each.target in NORMS]:
            for position, source in enumerate(call.args):
                if isinstance(source, Node) and source in constant:
                    self._prepare(call, position)
        for source, _ in self._prepared:
            erase_unread(source)
        for node in [each for each in self.inputs if each.name in self._stored and not each.users]:
            target = self.inputs.pop(node).target
            (self.state if target in self.state else self.constants).pop(target)
            self._graph.erase_node(node)


def frozen(given: ExportedProgram) -> ExportedProgram:
    freezer = _Freezer(program := decomposed(given, {}))
    with editing(program):
        freezer.run()
    inputs = [freezer.inputs[each] for each in program.graph.find_nodes(op="placeholder")]
    return rebuilt(program, inputs, freezer.state, freezer.constants)

"""One of our operators in a graph: its arguments by name, and the plans that it would run."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch.fx import Node, map_arg

from tilewright.autograd import operators
from tilewright.kernels.core.plan import Plan
from tilewright.ops.describe import checks
from tilewright.ops.execute import call
from tilewright.ops.op_call import OpCall, Tensors
from tilewright.ops.request import Structure
from tilewright.planning.candidates import candidates
from tilewright.problem import Tensor
from tilewright.runtime import emulation
from tilewright.runtime.arrays import PyTorch
from tilewright.runtime.engines import engine_for
from tilewright.targets import Chip
from tilewright.torch.layer import why_not_there
from tilewright.torch.nodes import OURS, hint, value

# Among the five tensors of an `OpCall`.
INPUT, WEIGHT, BIAS, ALPHA, RESIDUAL = range(5)


def described(name: str, given: Any) -> Tensor:
    """A node, a traced tensor or a description, at the sizes of the call that is being compiled."""
    if isinstance(given, Tensor):
        return given
    example = value(given) if isinstance(given, Node) else given
    shape, strides = (tuple(int(hint(size)) for size in sizes) for sizes in (example.shape, example.stride()))
    return Tensor(name, checks.dtype_name(example.dtype), shape, strides)


@lru_cache(maxsize=256)
def _best_plans(structure: Structure, tensors: tuple[Tensor, ...], precision: str | None, chip: Chip) -> list[Plan]:
    problem, _ = call.describe_tensors(structure, {each.name: each for each in tensors}, precision)
    return [candidates(each, chip, uses_store=False)[0] for each in structure[0].pieces_on(problem, chip)]


class CallNode:
    """A call of one of `OURS`, whose `op_call` and five `tensors` hold nodes."""

    def __init__(self, node: Node) -> None:
        self.node, self.operation = node, OURS[node.target]
        self.op_call, tensors = operators.read(self.operation, (*node.args, *node.kwargs.values()))
        self.tensors = list(tensors)

    @property
    def chip(self) -> Chip | None:
        """The chip that would run it, unless it is empty."""
        result = value(self.node)
        engine = None if why_not_there(result) else engine_for(result.device.index, emulation.chip)
        return engine.chip if engine and 0 < hint(result.numel()) < torch.inf else None

    def replacing(self, position: int, tensor: Any) -> list[Any]:
        return [*self.tensors[:position], tensor, *self.tensors[position + 1 :]]

    def change(self, op_call: OpCall, tensors: Tensors) -> None:
        """The result must keep its shape and strides."""
        self.op_call, self.tensors = op_call, list(tensors)
        self.node.args, self.node.kwargs = operators.arguments(op_call, tensors), {}

    def best_plans(self, op_call: OpCall, tensors: Sequence[Any]) -> list[Plan]:
        """One for each piece, if it were this call. Inductor caches the answer, so stored winners have no say."""
        if not (chip := self.chip):
            return []
        out, dtype = described("out", self.node), value(self.tensors[INPUT]).dtype
        precision = op_call.precision or PyTorch().default_precision(dtype, self.operation.precision_flag)
        structure, _, arrays, _ = op_call.with_options(size=out.shape).request(tensors, out)
        return _best_plans(structure, tuple(map(described, structure[1], arrays)), precision, chip)


def call_nodes(graph: Any) -> list[CallNode]:
    return [CallNode(node) for node in graph.nodes if node.target in OURS]


def new_node(before: Node, target: Any, *arguments: Any) -> Node:
    """A call of one of PyTorch's operators, with its value."""
    with before.graph.inserting_before(before), value(before).fake_mode:
        node = before.graph.call_function(target, arguments)
        node.meta["val"] = target(*map_arg(arguments, value))
    return node

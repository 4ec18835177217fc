"""One of our operators in a graph: its arguments by name, and the plans that it would run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch.fx import Node

from tilewright.autograd import operators
from tilewright.kernels.core.plan import Plan
from tilewright.ops.describe import checks
from tilewright.ops.execute import call
from tilewright.ops.op_call import OpCall, Tensors
from tilewright.ops.request import Structure
from tilewright.planning.candidates import candidates
from tilewright.problem import VECTOR_BYTES, Tensor
from tilewright.problem.activations import TERMS, Activation
from tilewright.runtime import emulation
from tilewright.runtime.arrays import PyTorch
from tilewright.runtime.engines import engine_for
from tilewright.targets import Chip
from tilewright.torch.layer import why_not_there
from tilewright.torch.nodes import OURS, hint, same, value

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

    @property
    def is_plain_float(self) -> bool:
        """Whether it is a call of the backend's own making, or one just like those."""
        options, dtype = self.op_call.options, value(self.tensors[INPUT]).dtype
        has_named_types = options["in_layout"] or dtype.itemsize == 1 or value(self.node).dtype != dtype
        return not has_named_types and value(self.tensors[INPUT]).dim() == self.operation.rank + 2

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


def call_nodes(graph: Any) -> Iterator[CallNode]:
    """Each is read only when its turn comes, since a change to one may give the next new arguments."""
    return map(CallNode, [node for node in graph.nodes if node.target in OURS])


def takes_sums(op_call: OpCall, input: Any) -> bool:
    """Whether a norm over the channels pays in a layer. Only TMA's kernels have one in their epilogue.

    After any other it would be a pass of ours, and Inductor's is quicker.
    """
    return op_call.options["groups"] == 1 and same(input.shape[1] * input.itemsize % VECTOR_BYTES, 0)


def with_activation(op_call: OpCall, activation: Activation | None, terms: Sequence[Any]) -> OpCall:
    return op_call._replace(activation=activation, further={**op_call.further, **dict(zip(TERMS, terms, strict=False))})

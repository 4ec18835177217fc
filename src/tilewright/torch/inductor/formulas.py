"""Reads a tensor of a graph as an elementwise job on the graph's inputs, where it is one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from tilewright.ops.describe import checks
from tilewright.problem import Ints
from tilewright.problem.elementwise import Formula, Job
from tilewright.torch.nodes import CONVERT, value

_aten = torch.ops.aten

MOST_SOURCES, MOST_STEPS = 5, 32

# A job with one dimension is cut into runs of this shape, so that each thread has several loads in flight.
_RUN = 8, 32

_ARITHMETIC = {_aten.add: "add", _aten.sub: "subtract", _aten.mul: "multiply", _aten.div: "divide"}
_ARITHMETIC |= {_aten.neg: "negative", _aten.sqrt: "sqrt"}
_COPIES = CONVERT.overloadpacket, _aten.clone
_RESHAPES = _aten.reshape, _aten.view
_VIEWS = _aten.alias, _aten.expand, _aten.permute, _aten.select, _aten.slice, _aten.squeeze, _aten.unsqueeze

# From a node's tensor to the view of it that lines up with the job's result.
View = Callable[[Any], Any]


class Source(NamedTuple):
    """A job reads this input of the graph from `offset` elements on."""

    node: Node
    offset: int


class _NoJob(Exception):
    pass


def _is_written(node: Node) -> bool:
    """A job runs earlier than the nodes that it replaces, so its sources must hold still."""
    schemas = (getattr(user.target, "_schema", None) for user in node.users)
    return any(schema and schema.is_mutable for schema in schemas)


def _reshaped(tensor: Any, shape: Sequence[int]) -> Any:
    try:
        return tensor.view(shape)
    except (RuntimeError, ValueError):
        raise _NoJob from None


class _Reader:
    """Walks back from a node to the graph's inputs. Views are carried along, and applied to the inputs."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self.steps: list[tuple[Any, ...]] = []
        self.sources: list[Source] = []
        self.strides: list[Ints] = []

    def _step(self, *step: Any) -> int:
        if len(self.steps) == MOST_STEPS:
            raise _NoJob
        self.steps.append(step)
        return len(self.steps) - 1

    def _load(self, node: Node, viewed: Any) -> int:
        offset, strides = viewed.storage_offset() - value(node).storage_offset(), viewed.stride()
        if len(self.sources) == MOST_SOURCES or not all(type(each) is int for each in (offset, *strides)):
            raise _NoJob
        reach = sum((size - 1) * stride for size, stride in zip(viewed.shape, strides, strict=True))
        if reach >= 2**31 or _is_written(node):
            raise _NoJob
        self.sources.append(Source(node, offset))
        self.strides.append(strides)
        return self._step("load", checks.dtype_name(viewed.dtype))

    def read(self, node: Any, view: View) -> int:
        """The step that gives a node's elements, or a number."""
        if isinstance(node, int | float):
            return self._step("constant", float(node))
        tensor = node.meta.get("val") if isinstance(node, Node) else None
        if not isinstance(tensor, torch.Tensor) or tensor.device != self._device:
            raise _NoJob
        dtype, packet = checks.dtype_name(tensor.dtype), getattr(node.target, "overloadpacket", None)
        if dtype not in checks.FLOATS or not all(type(size) is int for size in tensor.shape):
            raise _NoJob
        if node.op in ("placeholder", "get_attr"):
            return self._load(node, view(tensor))
        if packet in _RESHAPES and node.target is not _aten.view.dtype:
            return self.read(node.args[0], lambda each: view(_reshaped(each, tensor.shape)))
        if packet in _VIEWS and len(node.all_input_nodes) == 1:
            return self.read(node.args[0], lambda each: view(node.target(each, *node.args[1:], **node.kwargs)))
        step = self._computed(node, packet, lambda each: view(each.expand(tensor.shape)))
        return step if dtype == "float32" else self._step("round", step, dtype)

    def _computed(self, node: Node, packet: Any, view: View) -> int:
        if packet in _COPIES:
            return self.read(node.args[0], view)
        if packet is _aten.full:
            return self.read(node.args[1], view)
        if packet in (_aten.reciprocal, _aten.rsqrt):
            divisor = self.read(node.args[0], view)
            divisor = self._step("sqrt", divisor) if packet is _aten.rsqrt else divisor
            return self._step("divide", self.read(1, view), divisor)
        # Keywords, and a third argument, change what an operation means.
        if packet not in _ARITHMETIC or node.kwargs or len(node.args) > 2:
            raise _NoJob
        return self._step(_ARITHMETIC[packet], *[self.read(each, view) for each in node.args])


def _in_three_dimensions(shape: Ints, order: Ints, strides: Sequence[Ints]) -> tuple[Ints, tuple[Ints, ...]]:
    """The sizes and each source's strides, the slowest first, with neighbours joined where every source allows."""
    axes: list[tuple[int, Ints]] = []
    for dimension in (each for each in order if shape[each] > 1):
        size, steps = shape[dimension], tuple(each[dimension] for each in strides)
        if axes and steps == tuple(axes[-1][0] * step for step in axes[-1][1]):
            axes[-1] = size * axes[-1][0], axes[-1][1]
        else:
            axes.append((size, steps))
    if len(axes) > 3:
        raise _NoJob
    middle, inner = _RUN
    if len(axes) == 1 and axes[0][0] % (middle * inner) == 0:
        size, steps = axes.pop()
        cuts = (inner, 1), (middle, inner), (size // (middle * inner), middle * inner)
        axes = [(count, tuple(pitch * step for step in steps)) for count, pitch in cuts]
    while len(axes) < 3:
        axes.insert(1, (1, (0,) * len(strides)))
    sizes, by_axis = zip(*axes[::-1], strict=True)
    return sizes, tuple(zip(*by_axis, strict=True))


def as_job(node: Node, order: Ints) -> tuple[Job, list[Source]] | None:
    """The job whose result is the node's, with its dimensions from the fastest to the slowest in this `order`."""
    tensor = value(node)
    reader = _Reader(tensor.device)
    try:
        with tensor.fake_mode:
            reader.read(node, lambda each: each)
        shape, strides = _in_three_dimensions(tuple(tensor.shape), order, reader.strides)
    except _NoJob:
        return None
    return Job(Formula(tuple(reader.steps), checks.dtype_name(tensor.dtype)), shape, strides), reader.sources

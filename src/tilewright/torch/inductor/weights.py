"""Gathers what a graph does to its weights alone into a few launches: norms' terms, casts, and channels-last filters.

Inductor would launch a kernel for each layer's terms, and our plans another for each filter that they must repack. The
work is still done in every call, so an edited weight is seen by the next one.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.fx import Node

from tilewright.kernels.passes.many_jobs import capacity
from tilewright.kernels.passes.repack import PACKED
from tilewright.ops.op_call import OpCall
from tilewright.problem import Ints, Tensor, channels_last, round_up
from tilewright.problem.activations import TERMS
from tilewright.problem.elementwise import Job
from tilewright.torch.inductor.call_nodes import ALPHA, BIAS, INPUT, WEIGHT, CallNode, call_nodes, described
from tilewright.torch.inductor.formulas import Source, as_job
from tilewright.torch.nodes import base, hint, is_saved, value

# The most that one launch writes. Its results are held until the last is used, and larger ones hide a launch anyway.
MOST_BYTES = 32 << 20

ALIGNMENT_BYTES = 256

# Among an operator's arguments: the bias and alpha, and then the shift and the activation's terms.
_TERMS = BIAS, ALPHA, *range(9, 10 + len(TERMS))


class Use(NamedTuple):
    """An argument of a call is a job's result, which has these strides."""

    call: Node
    position: int
    strides: Ints
    offset_bytes: int


@dataclass
class WeightBatch:
    """The jobs of one launch, all their sources in order, and the uses of their results in the graph's order."""

    device: Any
    jobs: list[Job] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)
    uses: list[Use] = field(default_factory=list)
    _offsets: dict[Any, int] = field(default_factory=dict)

    @property
    def bytes(self) -> int:
        return round_up(self.jobs[-1].offset_bytes + self.jobs[-1].bytes, ALIGNMENT_BYTES) if self.jobs else 0

    def has_room(self, job: Job) -> bool:
        formulas = [each.formula for each in (*self.jobs, job)]
        return len(formulas) <= capacity(formulas) and self.bytes + job.bytes <= MOST_BYTES

    def add(self, job: Job, sources: list[Source]) -> int:
        """Gives the offset of its result. Layers that share a weight share its job."""
        if (key := (job, *sources)) not in self._offsets:
            self._offsets[key] = self.bytes
            self.jobs.append(job._replace(offset_bytes=self.bytes))
            self.sources += sources
        return self._offsets[key]


def _prefers_channels_last(layer: CallNode) -> bool:
    """Whether planning says that a layer would read its weight in place if that were channels-last."""
    weight = described(layer.operation.names[WEIGHT], layer.tensors[WEIGHT])
    last = Tensor.dense(weight.name, weight.dtype, weight.shape, channels_last(len(weight.shape)))
    if weight.lies_as(last):
        return False
    # Layers that differ only in what they fuse are asked about once.
    options = layer.op_call.options | {"in_activation": None, "preactivation": False, "statistics": None}
    bare = OpCall(layer.operation, options, precision=layer.op_call.precision)
    plans = layer.best_plans(bare, [layer.tensors[INPUT], last])
    return all(each.name != PACKED for plan in plans for each in plan.workspace)


def _has_one_reader(node: Node) -> bool:
    return len(base(node).users) == 1 or (base(node) is node and is_saved(node))


def _jobs_for(layer: CallNode) -> Iterator[tuple[int, Ints, Job, list[Source]]]:
    """For each of a call's arguments that is worth a job: its position, its order of dimensions, and the job."""
    for position, argument in enumerate(layer.node.args):
        if position not in (WEIGHT, *_TERMS) or argument is None:
            continue
        example = value(argument)
        order = tuple(sorted(range(example.dim()), key=lambda dimension: hint(example.stride(dimension))))
        if not (found := as_job(argument, order)) or not 0 < found[0].bytes <= MOST_BYTES:
            continue
        if position == WEIGHT and layer.operation.rank and _prefers_channels_last(layer):
            order = channels_last(example.dim())
            if found := as_job(argument, order):
                yield position, order, *found
        # Inductor computes a tensor anyway if something else reads it.
        elif base(argument).op == "call_function" and _has_one_reader(argument):
            yield position, order, *found


def weight_batches(graph: Any) -> list[WeightBatch]:
    batches: list[WeightBatch] = []
    for layer in call_nodes(graph):
        # Only NVIDIA's chips take the kernel's tables of arguments.
        if layer.operation.kind.is_wgrad or not layer.chip or layer.chip.vendor != "nvidia":
            continue
        for position, order, job, sources in _jobs_for(layer):
            example = value(layer.node.args[position])
            if not batches or batches[-1].device != example.device or not batches[-1].has_room(job):
                batches.append(WeightBatch(example.device))
            strides = Tensor.dense("result", job.formula.dtype, tuple(example.shape), order).strides
            batches[-1].uses.append(Use(layer.node, position, strides, batches[-1].add(job, sources)))
    return batches

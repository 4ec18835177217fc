"""Gathers what a graph does to its weights alone into a few launches: norms' terms, casts, and channels-last filters.

Inductor would launch a kernel for each layer's terms, and our plans another for each filter that they must repack. The
work is still done in every call, so an edited weight is seen by the next one.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.fx import Node, map_arg

from tilewright.autograd import operators
from tilewright.kernels.passes.many_jobs import capacity
from tilewright.kernels.passes.repack import PACKED
from tilewright.ops.describe import checks
from tilewright.ops.execute import call
from tilewright.ops.op_call import OpCall
from tilewright.planning.candidates import candidates
from tilewright.problem import Ints, Tensor, channels_last, round_up
from tilewright.problem.elementwise import Job
from tilewright.runtime import emulation
from tilewright.runtime.arrays import PyTorch
from tilewright.runtime.engines import engine_for
from tilewright.targets import Chip
from tilewright.torch.inductor.formulas import Source, as_job
from tilewright.torch.layer import why_not_there
from tilewright.torch.nodes import OURS, base, hint, is_saved, value

# The most that one launch writes. Its results are held until the last is used, and larger ones hide a launch anyway.
MOST_BYTES = 32 << 20

ALIGNMENT_BYTES = 256

# Among an operator's arguments: the weight, and the bias, alpha and shift.
_WEIGHT, _TERMS = 1, (2, 3, 9)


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


def _described(name: str, example: Any) -> Tensor:
    """A traced tensor, at the sizes of the call that is being compiled."""
    shape, strides = (tuple(int(hint(size)) for size in sizes) for sizes in (example.shape, example.stride()))
    return Tensor(name, checks.dtype_name(example.dtype), shape, strides)


class _Layouts:
    """Asks planning whether a layer reads its weight in place if that is channels-last. Equal layers are asked once."""

    def __init__(self) -> None:
        self._answers: dict[Any, bool] = {}

    def _reads_in_place(self, op_call: OpCall, first: Tensor, weight: Tensor, out: Tensor, chip: Chip) -> bool:
        structure, _, tensors, precision = op_call.request([first, weight], out)
        if (key := (structure, *tensors, precision, chip)) not in self._answers:
            problem, _ = call.describe_tensors(structure, {each.name: each for each in tensors}, precision)
            plans = (candidates(each, chip, uses_store=False)[0] for each in op_call.operation.pieces_on(problem, chip))
            self._answers[key] = all(each.name != PACKED for plan in plans for each in plan.workspace)
        return self._answers[key]

    def prefers_channels_last(self, node: Node, chip: Chip) -> bool:
        operation = OURS[node.target]
        given, examples = operators.read(operation, map_arg(node.args, value))
        first, weight, out = map(_described, (*operation.names, "out"), (*examples[:2], value(node)))
        last = Tensor.dense(weight.name, weight.dtype, weight.shape, channels_last(len(weight.shape)))
        if weight.lies_as(last) or not out.size:
            return False
        precision = given.precision or PyTorch().default_precision(examples[0].dtype, operation.precision_flag)
        bare = OpCall(operation, given.options, precision=precision).with_options(size=out.shape)
        return self._reads_in_place(bare, first, last, out, chip)


def _has_one_reader(node: Node) -> bool:
    return len(base(node).users) == 1 or (base(node) is node and is_saved(node))


def _jobs_for(node: Node, chip: Chip, layouts: _Layouts) -> Iterator[tuple[int, Ints, Job, list[Source]]]:
    """For each of a call's arguments that is worth a job: its position, its order of dimensions, and the job."""
    for position, argument in enumerate(node.args):
        if position not in (_WEIGHT, *_TERMS) or argument is None:
            continue
        example = value(argument)
        order = tuple(sorted(range(example.dim()), key=lambda dimension: hint(example.stride(dimension))))
        if not (found := as_job(argument, order)) or not 0 < found[0].bytes <= MOST_BYTES:
            continue
        if position == _WEIGHT and OURS[node.target].rank and layouts.prefers_channels_last(node, chip):
            order = channels_last(example.dim())
            if found := as_job(argument, order):
                yield position, order, *found
        # Inductor computes a tensor anyway if something else reads it.
        elif base(argument).op == "call_function" and _has_one_reader(argument):
            yield position, order, *found


def _chip(node: Node) -> Chip | None:
    """The chip that would run this call's jobs, if any: only NVIDIA's take the kernel's tables of arguments."""
    engine = None if why_not_there(value(node)) else engine_for(value(node).device.index, emulation.chip)
    return engine.chip if engine and engine.chip.vendor == "nvidia" else None


def weight_batches(graph: Any) -> list[WeightBatch]:
    batches: list[WeightBatch] = []
    layouts = _Layouts()
    for node in graph.nodes:
        if node.target not in OURS or OURS[node.target].kind.is_wgrad or not (chip := _chip(node)):
            continue
        for position, order, job, sources in _jobs_for(node, chip, layouts):
            example = value(node.args[position])
            if not batches or batches[-1].device != example.device or not batches[-1].has_room(job):
                batches.append(WeightBatch(example.device))
            strides = Tensor.dense("result", job.formula.dtype, tuple(example.shape), order).strides
            batches[-1].uses.append(Use(node, position, strides, batches[-1].add(job, sources)))
    return batches

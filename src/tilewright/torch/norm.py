"""One of PyTorch's norms: whether we can take it, and how `report` describes it."""

from __future__ import annotations

from typing import Any

from tilewright.ops.execute.norm_call import PreparedNorm
from tilewright.records import Record, seen
from tilewright.torch.layer import kernel_names, record_operands, untimed_chip, why_not_these


def why_no_norm(input: Any, *others: Any) -> str | None:
    tensors = input, *(each for each in others if each is not None)
    if any(each.device != input.device for each in tensors):
        return "its operands differ in device"
    if input.dim() < 3:
        return "it has no pixels"
    return next(filter(None, (why_not_these([each]) for each in tensors)), None)


def why_norm_not_faster(input: Any) -> str | None:
    return f"our norm kernels have not been timed on {chip.target}" if (chip := untimed_chip(input)) else None


def norm_record(operation: str, input: Any, groups: int | None, ran_on: str, why: str, **fusion: Any) -> Record:
    """A norm has no weight's shape and no window. Without `groups`, each channel is one."""
    shape, _, dtype, layout = record_operands(input, input)
    groups = groups or (shape[1] if len(shape) > 1 else 1)
    return seen.enter(Record(operation, shape, (), dtype, layout, (), (), (), (), groups, ran_on, why, **fusion))


def fused_norm_record(prepared: PreparedNorm, input: Any, stopped_by: str) -> Record:
    """The record of a norm in a compiled graph."""
    problem = prepared.problem
    operation = ("batch_norm" if problem.across_samples else "group_norm") + (
        "_backward" if problem.is_backward else ""
    )
    fused = {"residual": "residual" in problem.tensors, "activation": problem.activation}
    fusion = {"fused": tuple(name for name, each in fused.items() if each), "stopped_by": stopped_by}
    return norm_record(operation, input, problem.groups, "tilewright", kernel_names(prepared.pieces), **fusion)

"""Decides, once for each distinct call of one of PyTorch's norms, where it runs, and prepares it if it is ours.

The shapes, types and strides of a norm's results depend on which of its kernels PyTorch would choose, and no function
says so. So PyTorch makes the first such call too, on copies of the running statistics, and its results are the pattern.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from tilewright.kernels.norms.layout import as_planes
from tilewright.ops.describe.norm import NormOptions, describe_norm
from tilewright.ops.execute.call import Call
from tilewright.ops.execute.kernel_call import Launcher
from tilewright.ops.execute.norm_call import copier, numbers_named, prepared_norm
from tilewright.problem import Tensor
from tilewright.problem.norm import IMAGES, RUNNING, Norm
from tilewright.runtime import emulation
from tilewright.runtime.arrays import PyTorch
from tilewright.torch.eager import contender
from tilewright.torch.eager.routes import Offer, Route, decided
from tilewright.torch.layer import why_not_there
from tilewright.torch.norm import norm_record, why_no_norm, why_norm_not_faster

_kind = PyTorch()
_STATISTICS, _GRADIENTS = ("output", "mean", "rstd", "reserve"), ("input_gradient", "weight_gradient", "bias_gradient")


class Overridden(NamedTuple):
    """One of PyTorch's operators: what `report` calls it, and our names for its arguments."""

    operation: str
    arguments: str

    @property
    def names(self) -> list[str]:
        return self.arguments.split()


_BATCH = Overridden("batch_norm", "input weight bias running_mean running_variance training momentum eps")
_SAVED = "weight running_mean running_variance mean rstd"

OVERRIDDEN = {
    "native_group_norm": Overridden("group_norm", "input weight bias samples channels pixels groups eps"),
    "native_group_norm_backward": Overridden(
        "group_norm_backward", "gradient input mean rstd weight samples channels pixels groups wanted"
    ),
    "native_batch_norm": _BATCH,
    "native_batch_norm_backward": Overridden("batch_norm_backward", f"gradient input {_SAVED} training eps wanted"),
    "cudnn_batch_norm": _BATCH,
    "cudnn_batch_norm_backward": Overridden("batch_norm_backward", f"input gradient {_SAVED} eps reserve"),
}


def _used(given: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """The names of the numbers and the tensors that our kernels read."""
    is_frozen, is_backward = not given.get("training", True), "gradient" in given
    updates = not is_frozen and not is_backward and given.get("running_mean") is not None
    numbers = ["eps", "momentum"] if updates else ["eps"] if is_frozen or not is_backward else []
    statistics = RUNNING if updates or is_frozen else ("mean", "rstd")
    return numbers, [
        name for name in ("input", "gradient", "weight", "bias", *statistics) if given.get(name) is not None
    ]


def _refusal(given: Mapping[str, Any], tensors: Mapping[str, Any]) -> str | None:
    input = tensors["input"]
    if not all(map(_kind.is_plain, tensors.values())):
        return "its operands are not plain memory"
    if len({given.get(name) is None for name in RUNNING}) > 1:
        return "it has only one of the running statistics"
    if "groups" in given and (given["samples"], given["channels"]) != input.shape[:2]:
        return "its sizes are not its input's"
    if not all(tensors[name].is_contiguous() for name in ("mean", "rstd", *RUNNING) if name in tensors):
        return "its statistics have gaps"
    return why_no_norm(*tensors.values()) or why_not_there(input)


def _described(name: str, tensor: Any) -> Tensor:
    return _kind.describe(name, _kind.signature(tensor))


def _problem(given: Mapping[str, Any], patterns: Sequence[Tensor | None]) -> Norm:
    """Every image lies as the first result does. The running statistics are updated in place."""
    numbers, names = _used(given)
    tensors = {name: _described(name, given[name]) for name in names}
    layout = patterns[0] or Tensor.dense("", "uint8", tensors["input"].shape, tuple(range(given["input"].dim()))[::-1])
    if as_planes(layout) is None:
        raise ValueError("its result's pixels are not evenly spaced")
    for name in (each for each in IMAGES if each in tensors and not tensors[each].lies_as(layout)):
        tensors[name] = Tensor(name, tensors[name].dtype, layout.shape, layout.strides)
    options = NormOptions(given.get("groups") or layout.shape[1], across_samples="groups" not in given)
    results = [each for each in patterns if each and each.size]
    results += [replace(tensors[name], name=f"new_{name}") for name in RUNNING if "momentum" in numbers]
    return replace(describe_norm(options, numbers_named(*numbers) | tensors), results=tuple(results))


def _prepared(
    problem: Norm,
    number_names: Sequence[str],
    tensors: Mapping[str, Any],
    patterns: Sequence[Tensor | None],
    pieces: list[Launcher],
) -> Call:
    """The norm as a call, which takes its numbers and its tensors in the order that they have here."""
    device, names, copiers = tensors["input"].device, [*tensors], []
    for tensor in (each for each in problem.inputs if each.name in IMAGES):
        if not _described("", tensors[tensor.name]).lies_as(tensor):
            copiers.append((names.index(tensor.name), copier(_kind.allocator(tensor, device))))
    allocators = [_kind.allocator(each, device) if each else lambda: None for each in patterns]
    everything = [*names, *(each and each.name for each in patterns)]
    used_numbers = [number_names.index(each.name) for each in problem.inputs if not each.shape]
    arrays = (name.removeprefix("new_") for name, each in problem.tensors.items() if each.shape)
    pick_arrays, address = operator.itemgetter(*map(everything.index, arrays)), _kind.address
    _, compute, launchers = prepared_norm(problem, _kind, device, emulation.chip)
    pieces += launchers

    def run(numbers: Sequence[float], given: Sequence[Any]) -> tuple[Any, ...]:
        operands = [*given, *(results := tuple(map(operator.call, allocators)))]
        for position, copy in copiers:
            operands[position] = copy(operands[position])
        compute([*map(numbers.__getitem__, used_numbers), *map(address, pick_arrays(operands))])
        return results

    return run


def norm_route(overridden: Overridden, arguments: Sequence[Any], always: bool, original: Callable[..., Any]) -> Route:
    given = dict(zip(overridden.names, arguments, strict=True))
    tensors = {name: given[name] for name in _used(given)[1]}
    record = partial(norm_record, overridden.operation, given["input"], given.get("groups"))
    if reason := _refusal(given, tensors):
        return Route(record("PyTorch", reason))
    if given["input"].is_cuda and contender.is_capturing():
        # The graph would keep the call that gives the pattern, beside ours.
        return Route(record("PyTorch", "it was first met during graph capture"), is_provisional=True)
    trial = {name: each.clone() if name in RUNNING and each is not None else each for name, each in given.items()}
    theirs = partial(original, *trial.values())
    names = _GRADIENTS if "gradient" in given else _STATISTICS
    patterns = [each if each is None else _described(name, each) for name, each in zip(names, theirs(), strict=False)]
    if any(each and each.name == "reserve" and each.size for each in patterns):
        return Route(record("PyTorch", "cuDNN keeps state of its own for the backward pass"))
    if not any(patterns):
        return Route(record("PyTorch", "it has no result"))
    try:
        problem = _problem(given, patterns)
    except (ValueError, TypeError) as error:
        return Route(record("PyTorch", str(error)))
    subject = [{"op": overridden.operation, "groups": problem.groups, "tensors": repr(problem.tensors)}]
    numbers = {name: each for name, each in trial.items() if isinstance(each, float)}
    operands = {name: each for name, each in trial.items() if torch.is_tensor(each)}
    offer = Offer(
        input=given["input"],
        is_backward=problem.is_backward,
        by_rule=why_norm_not_faster(given["input"]),
        record=record,
        problems=subject,
        arrays=[*operands.values()],
        prepare=partial(_prepared, problem, [*numbers], operands, patterns),
        numbers=[*numbers.values()],
    )
    return decided(offer, always, theirs)

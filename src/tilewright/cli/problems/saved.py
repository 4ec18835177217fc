"""The rows of a saved report that hold a call exactly, where the short form cannot: see ops/execute/saved_calls.py."""

from __future__ import annotations

import json
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from tilewright.cli.problems.case import Case, printable
from tilewright.cli.problems.settings import Given
from tilewright.cli.problems.values import quoted
from tilewright.kernels.norms.plan import NormPlan
from tilewright.kernels.passes.many_jobs import Batch
from tilewright.kernels.passes.softmax import SoftmaxPlan
from tilewright.kernels.passes.transpose import TransposePlan
from tilewright.lang import Launch
from tilewright.ops import options_text
from tilewright.ops.describe import OPERATIONS
from tilewright.ops.execute.saved_calls import SavedCall
from tilewright.ops.op_call import OpCall
from tilewright.ops.request import FURTHER
from tilewright.problem import Tensor
from tilewright.problem.elementwise import Formula, Job
from tilewright.problem.norm import Norm
from tilewright.targets import Chip

# Any values of these types will do, but for 0 and 1.
_NUMBERS = {"int32": 2, "float32": 0.5}


@contextmanager
def _as_saved() -> Iterator[None]:
    """Only a report writes these cells, so any fault in them is damage."""
    try:
        yield
    except (LookupError, AttributeError, ArithmeticError, AssertionError, RecursionError, json.JSONDecodeError):
        raise ValueError("a call's arrays or options are not as a report saves them: save it again") from None


def _tensor(name: str, dtype: str, shape: list[int], strides: list[int], alignment_bytes: int) -> Tensor:
    axes = zip(map(operator.index, shape), map(operator.index, strides), strict=True)
    return Tensor(name, dtype, (), (), operator.index(alignment_bytes)).with_axes(*axes)


def _norm(arrays: tuple[Tensor, ...], options: dict[str, Any]) -> Norm:
    first = len(arrays) - options["results"]
    return Norm(options["groups"], options["across_samples"], options["activation"], arrays[:first], arrays[first:])


def _jobs(options: dict[str, Any]) -> list[Job]:
    return [Job(Formula(*formula), *rest) for formula, *rest in options["jobs"]]


# From a call's arrays, its options and a chip.
_PLANS: dict[str, Callable[[Any, Any, Chip], Any]] = {
    "norm": lambda arrays, options, chip: NormPlan(_norm(arrays, options), chip),
    "prepare_weights": lambda arrays, options, chip: Batch(_jobs(options), chip),
    "softmax": lambda arrays, options, chip: SoftmaxPlan(arrays[0], arrays[1], chip),
    "transpose": lambda arrays, options, chip: TransposePlan(arrays[0], arrays[1], chip),
}


@dataclass(frozen=True)
class FixedCall:
    """A norm or a pass. It has only one plan, so there is nothing to tune or to explain."""

    name: str
    plan_on: Callable[[Chip], Any]

    def launches(self, chip: Chip) -> list[Launch]:
        with _as_saved():
            return list(self.plan_on(chip).launches)


def _case(call: SavedCall, options: dict[str, Any], name: str) -> Case:
    arrays = {each.name: each for each in call.arrays}
    numbers: dict[str, Any] = {name: _NUMBERS[dtype] for name, dtype in options.get("numbers", ())}
    further = {name: arrays[name] for name in FURTHER if name in arrays}
    asked: dict[str, Any] = {
        "activation": options.get("activation"),
        "precision": options.get("precision"),
        "further": further,
    }
    case = Case(OpCall(OPERATIONS[call.op], options, **asked, **numbers), arrays, name, name, "calls")
    if not case.result.size:
        raise ValueError("the call is empty")
    return case


def is_saved(given: Given) -> bool:
    return "arrays" in given


def saved_call(given: Given) -> Case | FixedCall:
    if (op := given.get("op", "")) not in OPERATIONS | _PLANS:
        raise ValueError(f"a saved call's op cannot be {quoted(op)}")
    with _as_saved():
        arrays = tuple(_tensor(name, *rest) for name, rest in json.loads(given["arrays"]).items())
        call = SavedCall(op, arrays, given["options"])
        options, name = options_text.from_text(call.options), printable(str(call))
        return FixedCall(name, partial(_PLANS[op], arrays, options)) if op in _PLANS else _case(call, options, name)

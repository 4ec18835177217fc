"""A problem's settings as one call of ours, whose arrays are only described."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tilewright.cli.problems import settings
from tilewright.cli.problems.settings import Given, OpName
from tilewright.cli.problems.values import TYPES
from tilewright.kernels.core.plan import Plan
from tilewright.ops.backward import gradient_calls
from tilewright.ops.describe import checks, operation_for
from tilewright.ops.describe.window import OPTIONS, resolve
from tilewright.ops.execute import call
from tilewright.ops.op_call import OpCall
from tilewright.ops.operation import Described, Operation, OpKind
from tilewright.ops.request import DEFAULTS, Request
from tilewright.planning import preferences
from tilewright.planning.candidates import candidates
from tilewright.problem import AnyProblem, Ints, Problem, Tensor, channels_last, row_major, sum_dtype
from tilewright.targets import Chip

MOST_ARRAY_BYTES = 2**40

# The most taps and phases. These catch a slip of the finger before it costs minutes. A report's layers have really run.
_LIMITS, _REPORTED_LIMITS = (2**16, 2**12), (2**31, 2**20)

_ORDERS = {"channels-last": channels_last, "channels-first": row_major, "row-major": row_major}
_ORDERS["column-major"] = lambda rank: (0, 1)


@dataclass(frozen=True, eq=False)
class Case:
    """A call with descriptions for its arrays. `arrays` has the two operands, then any others, and then any `out`.

    `text` is the problem's short form, or a saved call's description.
    """

    op_call: OpCall
    arrays: dict[str, Tensor]
    text: str = ""
    name: str = ""
    family: str = ""

    @property
    def operation(self) -> Operation:
        return self.op_call.operation

    def with_call(self, **changes: Any) -> Case:
        return replace(self, op_call=self.op_call._replace(**changes))

    def request(self, arrays: Mapping[str, Any]) -> Request:
        """On arrays with the names of its own."""
        tensors = [arrays.get(name) for name in (*self.operation.names, "bias", "alpha", "residual")]
        further = {name: arrays[name] for name in self.op_call.further}
        return self.op_call._replace(further=further).request(tensors, arrays.get("out"))

    @cached_property
    def _described(self) -> Described:
        return call.describe_tensors(self.request(self.arrays)[0], self.arrays, self.op_call.precision)

    @property
    def problem(self) -> Problem:
        return self._described[0]

    @property
    def result(self) -> Tensor:
        return self._described[1]

    @cached_property
    def pieces(self) -> list[AnyProblem]:
        """In order, and with any phases apart."""
        return list(self.operation.pieces(self.problem))

    def plans(self, chip: Chip) -> list[list[Plan]]:
        """For each piece, the best first."""
        pieces = self.operation.pieces_on(self.problem, chip, (current := preferences.current).forced)
        return [candidates(piece, chip, current.forced_for(piece)) for piece in pieces]

    @property
    def layout(self) -> str:
        return "channels-last" if self.operands[0].strides[1] == 1 else "channels-first"

    @property
    def operands(self) -> list[Tensor]:
        return [tensor for name, tensor in self.arrays.items() if name != "out"]

    @property
    def flops(self) -> int:
        return self.operation.flops(self.problem)

    @property
    def bytes(self) -> int:
        return sum(tensor.bytes for tensor in (*self.operands, self.result))


def _array(name: str, dtype: str, shape: Ints, layout: str | Ints) -> Tensor:
    if isinstance(layout, str):
        tensor = Tensor.dense(name, dtype, shape, _ORDERS[layout](len(shape)))
    elif len((tensor := Tensor(name, dtype, shape, layout)).strides) != len(shape):
        raise ValueError(f"{name}_layout must have {len(shape)} strides, not {len(layout)}")
    if (size_bytes := max(tensor.bytes, len(tensor.span_bytes) if tensor.bytes < 2**62 else 0)) > MOST_ARRAY_BYTES:
        raise ValueError(f"{name}, of shape {shape}, would take {size_bytes:.3g} bytes, and the limit is 2^40")
    return tensor


def _product(found: dict[str, Any], dtype: str) -> Case:
    m, n, k = (found[name] for name in "mnk")
    arrays = {"a": _array("a", dtype, (m, k), found["a"]), "b": _array("b", dtype, (k, n), found["b"])}
    return Case(OpCall(operation_for(OpKind.MATMUL, 0), DEFAULTS), arrays)


def _convolution(kind: OpName, found: dict[str, Any], dtype: str, most_taps: int, most_phases: int) -> Case:
    c, k, groups, taps = (found[name] for name in ("c", "k", "groups", "taps"))
    if c % groups or k % groups:
        raise ValueError(f"groups={groups} must divide c={c} and k={k}")
    if math.prod(taps) > most_taps:
        raise ValueError(f"a filter of {math.prod(taps)} taps is past the limit of {most_taps}")
    if (kind.is_transposed or kind.gradient) and math.prod(map(min, taps, found["stride"])) > most_phases:
        raise ValueError(f"stride {found['stride']} cuts taps {taps} into more phases than the limit of {most_phases}")
    if kind.is_transposed and isinstance(found["padding"], str):
        raise ValueError(f"a transposed convolution takes padding in numbers, not {found['padding']!r}")
    outer, inner = (c, k) if kind.is_transposed else (k, c)
    shapes = {"input": (found["n"], c, *found["size"]), "weight": (outer, inner // groups, *taps)}
    arrays = {
        name: _array(name, dtype, shape, found[f"{name}_layout"] or found["layout"]) for name, shape in shapes.items()
    }
    options = DEFAULTS | {name: found[name] for name in (*OPTIONS, "output_padding", "winograd") if name in found}
    if isinstance(options["padding"], str):
        window = found["stride"], found["padding"], found["dilation"], "zeros"
        options["padding"] = resolve(shapes["input"], shapes["weight"], *window)[1]
    return Case(OpCall(operation_for(kind.layer, kind.rank), options), arrays)


def _with_weight_as(case: Case, dtype: str) -> Case:
    name = case.operation.names[1]
    return replace(case, arrays=case.arrays | {name: replace(case.arrays[name], dtype=dtype)})


def _with_epilogue(bare: Case, found: dict[str, Any]) -> Case:
    options = bare.op_call.options | {"out_dtype": TYPES.get(found["out_dtype"]), "accumulate": found["accumulate"]}
    case = bare.with_call(options=options, activation=found["activation"], alpha=found["alpha"], beta=found["beta"])
    arrays, result, dtype = dict(case.arrays), bare.with_call(options=options).result, case.operands[0].dtype
    output = _array("output", result.dtype, result.shape, found["output_layout"] or result.strides)
    if found["bias"]:
        wide = next((each for each in (dtype, result.dtype) if each in checks.FLOATS), sum_dtype(dtype))
        arrays["bias"] = Tensor.dense("bias", wide, (result.shape[1],), (0,))
    if found["beta"]:
        arrays["residual"] = replace(output, name="residual")
    if not output.lies_as(result):
        arrays["out"] = replace(output, name="out")
    return replace(case, arrays=arrays)


def _gradient(layer: Case, kind: OpName, found: dict[str, Any]) -> Case:
    (input, weight), wanted = layer.operands, layer.arrays[str(kind.gradient)]
    output = _array("output", input.dtype, layer.result.shape, found["output_layout"] or found["layout"])
    calls, reached = gradient_calls(layer.op_call, input.shape, weight.shape, output.shape)
    op_call, pick = calls[0 if wanted is input else 1]
    operands = pick([input, weight, replace(output, shape=(*output.shape[:2], *reached)) if reached else output])
    named = zip(op_call.operation.names, operands, strict=True)
    case = Case(op_call, {name: replace(each, name=name) for name, each in named})
    if found[f"{kind.gradient}_layout"] and not case.result.lies_as(wanted):
        raise ValueError(f"a gradient is laid out like its operands, so {kind} cannot take this {kind.gradient}_layout")
    return case


def printable(text: str) -> str:
    """Control characters would steer the terminal. The two joiners are part of words and of emoji."""
    return "".join(each if each.isprintable() or each in "\u200c\u200d" else " " for each in text)


def case_of(given: Given) -> Case:
    """Raises ValueError or TypeError if the settings are no problem that we can run."""
    kind, found = settings.read(given)
    dtype, text = TYPES[found["dtype"]], settings.short_form(kind, found)
    limits = _REPORTED_LIMITS if settings.REPORTED in given else _LIMITS
    case = _convolution(kind, found, dtype, *limits) if kind.rank else _product(found, dtype)
    case = _with_weight_as(case, TYPES.get(found.get("weight_dtype") or "", dtype))
    case = _gradient(case, kind, found) if kind.gradient else _with_epilogue(case, found)
    name, family = (printable(given.get(key, "")) for key in settings.LABELS)
    precision = found["precision"] if dtype == "float32" else None
    case = replace(case.with_call(precision=precision), text=text, name=name or text, family=family or "problems")
    _array("output", case.result.dtype, case.result.shape, "row-major")
    return case

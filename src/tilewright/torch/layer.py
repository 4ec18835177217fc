"""One of PyTorch's convolutions: whether we can take it, and how `report` describes it."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tilewright.ops.describe import OPERATIONS, checks, operation_for, window
from tilewright.ops.execute.call import Prepared
from tilewright.ops.execute.kernel_call import Launcher
from tilewright.ops.op_call import OpCall
from tilewright.ops.operation import OpKind
from tilewright.ops.permissions import Permissions
from tilewright.ops.request import DEFAULTS
from tilewright.problem import Ints, Problem, Tensor, channels_last, row_major
from tilewright.records import Record, Settings, seen
from tilewright.runtime import emulation
from tilewright.runtime.arrays import PyTorch
from tilewright.runtime.engines import gpu, why_no_kernels
from tilewright.targets import Chip
from tilewright.torch.nodes import depends_on_data


@dataclass
class Layer:
    """The arguments that `aten::convolution` and its backward share, which may be no call that we have."""

    input: Any
    weight: Any
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    transposed: bool
    output_padding: Sequence[int]
    groups: int
    permissions: Permissions = field(default=Permissions(), kw_only=True)

    @property
    def name(self) -> str:
        return (OpKind.TRANSPOSED if self.transposed else OpKind.FPROP).named(self.weight.dim() - 2)

    @property
    def window(self) -> dict[str, Any]:
        lists = {name: tuple(getattr(self, name)) for name in ("stride", "padding", "dilation", "output_padding")}
        return lists | {"groups": self.groups}

    @property
    def op_call(self) -> OpCall:
        return OpCall(OPERATIONS[self.name], DEFAULTS | self.window | self.permissions.given)

    def weight_and_bias_call(self, last: bool) -> OpCall | None:
        """One call for both their gradients, where its kernel would usually sum the bias's on its way.

        It takes the output's gradient and the input, which have their channels `last` or first.
        """
        if self.transposed or self.input.itemsize != 2 or not (last or self.groups > 1):
            return None
        options = DEFAULTS | self.window | {"size": tuple(self.weight.shape), "out_layout": "NHWC" if last else "NCHW"}
        return OpCall(operation_for(OpKind.WGRAD_AND_BIAS, self.weight.dim() - 2), options)

    def why_no_problem(self, *others: Any) -> str | None:
        input, tensors = self.input, [self.input, self.weight, *(each for each in others if each is not None)]
        if any((each.device, each.dtype) != (input.device, input.dtype) for each in tensors):
            return "its operands differ in device or type"
        if self.name not in OPERATIONS or input.dim() != self.weight.dim():
            return "it is not a batch in one to three dimensions"
        return why_not_these(tensors)

    def why_not_ours(self, *others: Any) -> str | None:
        return self.why_no_problem(*others) or why_not_there(self.input)

    def is_channels_last(self, bias: Any = None) -> bool:
        """As PyTorch's results would be. That depends on which of its kernels it would choose, so it is asked."""
        backend = torch._C._select_conv_backend(
            self.input, self.weight, bias, transposed=self.transposed, **self.window
        )
        input, weight = self.input, self.weight
        if weight.dim() == 3:
            input, weight = input.new_empty(1, 1, 1, 1), weight.unsqueeze(2)
        return torch._C._conv_determine_backend_memory_format(input, weight, backend) != torch.contiguous_format

    def problem(self, suffix: str, bias: Any, **operands: Tensor) -> Settings:
        """The operands go by their roles in this layer: input, weight or output."""
        (n, c, *size), (outer, inner, *taps) = self.input.shape, self.weight.shape
        sizes = {
            "n": n,
            "c": c,
            "k": inner * self.groups if self.transposed else outer,
            "size": (*size,),
            "taps": (*taps,),
        }
        precision = PyTorch().default_precision(self.input.dtype, "conv") or "ieee"
        types = {"dtype": checks.dtype_name(self.input.dtype), "precision": precision, "bias": int(bias is not None)}
        window = {name: value for name, value in self.window.items() if self.transposed or name != "output_padding"}
        types |= {"winograd": 1} if self.permissions.winograd else {}
        types |= {"accumulate": "fp16"} if self.permissions.accumulate == "fp16" and not suffix else {}
        return {"op": self.name + suffix} | sizes | window | types | _layouts(operands)

    def record(self, suffix: str, ran_on: str, why: str, problems: Sequence[Settings] = ()) -> Record:
        operands = record_operands(self.input, self.weight)
        return seen.enter(
            Record(self.name + suffix, *operands, **self.window, ran_on=ran_on, why=why, _problems=tuple(problems))
        )


def record_operands(input: Any, weight: Any) -> tuple[Ints, Ints, str, str]:
    """A record's shapes, type and layout."""
    last = input.dim() > 1 and input.movedim(1, -1).is_contiguous()
    layout = "channels-first" if input.is_contiguous() else "channels-last" if last else "strided"
    return tuple(input.shape), tuple(weight.shape), checks.dtype_name(input.dtype), layout


def _fused(problem: Problem, shuffles: bool) -> tuple[str, ...]:
    if (epilogue := problem.epilogue).norm:
        return ("norm sums",)
    terms = "shift", "alpha", "bias", "residual", "preactivation", "activation"
    steps = {
        "prologue": problem.prologue,
        f"{problem.padding_mode} padding": problem.padding_mode != "zeros",
        "shuffle": shuffles,
        **{name: getattr(epilogue, name) for name in terms},
        "statistics": epilogue.moments,
    }
    return tuple(name for name, is_there in steps.items() if is_there)


def call_record(op_call: OpCall, prepared: Prepared, tensors: Sequence[Any], stopped_by: str) -> Record:
    """The record of a call in a compiled graph, from its two operands and its output."""
    operation, problem, (first, second, out) = op_call.operation, prepared.problem, tensors
    # A gradient's record has the input and the weight of its layer.
    if operation.kind.is_wgrad:
        layer = second, problem.weight
    else:
        layer = out if operation.kind is OpKind.DGRAD else first, second
    record = Record(
        operation.name,
        *record_operands(*layer),
        stride=problem.stride,
        padding=tuple(before if before == after else (before, after) for before, after in problem.padding),
        output_padding=window.integers("output_padding", op_call.options.get("output_padding", 0), problem.rank, 0),
        dilation=problem.dilation,
        groups=problem.groups,
        ran_on="tilewright",
        why=kernel_names(prepared.pieces),
        fused=_fused(problem, op_call.options["shuffle"] != 1),
        stopped_by=stopped_by,
    )
    return seen.enter(record)


def kernel_names(pieces: Sequence[Launcher]) -> str:
    """A record's `why`, for a call that is ours."""
    kernels = ["the tuner's choice" if piece.will_tune else piece.needed_plans()[0].kernel for piece in pieces]
    return "by " + ", ".join(dict.fromkeys(kernels or ["a sum"]))


def described(tensor: Any) -> Tensor:
    return Tensor("operand", "uint8", tuple(tensor.shape), tensor.stride())


def _layouts(operands: dict[str, Tensor]) -> Settings:
    """One name if it gives all their strides."""
    for name, last in (("channels-first", False), ("channels-last", True)):
        if all(each.strides == dense_result(each.shape, last).strides for each in operands.values()):
            return {"layout": name}
    return {f"{role}_layout": each.strides for role, each in operands.items()}


def why_not_these(tensors: Sequence[Any]) -> str | None:
    if (dtype := checks.dtype_name(tensors[0].dtype)) not in checks.FLOATS:
        return f"it is in {dtype}"
    if depends_on_data(tensors):
        return "its sizes depend on data"
    return "it is empty" if any(0 in each.shape for each in tensors) else None


def why_not_there(tensor: Any) -> str | None:
    if tensor.is_cuda:
        if reason := why_no_kernels(tensor.device.index):
            warnings.warn(f"tilewright leaves the layers on {tensor.device} with PyTorch: {reason}", stacklevel=1)
        return reason
    return None if tensor.is_cpu and emulation.chip else f"it is on the {tensor.device.type.upper()}"


def untimed_chip(tensor: Any) -> Chip | None:
    """The tensor's chip, unless that is Hopper or is emulated."""
    chip = gpu(tensor.device.index).chip if tensor.is_cuda and not emulation.chip else None
    return chip if chip and chip.target != "sm90" else None


def why_not_faster(tensor: Any, groups: int) -> str | None:
    """Why a layer that we can run stays with PyTorch untimed. Off Hopper only grouped ones win widely enough."""
    if (chip := untimed_chip(tensor)) and chip.vendor == "amd":
        return "our kernels have never run on an AMD card"
    return f"our dense kernels have not been timed on {chip.target}" if chip and groups == 1 else None


def why_not_ours(*tensors: Any) -> str | None:
    return why_not_these(tensors) or why_not_there(tensors[0])


def dense_result(shape: Sequence[int], last: bool) -> Tensor:
    return Tensor.dense("result", "uint8", tuple(shape), (channels_last if last else row_major)(len(shape)))


def weight_and_bias(flat: Any, weight: Tensor) -> tuple[Any, Any]:
    """Splits the result of `weight_and_bias_call` into the two gradients, which then share no memory.

    The bias's is copied by multiplying it by 1, since Inductor would drop a `clone`.
    """
    return flat.as_strided(weight.shape, weight.strides), flat[-weight.shape[0] :] * 1

"""A case on PyTorch tensors: random operands for it, our call, and PyTorch's way to the same result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import tilewright
from tilewright.autograd.activation import activate
from tilewright.cli.problems import Case
from tilewright.ops.operation import OpKind
from tilewright.ops.request import DEFAULTS
from tilewright.problem import VECTOR_BYTES, Tensor
from tilewright.problem.activations import CHANNEL_NORMS

# A call takes the operands in the order of `Case.operands`.
Call = Callable[..., Any]
Operands = Sequence[Any]

# 8-bit operands are drawn with this deviation, which fills int8's range.
EIGHT_BIT_DEVIATION = 32


def random_like(tensor: Tensor, device: str, scale: float = 1.0) -> Any:
    """It is no better aligned than the description is, since a winner holds for one alignment."""
    offset = tensor.alignment_bytes % VECTOR_BYTES // tensor.itemsize
    values = torch.randn(offset + len(tensor.span_bytes) // tensor.itemsize, device=device)
    values = values.mul_(EIGHT_BIT_DEVIATION).clamp_(-127, 127) if tensor.itemsize == 1 else values.mul_(scale)
    return values.to(getattr(torch, tensor.dtype)).as_strided(tensor.shape, tensor.strides, offset)


def weight_scale(case: Case) -> float:
    """It keeps the sums near 1."""
    return float(max(case.pieces[0].terms, 1) ** -0.5)


def random_operands(case: Case, device: str) -> Operands:
    return [
        random_like(each, device, weight_scale(case) if index == 1 else 1) for index, each in enumerate(case.operands)
    ]


def _in_pytorchs_order(case: Case, function: Call, padding: Any) -> Call:
    """A function of the two operands and the bias. Our side and the peer's both pay for just this one wrapper."""
    options, kind = case.op_call.options | {"padding": padding}, case.operation.kind
    window = [options[each] for each in case.operation.options if each not in DEFAULTS and each != "size"]
    if kind is OpKind.DGRAD:
        return lambda gradient, weight: function(options["size"], weight, gradient, *window)
    if kind is OpKind.WGRAD:
        return lambda gradient, input: function(input, options["size"], gradient, *window)
    return lambda x, w, bias=None, **keywords: function(x, w, bias, *window, **keywords)


def even_padding(case: Case) -> tuple[int, ...] | None:
    """The padding as PyTorch spells it, if it can."""
    pads = case.op_call.options.get("padding", ())
    return tuple(before for before, _ in pads) if all(before == after for before, after in pads) else None


def ours(case: Case) -> Call:
    function = getattr(tilewright.grad if case.operation.kind.is_gradient else tilewright, case.operation.name)
    defaults = DEFAULTS | {"alpha": 1, "activation": None, "precision": None}
    given = case.op_call.options | case.op_call._asdict()
    if keywords := {name: given[name] for name, default in defaults.items() if given[name] != default}:
        function = partial(function, **keywords)
    call = _in_pytorchs_order(case, function, even_padding(case) or case.op_call.options.get("padding"))
    if not case.arrays.keys() & {"residual", "out"}:
        return call
    names, out = list(case.arrays)[2:], case.arrays.get("out")

    def with_more_arrays(x: Any, w: Any, *rest: Any) -> Any:
        new = [x.new_empty_strided(out.shape, out.strides, dtype=getattr(torch, out.dtype))] if out else []
        return call(x, w, beta=case.op_call.beta, **dict(zip(names, [*rest, *new], strict=True)))

    return with_more_arrays


def _padded_apart(case: Case, function: Call) -> Call:
    """For padding that PyTorch's own argument cannot give."""
    pads, kind, mode = case.op_call.options["padding"], case.operation.kind, case.op_call.options["padding_mode"]
    if kind is OpKind.TRANSPOSED:
        raise ValueError(f"PyTorch has no transposed convolution with uneven padding, so {case.text} has no peer")
    pad = partial(F.pad, pad=[side for sides in pads[::-1] for side in sides], mode=mode.replace("zeros", "constant"))
    if kind is OpKind.DGRAD:
        n, c, *size = case.op_call.options["size"]
        window = case.op_call.options["stride"], 0, case.op_call.options["dilation"], case.op_call.options["groups"]
        shape = n, c, *(extent + sum(sides) for extent, sides in zip(size, pads, strict=True))
        inner = ..., *(slice(before, before + extent) for extent, (before, _) in zip(size, pads, strict=True))
        return lambda gradient, weight: function(shape, weight, gradient, *window)[inner]
    call = _in_pytorchs_order(case, function, 0)
    if kind is OpKind.WGRAD:
        return lambda gradient, input: call(gradient, pad(input))
    return lambda x, *rest: call(pad(x), *rest)


def _pytorchs_sums(case: Case) -> Call:
    if not case.operation.rank:
        return lambda a, b, bias=None: torch.matmul(a, b) if bias is None else torch.addmm(bias, a, b)
    function = getattr(torch.nn.grad if case.operation.kind.is_gradient else F, case.operation.name)
    before = tuple(side for side, _ in case.op_call.options["padding"])
    if case.op_call.options["padding_mode"] == "zeros" and (even_padding(case) or _only_unused_differs(case)):
        return _in_pytorchs_order(case, function, before)
    return _padded_apart(case, function)


def _only_unused_differs(case: Case) -> bool:
    """With a stride, the padding at the end may be less than that at the start and still give the same outputs."""
    problem = case.problem
    if case.operation.kind.is_transposed:
        return False
    each_axis = zip(problem.input_size, problem.padding_before, problem.reach, problem.stride, strict=True)
    return problem.output_size == tuple(
        (size + 2 * pad - reach - 1) // step + 1 for size, pad, reach, step in each_axis
    )


def _pytorchs_activation(activation: Any) -> Call:
    name, *parameters = activation if isinstance(activation, tuple) else [activation]
    if in_place := getattr(F, f"{name}_", None):
        return lambda y: in_place(y, *parameters)
    if name in CHANNEL_NORMS:
        return lambda y: activate(activation, y.movedim(1, -1)).movedim(-1, 1)
    return partial(activate, activation)


def pytorchs(case: Case) -> Call:
    """It leaves `alpha` to the weight, and gives the operands' type."""
    sums, out = _pytorchs_sums(case), case.arrays.get("out")
    has_residual, beta, name = "residual" in case.arrays, case.op_call.beta, case.op_call.activation
    if not (has_residual or name or out):
        return sums
    activation: Call = _pytorchs_activation(name) if name else lambda y: y

    def call(*operands: Any) -> Any:
        y = activation(sums(*operands[:-1]).add_(operands[-1], alpha=beta) if has_residual else sums(*operands))
        return y.new_empty_strided(out.shape, out.strides).copy_(y) if out else y

    return call

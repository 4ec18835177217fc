"""Runs a problem given in the command's short form, and gives a float64 result that owes the command nothing."""

import torch
import torch.nn.functional as F
from support import TOLERANCES, exact_conv, exact_transposed

import tilewright as tw
from tilewright.ops.operation import OpKind
from tilewright.ops.request import DEFAULTS


def operands_of(case, place):
    """By name. The second is scaled, to keep the sums near 1."""
    operands = {}
    for index, each in enumerate(case.operands):
        length, scale = len(each.span_bytes) // each.itemsize, case.pieces[0].terms ** -0.5 if index == 1 else 1
        memory = place.randn(length, dtype=getattr(torch, each.dtype), scale=scale)
        operands[each.name] = memory.as_strided(each.shape, each.strides)
    return operands


def _options(case):
    """Those that are not at their defaults."""
    options = case.op_call.options
    return {name: options[name] for name in case.operation.options if options[name] != DEFAULTS.get(name)}


def ours(case, operands):
    (first, second, *_), op_call, options = operands.values(), case.op_call, _options(case)
    options["precision"] = op_call.precision
    if case.operation.kind is OpKind.DGRAD:
        return getattr(tw.grad, case.operation.name)(options.pop("size"), second, first, **options)
    if case.operation.kind is OpKind.WGRAD:
        return getattr(tw.grad, case.operation.name)(second, options.pop("size"), first, **options)
    options |= {"residual": operands.get("residual"), "beta": op_call.beta, "activation": op_call.activation}
    return getattr(tw, case.operation.name)(first, second, operands.get("bias"), **options)


def _exact_sums(kind, first, second, size=None, out_dtype=None, **window):
    if kind is OpKind.MATMUL:
        return first @ second
    if not kind.is_gradient:
        return (exact_transposed if kind is OpKind.TRANSPOSED else exact_conv)(first, second, **window)
    leaf = first.new_zeros(size, requires_grad=True)
    output = exact_conv(leaf, second, **window) if kind is OpKind.DGRAD else exact_conv(second, leaf, **window)
    return torch.autograd.grad(output, leaf, first)[0]


def exact(case, operands):
    wide, op_call = {name: each.double() for name, each in operands.items()}, case.op_call
    result = _exact_sums(case.operation.kind, *map(wide.get, case.operation.names), **_options(case))
    if "bias" in wide:
        result = result + wide["bias"].view(-1, *[1] * case.operation.rank)
    if "residual" in wide:
        result = result + op_call.beta * wide["residual"]
    return getattr(F, op_call.activation)(result) if op_call.activation else result


def tolerance(case):
    if case.result.dtype == "int32":
        return 0
    return TOLERANCES["tf32" if case.op_call.precision == "tf32" else getattr(torch, case.result.dtype)]

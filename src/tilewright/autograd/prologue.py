"""A convolution's prologue as PyTorch sees it: its own arithmetic on the input, which it can differentiate or trace."""

from __future__ import annotations

import torch

from tilewright.autograd.derivatives import activate
from tilewright.ops.describe import checks, layouts
from tilewright.ops.describe.fusions import PROLOGUE_TERMS, check_term
from tilewright.ops.op_call import OpCall
from tilewright.ops.request import Request
from tilewright.problem import activations


def is_in(request: Request, op_call: OpCall) -> bool:
    """The terms are among the request's arrays, and the activation is among the options of its `OpCall`."""
    (_, names, *_), *_ = request
    return op_call.options.get("in_activation") is not None or any(name in names for name in PROLOGUE_TERMS)


def applied(request: Request) -> Request:
    """The same call with no prologue, on an input that has been through it."""
    (_, names, *_), _, arrays, _ = request
    op_call, (input, *others), out = OpCall.of(request)
    rank, layout, activation = op_call.operation.rank, op_call.options["in_layout"], op_call.options["in_activation"]
    checks.dtype("an input with a prologue", checks.dtype_name(input.dtype), checks.FLOATS)
    if not torch.compiler.is_dynamo_compiling():
        activations.resolved(activation)
    value = (layouts.from_layout(input, layout) if layout else input).float()
    sizes = value.shape[0] if value.dim() == rank + 2 else 1, value.shape[-1 - rank]
    for name, term in zip(names, arrays, strict=True):
        if name in PROLOGUE_TERMS:
            check_term(name, tuple(term.shape), checks.dtype_name(term.dtype), *sizes)
            shaped = term.reshape(*term.shape[:-1][: value.dim() - rank - 1], -1, *[1] * rank)
            value = value * shaped if name == "in_scale" else value + shaped
    value = (value if activation is None else activate(activation, value)).to(input.dtype)
    first = layouts.to_layout(value, layout) if layout else value
    return op_call._replace(further={}).with_options(in_activation=None).request([first, *others], out)

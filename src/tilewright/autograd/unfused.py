"""The fused steps that have no derivative of ours, by PyTorch's own arithmetic, which it can differentiate or trace.

Each function takes one step out of a call, and makes the simpler call that is left.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F

from tilewright.autograd import statistics
from tilewright.autograd.activation import activate, sums_channels
from tilewright.ops.describe import OPERATIONS, layouts, window
from tilewright.ops.describe.fusions import PROLOGUE_TERMS
from tilewright.ops.op_call import OpCall, Tensors
from tilewright.ops.operation import OpKind
from tilewright.ops.request import DEFAULTS
from tilewright.problem.activations import TERMS

# From a call and its five tensors to its results.
Perform = Callable[[OpCall, Tensors], Sequence[Any]]


def _without(op_call: OpCall, names: Sequence[str]) -> OpCall:
    return op_call._replace(further={name: each for name, each in op_call.further.items() if name not in names})


def _prologue(perform: Perform, op_call: OpCall, tensors: Tensors) -> Sequence[Any]:
    (input, weight, *others), options, rank = tensors, op_call.options, op_call.operation.rank
    layout, activation = options["in_layout"], options["in_activation"]
    value = (layouts.from_layout(input, layout) if layout else input).float()
    for name in (each for each in PROLOGUE_TERMS if each in op_call.further):
        term = op_call.further[name]
        shaped = term.reshape(*term.shape[:-1][: value.dim() - rank - 1], -1, *[1] * rank)
        value = value * shaped if name == "in_scale" else value + shaped
    value = (value if activation is None else activate(activation, value)).to(input.dtype)
    first = layouts.to_layout(value, layout) if layout else value
    return perform(_without(op_call, PROLOGUE_TERMS).with_options(in_activation=None), [first, weight, *others])


def _shuffle(perform: Perform, op_call: OpCall, tensors: Tensors) -> Sequence[Any]:
    (*others, residual), factor = tensors, op_call.options["shuffle"]
    if residual is not None:
        residual = F.pixel_unshuffle(residual.expand(op_call.describe(tensors[:2])[1].shape), factor)
    results = perform(op_call.with_options(shuffle=1), [*others, residual])
    return [F.pixel_shuffle(each, factor).movedim(-3, -1).contiguous().movedim(-1, -3) for each in results]


def _activation(perform: Perform, op_call: OpCall, tensors: Tensors) -> Sequence[Any]:
    options, rank = op_call.options, op_call.operation.rank
    bare = _without(op_call, TERMS)._replace(activation=None).with_options(preactivation=False, statistics=None)
    (preactivation,), layout = perform(bare, tensors), options["out_layout"]
    filters = bare.describe(tensors[:2])[0].filters if layout else None
    value = layouts.from_layout(preactivation, layout, filters) if layout else preactivation
    if op_call.activation is not None:
        terms = {name: op_call.further[name].float() for name in TERMS if name in op_call.further}
        value = activate(op_call.activation, value.float().movedim(-1 - rank, -1), terms).movedim(-1, -1 - rank)
    value = value.to(preactivation.dtype, copy=True)
    results = [layouts.to_layout(value, layout) if layout else value]
    results += [preactivation] if options.get("preactivation") else []
    return [*results, *(statistics.computed(op_call, results[0]) if options.get("statistics") else ())]


def _repeated(image: Any, axis: int, factor: int) -> Any:
    """It keeps the order of the image's strides."""
    order = sorted(range(image.dim()), key=lambda each: -image.stride(each))
    copies = image.permute(order).repeat_interleave(factor, order.index(axis % image.dim()))
    return copies.permute([order.index(each) for each in range(image.dim())])


def upsampling(perform: Perform, op_call: OpCall, tensors: Tensors) -> Sequence[Any]:
    """Summed taps have derivatives, but would lose their NaNs. So the input is enlarged, for the layer as it was."""
    (input, _, *others), weight, rank = tensors, op_call.further["unsummed"], op_call.operation.rank
    options, pads = op_call.options, []
    factors, crops, _, sizes = window.resolve_transposed(
        input.shape, tensors[1].shape, options["stride"], options["padding"], options["output_padding"], 1
    )
    for axis, factor, (crop, _), size in zip(range(-rank, 0), factors, crops, sizes, strict=True):
        input, reach = _repeated(input, axis, factor), weight.shape[axis] - 1
        # One rank's segment of an image may need only some copies of its outer rows.
        start, stop = crop - reach, crop + size
        pads.append((max(-start, 0), max(stop - input.shape[axis], 0)))
        input = input.narrow(axis, max(start, 0), stop - pads[-1][1] - max(start, 0))
    forward = _without(op_call, ["unsummed"])._replace(operation=OPERATIONS[OpKind.FPROP.named(rank)])
    sliding = {"stride": 1, "padding": tuple(pads)}
    return perform(forward._replace(options=DEFAULTS | options | sliding), [input, weight, *others])


def first_step(op_call: OpCall) -> Callable[[Perform, OpCall, Tensors], Sequence[Any]] | None:
    """The function for one such step of a call, if it has any."""
    options, further = op_call.options, op_call.further
    if options.get("in_activation") is not None or any(name in further for name in PROLOGUE_TERMS):
        return _prologue
    if options.get("shuffle", 1) != 1:
        return _shuffle
    is_plain = not (options.get("preactivation") or TERMS[0] in further or sums_channels(op_call.activation))
    return None if is_plain else _activation

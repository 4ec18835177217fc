"""Each operation as `torch.ops.tilewright.<name>`, for `torch.compile`, `torch.export` and tensor subclasses.

They share one schema. `size` is the shape of a gradient function's result, and `options` the other keywords, as JSON.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from tilewright.ops import options_text
from tilewright.ops.describe import OPERATIONS
from tilewright.ops.execute import call
from tilewright.ops.op_call import OpCall, Tensors
from tilewright.ops.operation import Operation
from tilewright.ops.request import DEFAULTS, FURTHER
from tilewright.planning import preferences
from tilewright.planning.preferences import Preferences
from tilewright.problem.activations import Activation

_TENSORS = "Tensor first, Tensor second, Tensor? bias, Tensor? scales, Tensor? residual"
_FURTHER = ", ".join(f"Tensor? {name}=None" for name in FURTHER)
# `size` is optional, since AOTInductor passes an empty list as None.
_SCHEMA = f"({_TENSORS}, Scalar alpha, Scalar beta, SymInt[]? size, str options, {_FURTHER}) -> Tensor"

# They are written only where they are used.
_RARE_OPTIONS = "in_activation", "preactivation", "shuffle", "statistics", "winograd"

library = torch.library.Library("tilewright", "DEF")


def _constant(option: Any) -> Any:
    """Options are numbers, even where tracing has made symbols of them."""
    if isinstance(option, Activation):
        return {"steps": _constant(option.steps), "result": _constant(option.result)}
    if isinstance(option, tuple | list):
        return [_constant(each) for each in option]
    return guard_scalar(option) if isinstance(option, int | float | torch.SymInt | torch.SymFloat) else option


@torch.compiler.assume_constant_result
def _as_text(names: tuple[str, ...], values: list[Any]) -> str:
    return options_text.as_text(dict(zip(names, values, strict=True)))


def as_text(names: Sequence[str], values: Iterable[Any]) -> str:
    return _as_text(tuple(names), _constant(list(values)))


def arguments(op_call: OpCall, tensors: Tensors) -> Tensors:
    options: dict[str, Any] = op_call.options | {"activation": op_call.activation, "precision": op_call.precision}
    size = options.pop("size", ())
    options = {name: each for name, each in options.items() if name not in _RARE_OPTIONS or each != DEFAULTS[name]}
    text = as_text(list(options), options.values())
    return *tensors, *_constant([op_call.alpha, op_call.beta]), list(size), text, *map(op_call.further.get, FURTHER)


def run(op_call: OpCall, tensors: Tensors) -> Any:
    return getattr(torch.ops.tilewright, op_call.operation.name)(*arguments(op_call, tensors))


def read(operation: Operation, arguments: Tensors) -> tuple[OpCall, Tensors]:
    # PyTorch leaves out the last arguments if they are at their defaults.
    tensors, (alpha, beta, size, text, *rest) = arguments[:5], arguments[5:]
    options: dict[str, Any] = options_text.from_text(text) | {"size": tuple(size or ())}
    further = {name: each for name, each in zip(FURTHER, rest, strict=False) if each is not None}
    return OpCall(operation, options, options["activation"], alpha, beta, options["precision"], further), tensors


def cudnn_preferences() -> Preferences:
    """Where we stand in for cuDNN, its flag turns tuning on too."""
    return preferences.current.with_tuning if torch._C._get_cudnn_benchmark() else preferences.current


def check_no_tangents(name: str) -> None:
    if torch.autograd.forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled():
        raise NotImplementedError(f"the operator would drop tangents, so call tilewright's {name} untraced")


def _compute(operation: Operation, *arguments: Any) -> Any:
    check_no_tangents(operation.name)
    op_call, tensors = read(operation, arguments)
    return call.execute(*op_call.request(tensors), cudnn_preferences())


def _fake(operation: Operation, *arguments: Any) -> Any:
    op_call, tensors = read(operation, arguments)
    result = op_call.describe(tensors)[1]
    return tensors[0].new_empty_strided(result.shape, result.strides, dtype=getattr(torch, result.dtype))


for _operation in OPERATIONS.values():
    _name = f"tilewright::{_operation.name}"
    library.define(_operation.name + _SCHEMA)
    library.impl(_operation.name, partial(_compute, _operation), "CompositeExplicitAutograd")
    torch.library.register_fake(_name, partial(_fake, _operation), lib=library)

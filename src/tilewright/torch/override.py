"""Takes the place of PyTorch's kernels for `aten::convolution` and its backward, beneath autograd and autocast.

No module is touched, so subclasses, hooks and checkpointing see nothing of it.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tilewright.ops import kernel_call
from tilewright.planning import preferences
from tilewright.problem import VECTOR_BYTES
from tilewright.records import seen
from tilewright.runtime import emulation
from tilewright.runtime.arrays import PyTorch
from tilewright.torch.layer import Layer
from tilewright.torch.routes import Route, backward_route, forward_route

MOST_ROUTES = 4096
_FP32 = torch.float32

_library: Any = None
_routes: dict[Any, Route] = {}
_kind = PyTorch()
_signature, _deferred = _kind.signature, kernel_call.deferred.get
_is_cudnn_tuning, _is_cudnn_enabled = torch._C._get_cudnn_benchmark, torch._C._get_cudnn_enabled


def _key(input: Any, weight: Any, third: Any, options: Sequence[Any]) -> tuple[Any, ...]:
    """All that a route depends on. It is on the path of every call, and a flat tuple is the quickest to look up."""
    stride, padding, dilation, transposed, extra, groups = options
    return (
        input.shape,
        input.stride(),
        input.dtype,
        input.get_device(),
        input.data_ptr() % VECTOR_BYTES,
        weight.shape,
        weight.stride(),
        dtype := weight.dtype,
        weight.get_device(),
        weight.data_ptr() % VECTOR_BYTES,
        third is not None and _signature(third),
        (*stride, None, *padding, None, *dilation, None, *extra),
        transposed,
        groups,
        emulation.current,
        preferences.current,
        dtype is _FP32 and _kind.default_precision(dtype, "conv"),
        _is_cudnn_tuning(),
        _is_cudnn_enabled(),
    )


def _remembered(key: Any, route: Route) -> Route:
    if len(_routes) >= MOST_ROUTES:
        _routes.clear()
    _routes[key] = route
    return route


def _forward(original: Callable[..., Any]) -> Callable[..., Any]:
    def convolution(input: Any, weight: Any, bias: Any, *options: Any) -> Any:
        arrays = (input, weight) if bias is None else (input, weight, bias)
        key = _key(input, weight, bias, options)
        record, run = _routes.get(key) or _remembered(key, forward_route(Layer(input, weight, *options), bias))
        record.count += _deferred() is None
        return run((), arrays) if run else original(input, weight, bias, *options)

    return convolution


def _backward(original: Callable[..., Any]) -> Callable[..., Any]:
    def convolution_backward(gradient: Any, input: Any, weight: Any, *others: Any) -> Any:
        options, wanted = others[1:-1], others[-1]
        key = _key(input, weight, gradient, options), *wanted
        record, run = _routes.get(key) or _remembered(
            key, backward_route(Layer(input, weight, *options), gradient, wanted)
        )
        record.count += _deferred() is None
        return run((), (gradient, input, weight)) if run else original(gradient, input, weight, *others)

    return convolution_backward


def enable() -> None:
    global _library
    if _library:
        return
    _routes.clear()
    seen.clear()
    _library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for device in ("CUDA", "CPU"):
            for name, override in (("convolution", _forward), ("convolution_backward", _backward)):
                keys = torch.DispatchKeySet(getattr(torch.DispatchKey, device))
                original = partial(torch.library.get_kernel(f"aten::{name}", device).call_boxed, keys)
                _library.impl(name, override(original), device)


def disable() -> None:
    global _library
    if _library:
        _library._destroy()
    _library = None

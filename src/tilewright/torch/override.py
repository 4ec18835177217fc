"""Takes the place of PyTorch's kernels for `aten::convolution` and its backward, beneath autograd and autocast.

No module is touched, so subclasses, hooks and checkpointing see nothing of it.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewright.planning import preferences
from tilewright.records import seen
from tilewright.runtime import emulation
from tilewright.runtime.arrays import PyTorch
from tilewright.torch.layer import Layer
from tilewright.torch.routes import Route, backward_route, forward_route

MOST_ROUTES = 4096

_library: Any = None
_routes: dict[Any, Route] = {}
_kind = PyTorch()
_signature = _kind.signature


def _settings(dtype: Any) -> tuple[Any, ...]:
    """All that a route depends on besides a call's arguments."""
    cudnn = torch._C._get_cudnn_benchmark(), torch._C._get_cudnn_enabled()
    return emulation.current, preferences.current, _kind.default_precision(dtype, "conv"), cudnn


def _remembered(key: Any, route: Route) -> Route:
    if len(_routes) >= MOST_ROUTES:
        _routes.clear()
    _routes[key] = route
    return route


def _forward(original: Any) -> Callable[..., Any]:
    def convolution(keys: Any, input: Any, weight: Any, bias: Any, *options: Any) -> Any:
        arrays = (input, weight) if bias is None else (input, weight, bias)
        stride, padding, dilation, transposed, extra, groups = options
        lists = tuple(stride), tuple(padding), tuple(dilation), tuple(extra)
        key = *map(_signature, arrays), lists, transposed, groups, _settings(input.dtype)
        route = _routes.get(key) or _remembered(key, forward_route(Layer(input, weight, *options), bias))
        return route(arrays) if route.run else route.passed_on(original, keys, input, weight, bias, *options)

    return convolution


def _backward(original: Any) -> Callable[..., Any]:
    def convolution_backward(keys: Any, *arguments: Any) -> Any:
        arrays: Sequence[Any] = arguments[:3]
        *options, wanted = arguments[4:]
        key = *map(_signature, arrays), repr(arguments[4:]), _settings(arrays[1].dtype)
        route = _routes.get(key) or _remembered(key, backward_route(Layer(*arrays[1:], *options), arrays[0], wanted))
        return route(arrays) if route.run else route.passed_on(original, keys, *arguments)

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
                original = torch.library.get_kernel(f"aten::{name}", device)
                _library.impl(name, override(original), device, with_keyset=True)


def disable() -> None:
    global _library
    if _library:
        _library._destroy()
    _library = None

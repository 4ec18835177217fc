"""Replaces PyTorch's kernels for convolutions, norms and their backward passes, beneath autograd and autocast.

No module is touched, so subclasses, hooks and checkpointing see nothing of it.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch

from tilewright.ops.execute.precompile import Deferral, deferral
from tilewright.ops.permissions import Permissions
from tilewright.planning import preferences
from tilewright.problem import VECTOR_BYTES
from tilewright.records import seen
from tilewright.runtime import emulation
from tilewright.runtime.arrays import LEAST_USUAL_ADDRESS, PyTorch
from tilewright.runtime.memo import remember
from tilewright.torch.eager.norm_routes import OVERRIDDEN, Overridden, norm_route
from tilewright.torch.eager.routes import Route, backward_route, forward_route
from tilewright.torch.layer import Layer

MOST_ROUTES = 4096
_FP32 = torch.float32

_library: Any = None
_always, _permissions = False, Permissions()
_routes: dict[Any, Route] = {}
_kind = PyTorch()
_deferral, _is_deterministic = deferral.get, _kind.is_deterministic
_is_cudnn_tuning, _is_cudnn_enabled = torch._C._get_cudnn_benchmark, torch._C._get_cudnn_enabled


def _outline(tensor: Any) -> tuple[Any, ...]:
    """A quicker signature. The dispatcher has made lazy tensors plain, so only an odd address needs the full one."""
    address = tensor.data_ptr()
    if address < LEAST_USUAL_ADDRESS:
        return _kind.signature(tensor)
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), address % VECTOR_BYTES


def _key(input: Any, weight: Any, third: Any, options: Sequence[Any]) -> tuple[Any, ...]:
    """All that a route depends on. It is on the path of every call."""
    stride, padding, dilation, transposed, extra, groups = options
    return (
        _outline(input),
        _outline(weight),
        third is not None and _outline(third),
        (*stride, None, *padding, None, *dilation, None, *extra),
        transposed,
        groups,
        emulation.chip,
        preferences.current,
        weight.dtype is _FP32 and _kind.default_precision(_FP32, "conv"),
        _is_cudnn_tuning(),
        _is_cudnn_enabled(),
        _is_deterministic(),
    )


def _remembered(key: Any, route: Route) -> Route:
    return route if route.is_provisional else remember(_routes, key, route, MOST_ROUTES)


def _deferred(deferred: Deferral, route: Route, arrays: Sequence[Any], theirs: Callable[[], Any]) -> Any:
    """A call during `warmup`, which the report does not count."""
    result = deferred.result_without(route.pieces, theirs) if route.run else theirs()
    return route.run((), arrays) if route.run and result is None else result


def _forward(original: Callable[..., Any]) -> Callable[..., Any]:
    def convolution(input: Any, weight: Any, bias: Any, *options: Any) -> Any:
        if (deferred := _deferral()) and deferred.is_standing_in:
            return original(input, weight, bias, *options)
        arrays = (input, weight) if bias is None else (input, weight, bias)
        key = _key(input, weight, bias, options)
        if not (route := _routes.get(key)) or deferred:
            theirs = partial(original, input, weight, bias, *options)
            layer = Layer(input, weight, *options, permissions=_permissions)
            route = route or _remembered(key, forward_route(layer, bias, _always, theirs))
            if deferred:
                return _deferred(deferred, route, arrays, theirs)
        record, run, _, _ = route
        record.count += 1
        return run((), arrays) if run else original(input, weight, bias, *options)

    return convolution


def _backward(original: Callable[..., Any]) -> Callable[..., Any]:
    def convolution_backward(gradient: Any, input: Any, weight: Any, *others: Any) -> Any:
        if (deferred := _deferral()) and deferred.is_standing_in:
            return original(gradient, input, weight, *others)
        arrays, options, wanted = (gradient, input, weight), others[1:-1], others[-1]
        key = _key(input, weight, gradient, options), *wanted
        if not (route := _routes.get(key)) or deferred:
            layer, theirs = (
                Layer(input, weight, *options, permissions=_permissions),
                partial(original, *arrays, *others),
            )
            route = route or _remembered(key, backward_route(layer, gradient, wanted, _always, theirs))
            if deferred:
                return _deferred(deferred, route, arrays, theirs)
        record, run, _, _ = route
        record.count += 1
        return run((), arrays) if run else original(*arrays, *others)

    return convolution_backward


def _norm(overridden: Overridden, operator: Any, original: Callable[..., Any]) -> Callable[..., Any]:
    types = [str(each.type) for each in operator._schema.arguments]
    pick_tensors = itemgetter(*(index for index, type in enumerate(types) if "Tensor" in type))
    options = [index for index, type in enumerate(types) if type in ("int", "bool")]
    has_mask = "List" in types[-1]

    def norm(*arguments: Any) -> Any:
        if (deferred := _deferral()) and deferred.is_standing_in:
            return original(*arguments)
        outlines = [each is not None and _outline(each) for each in pick_tensors(arguments)]
        structure = *map(arguments.__getitem__, options), has_mask and tuple(arguments[-1])
        key = norm, *outlines, structure, emulation.chip, preferences.current, _is_cudnn_tuning(), _is_deterministic()
        route = _routes.get(key) or _remembered(key, norm_route(overridden, arguments, _always, original))
        if deferred:
            return _deferred(deferred, route, arguments, partial(original, *arguments))
        record, run, _, _ = route
        record.count += 1
        return run((), arguments) if run else original(*arguments)

    return norm


def _overrides() -> dict[str, Callable[[Any], Callable[..., Any]]]:
    """By the operator's name, a function from PyTorch's kernel to ours."""
    norms = {name: partial(_norm, each, getattr(torch.ops.aten, name).default) for name, each in OVERRIDDEN.items()}
    return {"convolution": _forward, "convolution_backward": _backward, **norms}


def enable(always: bool, permissions: Permissions) -> None:
    global _library, _always, _permissions
    if _library and (always, permissions) == (_always, _permissions):
        return
    _always, _permissions = always, permissions
    _routes.clear()
    if _library:
        return
    seen.clear()
    _library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for device in ("CUDA", "CPU"):
            keys = torch.DispatchKeySet(getattr(torch.DispatchKey, device))
            for name, override in _overrides().items():
                if torch._C._dispatch_has_computed_kernel_for_dispatch_key(f"aten::{name}", device):
                    original = partial(torch.library.get_kernel(f"aten::{name}", device).call_boxed, keys)
                    _library.impl(name, override(original), device)


def disable() -> None:
    global _library
    if _library:
        _library._destroy()
    _library = None

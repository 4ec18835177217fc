"""The cache of `enable`'s routes. Every call looks in it, and a small model waits for the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tilewright.planning import preferences
from tilewright.problem import VECTOR_BYTES
from tilewright.runtime import emulation
from tilewright.runtime.arrays import LEAST_USUAL_ADDRESS, PyTorch
from tilewright.torch.eager.routes import Route

MOST_ROUTES, MOST_SHORTCUTS_EACH = 4096, 32

# Stands for the alignment of an address so low that it may be a mere offset, as after a storage is freed.
_LOW_ADDRESS = -1

_FP32 = torch.float32
_kind = PyTorch()
_is_deterministic = _kind.is_deterministic
_is_cudnn_tuning, _is_cudnn_enabled = torch._C._get_cudnn_benchmark, torch._C._get_cudnn_enabled


def context_of(options: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
    """What a route depends on and no guard checks: options, global flags, and each tensor's alignment or absence."""
    context = [
        options,
        emulation.chip,
        preferences.current,
        tensors[0].dtype is _FP32 and _kind.default_precision(_FP32, "conv"),
        _is_cudnn_tuning(),
        _is_cudnn_enabled(),
        _is_deterministic(),
    ]
    for each in tensors:
        if each is None:
            context.append(None)
        else:
            address = each.data_ptr()
            context.append(address % VECTOR_BYTES if address >= LEAST_USUAL_ADDRESS else _LOW_ADDRESS)
    return context


def _guard(tensors: Sequence[Any]) -> Callable[..., bool]:
    """Dynamo's check that other tensors have these shapes, strides, types and devices, in one call of C++."""
    sizes, strides = [[*each.shape] for each in tensors], [[*each.stride()] for each in tensors]
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


class _Shortcut(NamedTuple):
    """A route for calls with this context whose tensors a guard `accepts`, which is quicker than their signatures."""

    context: list[Any]
    accepts: Callable[..., bool]
    route: Route


class RouteTable:
    """One operator's routes, by their calls' signatures. Shortcuts to them are listed by the first tensor's shape."""

    def __init__(self) -> None:
        self._routes: dict[Any, Route] = {}
        self._shortcuts: dict[Any, list[_Shortcut]] = {}

    def clear(self) -> None:
        self._routes.clear()
        self._shortcuts.clear()

    def by_shortcut(self, context: list[Any], tensors: Sequence[Any]) -> Route | None:
        for known, accepts, route in self._shortcuts.get(tensors[0].shape, ()):
            if known == context and accepts(*tensors):
                return route
        return None

    def by_signature(self, context: list[Any], tensors: Sequence[Any], decide: Callable[[], Route]) -> Route:
        """A route that is new comes from `decide`. The next such call has a shortcut to it."""
        options, *rest = context
        key = repr(options), *rest, *map(_kind.signature, tensors)
        if (route := self._routes.get(key) or decide()).is_provisional:
            return route
        if len(self._routes) >= MOST_ROUTES:
            self.clear()
        self._routes[key] = route
        # Dynamo's guard accepts no tensor twice.
        if _LOW_ADDRESS not in rest and len({*map(id, tensors)}) == len(tensors):
            others = self._shortcuts.get(shape := tensors[0].shape, [])
            self._shortcuts[shape] = [_Shortcut(context, _guard(tensors), route), *others][:MOST_SHORTCUTS_EACH]
        return route

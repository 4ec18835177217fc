"""Finds a call's route again. That is on the path of every call, and a small model waits for the host."""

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

# In the place of an address's remainder, where only a full signature tells whether there is memory behind it.
_ODD = -1

_FP32 = torch.float32
_kind = PyTorch()
_is_deterministic = _kind.is_deterministic
_is_cudnn_tuning, _is_cudnn_enabled = torch._C._get_cudnn_benchmark, torch._C._get_cudnn_enabled


def outline_of(options: Sequence[Any], tensors: Sequence[Any]) -> list[Any]:
    """All that a route depends on, but for the shapes, strides, types and devices of the tensors, which may be None."""
    outline = [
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
            outline.append(None)
        else:
            outline.append(address % VECTOR_BYTES if (address := each.data_ptr()) >= LEAST_USUAL_ADDRESS else _ODD)
    return outline


def _guard(tensors: Sequence[Any]) -> Callable[..., bool]:
    """Compares other tensors with these in one call of C++, which is several times as quick as their signatures."""
    sizes, strides = [[*each.shape] for each in tensors], [[*each.stride()] for each in tensors]
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


class _Shortcut(NamedTuple):
    outline: list[Any]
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

    def by_shortcut(self, outline: list[Any], tensors: Sequence[Any]) -> Route | None:
        for known, accepts, route in self._shortcuts.get(tensors[0].shape, ()):
            if known == outline and accepts(*tensors):
                return route
        return None

    def by_signature(self, outline: list[Any], tensors: Sequence[Any], decide: Callable[[], Route]) -> Route:
        """A route that is new comes from `decide`. The next such call has a shortcut to it."""
        options, *rest = outline
        key = repr(options), *rest, *map(_kind.signature, tensors)
        if (route := self._routes.get(key) or decide()).is_provisional:
            return route
        if len(self._routes) >= MOST_ROUTES:
            self.clear()
        self._routes[key] = route
        # Dynamo's guard accepts no tensor twice.
        if _ODD not in rest and len({*map(id, tensors)}) == len(tensors):
            others = self._shortcuts.get(shape := tensors[0].shape, [])
            self._shortcuts[shape] = [_Shortcut(outline, _guard(tensors), route), *others][:MOST_SHORTCUTS_EACH]
        return route

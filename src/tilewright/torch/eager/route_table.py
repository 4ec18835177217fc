"""Finds a call's route again. That is on the path of every call, and a small model waits for the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tilewright.planning import preferences
from tilewright.problem import VECTOR_BYTES
from tilewright.runtime import emulation
from tilewright.runtime.arrays import LEAST_USUAL_ADDRESS, PyTorch
from tilewright.runtime.memo import remember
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


class _Shortcut(NamedTuple):
    """`accepts` compares tensors with those of an earlier call, in a fifth of the time that their signatures take."""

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
        # Dynamo's guard accepts no tensor twice.
        if _ODD not in rest and len({*map(id, tensors)}) == len(tensors):
            guard = torch._C._dynamo.guards.TensorGuards(
                *tensors,
                dynamic_dims_sizes=[[*each.shape] for each in tensors],
                dynamic_dims_strides=[[*each.stride()] for each in tensors],
            )
            shortcuts = [_Shortcut(outline, guard.check, route), *self._shortcuts.get(tensors[0].shape, ())]
            remember(self._shortcuts, tensors[0].shape, shortcuts[:MOST_SHORTCUTS_EACH], MOST_ROUTES)
        return remember(self._routes, key, route, MOST_ROUTES)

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

from tilewright.ops.execute.precompile import deferral
from tilewright.ops.permissions import Permissions
from tilewright.records import seen
from tilewright.torch.eager.norm_routes import OVERRIDDEN, Overridden, norm_route
from tilewright.torch.eager.route_table import RouteTable, context_of
from tilewright.torch.eager.routes import Route, backward_route, forward_route
from tilewright.torch.layer import Layer

Kernel = Callable[..., Any]

_library: Any = None
_always, _permissions = False, Permissions()


def _forward(original: Kernel, *arguments: Any) -> Route:
    input, weight, bias, *options = arguments
    layer = Layer(input, weight, *options, permissions=_permissions)
    return forward_route(layer, bias, _always, partial(original, *arguments))


def _backward(original: Kernel, *arguments: Any) -> Route:
    gradient, input, weight, _, *options, wanted = arguments
    layer = Layer(input, weight, *options, permissions=_permissions)
    return backward_route(layer, gradient, wanted, _always, partial(original, *arguments))


def _norm(overridden: Overridden, original: Kernel, *arguments: Any) -> Route:
    return norm_route(overridden, arguments, _always, original)


# By the operator's name, a function from PyTorch's kernel and a call's arguments to its route.
_DECIDERS: dict[str, Callable[..., Route]] = {
    "convolution": _forward,
    "convolution_backward": _backward,
    **{name: partial(_norm, each) for name, each in OVERRIDDEN.items()},
}

_tables = {name: RouteTable() for name in _DECIDERS}


def _picker(positions: Sequence[int]) -> Callable[[Any], Sequence[Any]]:
    """An itemgetter that gives a tuple however few the positions are."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _kernel(name: str, original: Kernel) -> Kernel:
    """The dispatcher's kernel for one operator. A route takes its floats, and its tensors that are not None."""
    types = [str(each.type) for each in getattr(torch.ops.aten, name).default._schema.arguments]
    roles = ["tensor" if "Tensor" in each else "number" if each == "float" else "option" for each in types]
    pick_tensors, pick_numbers, pick_options = (
        _picker([position for position, each in enumerate(roles) if each == role])
        for role in ("tensor", "number", "option")
    )
    table, decide, current_deferral = _tables[name], partial(_DECIDERS[name], original), deferral.get

    def kernel(*arguments: Any) -> Any:
        if (deferred := current_deferral()) and deferred.is_standing_in:
            return original(*arguments)
        given = pick_tensors(arguments)
        context, tensors = context_of(pick_options(arguments), given), [each for each in given if each is not None]
        record, run, pieces, _ = table.by_shortcut(context, tensors) or table.by_signature(
            context, tensors, partial(decide, *arguments)
        )
        # The report does not count the calls of `warmup`.
        if not deferred:
            record.count += 1
        elif run and (result := deferred.result_without(pieces, partial(original, *arguments))) is not None:
            return result
        return run(pick_numbers(arguments), tensors) if run else original(*arguments)

    return kernel


def forget_routes() -> None:
    for table in _tables.values():
        table.clear()


def enable(always: bool, permissions: Permissions) -> None:
    global _library, _always, _permissions
    if _library and (always, permissions) == (_always, _permissions):
        return
    _always, _permissions = always, permissions
    forget_routes()
    if _library:
        return
    seen.clear()
    _library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for device in ("CUDA", "CPU"):
            keys = torch.DispatchKeySet(getattr(torch.DispatchKey, device))
            for name in _DECIDERS:
                if torch._C._dispatch_has_computed_kernel_for_dispatch_key(f"aten::{name}", device):
                    original = partial(torch.library.get_kernel(f"aten::{name}", device).call_boxed, keys)
                    _library.impl(name, _kernel(name, original), device)


def disable() -> None:
    global _library
    if _library:
        _library._destroy()
    _library = None

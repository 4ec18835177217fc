"""Makes a public operation of a function that only gathers its arguments, so that `explain` can gather them too."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, Concatenate, ParamSpec

from tilewright.kernels.core.plan import Plan
from tilewright.ops.describe import operation_for
from tilewright.ops.execute import call
from tilewright.ops.execute.dispatch import dispatch, is_sharded
from tilewright.ops.execute.padded_dgrad import dispatch_dgrad
from tilewright.ops.operation import Operation, OpKind
from tilewright.ops.request import Request

P = ParamSpec("P")

# For each public function, its operation and the function that gathers its arguments.
_definitions: dict[Callable[..., Any], tuple[Operation, Callable[..., Request]]] = {}


def through_pytorch(request: Request) -> Any:
    (operation, *_), _, arrays, _ = request
    if operation.kind in (OpKind.FPROP, OpKind.TRANSPOSED) and is_sharded(arrays):
        from tilewright.autograd.sharded import layers

        return layers.through_shards(request)
    from tilewright.autograd import front

    return front.through_pytorch(request)


def public(kind: OpKind, rank: int) -> Callable[[Callable[Concatenate[Operation, P], Request]], Callable[P, Any]]:
    """The decorated function gets the operation as its first argument, which callers do not see."""
    operation, run = operation_for(kind, rank), dispatch_dgrad if kind is OpKind.DGRAD else dispatch

    def decorate(gather: Callable[Concatenate[Operation, P], Request]) -> Callable[P, Any]:
        gather.__name__ = gather.__qualname__ = operation.name

        @functools.wraps(gather)
        def function(*arguments: P.args, **keywords: P.kwargs) -> Any:
            return run(gather(operation, *arguments, **keywords), through_pytorch)

        _, *parameters = inspect.signature(gather).parameters.values()
        function.__signature__ = inspect.Signature(parameters, return_annotation="Any")  # type: ignore[attr-defined]
        _definitions[function] = operation, gather
        return function

    return decorate


def in_rank(rank: int, function: Callable[P, Any]) -> Callable[P, Any]:
    """A public function for another count of spatial dimensions. It is a copy, so that Python's errors name it."""
    operation, gather = _definitions[function]
    copy = FunctionType(gather.__code__, gather.__globals__, None, gather.__defaults__)
    copy.__kwdefaults__, copy.__annotations__ = gather.__kwdefaults__, gather.__annotations__
    return public(operation.kind, rank)(copy)


def definition(function: Callable[..., Any]) -> tuple[Operation, Callable[..., Request]]:
    if not callable(function) or function not in _definitions:
        raise TypeError(f"function must be one of tilewright's convolutions or its matmul, not {function!r}")
    return _definitions[function]


def explain(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> list[Plan]:
    """The plans that could run `function(*arguments, **keywords)`, best first. Nothing is compiled or run.

    For host arrays outside `emulate`, they are the plans for an H100. For a call that runs in several phases, they are
    those of the phase with the most taps.
    """
    operation, gather = definition(function)
    structure, _, arrays, precision = gather(operation, *arguments, **keywords)
    return call.plans(structure, arrays, precision)

"""What makes a public operation of a function that only gathers its arguments."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

from tilewright.ops import call
from tilewright.ops.request import Request
from tilewright.planning.plan import Plan
from tilewright.runtime.arrays import NoStorage

P = ParamSpec("P")

_requests: dict[Callable[..., Any], Callable[..., Request]] = {}


def _concerns_pytorch(torch: Any, arrays: Sequence[Any]) -> bool:
    """Whether it may trace, transform, cast or differentiate the call. Every call asks, so this is one flat test."""
    state = torch._C
    if (
        torch.compiler.is_dynamo_compiling()
        or state._len_torch_dispatch_stack()
        or state._is_tracing()
        or state._are_functorch_transforms_active()
        or state._is_any_autocast_enabled()
        or (autograd := torch.autograd).forward_ad._current_level >= 0
        or autograd.profiler._is_profiler_enabled
    ):
        return True
    plain, is_recording = (torch.Tensor, torch.nn.Parameter), torch.is_grad_enabled()
    for array in arrays:  # noqa: SIM110  (a generator would take a microsecond)
        if type(array) not in plain or (is_recording and array.requires_grad):
            return True
    return False


def _through_pytorch(request: Request) -> Any:
    from tilewright.ops.autograd import front

    return front.perform(request)


def perform(request: Request) -> Any:
    structure, numbers, arrays, precision = request
    if (
        (torch := sys.modules.get("torch"))
        and isinstance(arrays[0], torch.Tensor)
        and _concerns_pytorch(torch, arrays)
        # Arrays of mixed kinds go on, to be refused by name.
        and all(isinstance(array, torch.Tensor) for array in arrays)
    ):
        return _through_pytorch(request)
    try:
        return call.execute(structure, numbers, arrays, precision)
    except NoStorage:
        return _through_pytorch(request)


def public(
    gather: Callable[P, Request], name: str | None = None, run: Callable[[Request], Any] = perform
) -> Callable[P, Any]:
    gather.__name__ = gather.__qualname__ = name or gather.__name__

    @functools.wraps(gather)
    def function(*arguments: P.args, **keywords: P.kwargs) -> Any:
        return run(gather(*arguments, **keywords))

    function.__signature__ = inspect.signature(gather).replace(return_annotation="Any")  # type: ignore[attr-defined]
    _requests[function] = gather
    return function


def explain(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> list[Plan]:
    """The plans that could run `function(*arguments, **keywords)`, best first. Nothing is compiled or run.

    For host arrays outside `emulate`, they are the plans for an H100. For a call that runs in several phases, they are
    those of the phase with the most taps.
    """
    if not callable(function) or function not in _requests:
        raise TypeError(f"function must be one of tilewright's convolutions or its matmul, not {function!r}")
    structure, _, arrays, precision = _requests[function](*arguments, **keywords)
    return call.plans(structure, arrays, precision)

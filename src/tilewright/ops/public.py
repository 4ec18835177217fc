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

P = ParamSpec("P")

_requests: dict[Callable[..., Any], Callable[..., Request]] = {}


def is_traced(torch: Any, tensors: Sequence[Any]) -> bool:
    """Whether PyTorch needs to see an operator, since it records the call, or the tensors may have no memory."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    return not {torch.Tensor, torch.nn.Parameter}.issuperset(map(type, tensors))


def is_transformed(torch: Any) -> bool:
    """By `torch.func`, or by forward-mode differentiation."""
    return bool(torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0)


def needs_gradient(torch: Any, tensors: Sequence[Any]) -> bool:
    return bool(torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors]))  # noqa: C419  (quicker)


def _concerns_pytorch(arrays: Sequence[Any]) -> bool:
    if not (torch := sys.modules.get("torch")) or not isinstance(arrays[0], torch.Tensor):
        return False
    if is_traced(torch, arrays):
        # Arrays of mixed kinds go on, to be refused by name.
        return all(isinstance(array, torch.Tensor) for array in arrays)
    return needs_gradient(torch, arrays) or is_transformed(torch) or torch._C._is_any_autocast_enabled()


def perform(request: Request) -> Any:
    if _concerns_pytorch(request[2]):
        from tilewright.ops.autograd import front

        return front.perform(*request)
    return call.execute(*request)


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

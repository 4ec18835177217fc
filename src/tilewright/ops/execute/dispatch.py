"""Sends a request straight to its kernels, or through PyTorch where that has to see it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilewright.ops.execute import call
from tilewright.ops.request import Request
from tilewright.runtime.arrays import NoStorage, pytorch_for

# From a request to its result.
Perform = Callable[[Request], Any]


def _may_intervene(torch: Any, arrays: Sequence[Any]) -> bool:
    """Whether PyTorch may trace, transform, cast or differentiate the call. Every call asks, so this is flat."""
    state = torch._C
    if (
        torch.compiler.is_dynamo_compiling()
        or state._len_torch_dispatch_stack()
        or state._is_tracing()
        or state._are_functorch_transforms_active()
        or state._is_any_autocast_enabled()
        or torch.autograd.forward_ad._current_level >= 0
    ):
        return True
    plain, is_recording = (torch.Tensor, torch.nn.Parameter), torch.is_grad_enabled()
    for array in arrays:  # noqa: SIM110  (a generator would take a microsecond)
        if type(array) not in plain or (is_recording and array.requires_grad):
            return True
    return False


def concerns_pytorch(arrays: Sequence[Any]) -> bool:
    return bool(
        (torch := pytorch_for(arrays))
        and isinstance(arrays[0], torch.Tensor)
        and (_may_intervene(torch, arrays) or torch.autograd.profiler._is_profiler_enabled)
        # Arrays of mixed kinds go on, to be refused by name.
        and all(isinstance(array, torch.Tensor) for array in arrays)
    )


def is_transformed(arrays: Sequence[Any]) -> bool:
    """Whether PyTorch would do more with the call than name it in a profile."""
    return concerns_pytorch(arrays) and _may_intervene(pytorch_for(arrays), arrays)


def is_sharded(tensors: Sequence[Any]) -> bool:
    """Whether any is a DTensor, whose module few programs load."""
    return any(hasattr(each, "device_mesh") for each in tensors)


def dispatch(request: Request, through_pytorch: Perform) -> Any:
    structure, numbers, arrays, precision = request
    if concerns_pytorch(arrays):
        return through_pytorch(request)
    try:
        return call.execute(structure, numbers, arrays, precision)
    except NoStorage:
        return through_pytorch(request)

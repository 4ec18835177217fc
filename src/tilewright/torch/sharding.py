"""`tw.sharded()`: sends PyTorch's own calls on a DTensor to our sharded operations, in eager and in compiled code.

It has to come before Dynamo, which cannot trace most of these calls where a spatial axis is sharded.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from tilewright.api import conv
from tilewright.autograd.sharded.halos import joined, own_segments
from tilewright.autograd.sharded.norms import sharded_norm
from tilewright.autograd.sharded.shards import Shards
from tilewright.ops.describe.norm import NormOptions
from tilewright.torch import attention


@torch.compiler.allow_in_graph
def convolve(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
    upsample: Any = 1,
) -> Any:
    """Only the backend gives `upsample`, in the place of a call of `enlarge` before this one."""
    function = getattr(conv, f"conv{weight.dim() - 2}d")
    return function(input, weight, bias, stride, padding, dilation, groups, upsample=upsample)


@torch.compiler.allow_in_graph
def _convolve_transposed(input: Any, weight: Any, *arguments: Any, **keywords: Any) -> Any:
    return getattr(conv, f"conv_transpose{weight.dim() - 2}d")(input, weight, *arguments, **keywords)


@torch.compiler.allow_in_graph
def enlarge(input: Any, factors: Sequence[int]) -> Any:
    """Nearest upsampling. Where the shards are uneven, their edges move."""
    shards, scales = Shards(input), tuple(map(float, factors))
    shape = *input.shape[:2], *(size * factor for size, factor in zip(input.shape[2:], factors, strict=True))
    if (axis := shards.axis) is None:
        return shards.whole(F.interpolate(shards.local_image(input), scale_factor=scales), shape)
    factor = factors[axis - 2]
    segments, rows = own_segments(
        shards, input, int(shape[axis]), lambda each: range(each.start // factor, each[-1] // factor + 1)
    )
    results = [
        F.interpolate(image, scale_factor=scales).narrow(axis, outputs.start % factor, len(outputs))
        for (outputs, *_), image in segments
    ]
    return shards.whole(joined(results, axis, rows), shape)


def _interpolate(
    input: Any, size: Any = None, scale_factor: Any = None, mode: str = "nearest", *_: Any, **__: Any
) -> Any:
    scales = scale_factor if isinstance(scale_factor, tuple | list) else [scale_factor] * (input.dim() - 2)
    is_whole = size is None and all(each in (1, 2, 3, 4, 8) for each in scales)
    return (
        enlarge(input, tuple([int(each) for each in scales]))
        if is_whole and mode in ("nearest", "nearest-exact")
        else None
    )


@torch.compiler.allow_in_graph
def _norm(input: Any, weight: Any, bias: Any, groups: int, eps: float) -> Any:
    return sharded_norm(NormOptions(groups), eps, [input, weight, bias, None])


def _group_norm(input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    return _norm(input, weight, bias, num_groups, eps)


def _instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    return _norm(input, weight, bias, input.shape[1], eps) if running_mean is None and use_input_stats else None


@torch.compiler.allow_in_graph
def _batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if training:
        options, running = NormOptions(input.shape[1], across_samples=True), (running_mean, running_var)
        return sharded_norm(
            options, eps, [input, weight, bias, None], running, None if running_mean is None else momentum
        )
    shards = Shards(input)
    terms = (each if each is None else shards.local(each) for each in (running_mean, running_var, weight, bias))
    return shards.whole(F.batch_norm(shards.local_image(input), *terms, eps=eps), input.shape)


@torch.compiler.allow_in_graph
def _attend(query: Any, key: Any, value: Any, scale: float | None) -> Any:
    """Each rank takes its own queries, with all the keys and values."""
    shards = Shards(query)
    if shards.axis not in (None, 2):
        shards.axes = [axis if axis == 0 else None for axis in shards.axes]
    local = shards.local_image(query), shards.local(key, [0]), shards.local(value, [0])
    return shards.whole(attention.quickest(*local, scale), (*query.shape[:3], value.shape[3]))


def _attention(*arguments: Any, **keywords: Any) -> Any:
    operands, scale, is_plain = attention.read_arguments(*arguments, **keywords)
    return (
        _attend(*operands, scale)
        if is_plain and all(each.dim() == 4 and each.shape[:2] == operands[0].shape[:2] for each in operands)
        else None
    )


# Each gives None for a call that it leaves with PyTorch.
_OURS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.conv1d, torch.conv2d, torch.conv3d), convolve),
    **dict.fromkeys((torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d), _convolve_transposed),
    F.interpolate: _interpolate,
    F.group_norm: _group_norm,
    F.instance_norm: _instance_norm,
    F.batch_norm: _batch_norm,
    F.scaled_dot_product_attention: _attention,
}


class Sharded(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        is_ours = function in _OURS and len(arguments) > 0 and isinstance(arguments[0], DTensor)
        result = _OURS[function](*arguments, **keywords) if is_ours else None
        return function(*arguments, **keywords) if result is None else result

"""A norm of a sharded image. The ranks that share a group merge its moments, and in the backward pass its sums."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch.distributed import _functional_collectives as collectives

from tilewright.autograd.activation import activate
from tilewright.autograd.norms import NORM, NORM_BACKWARD, as_text, backward_options, options_from
from tilewright.autograd.sharded.shards import Shards, chunks, refuse_idle_ranks, waited
from tilewright.ops.describe.norm import NormOptions


class _Shared(NamedTuple):
    """A norm whose statistics, each of `size` values in a channel, are shared by the ranks of these `groups`."""

    options: NormOptions
    eps: float
    momentum: float | None
    groups: list[Any]
    size: int


def _gathered(moments: Any, groups: list[Any]) -> Any:
    """From (sets, channels, moments) to (sets, channels, ranks, moments), in the same order on every rank."""
    moments = moments[None]
    for mesh, dim in groups:
        ranks = range(mesh.size(dim))
        slots = torch.cat(
            [moments if each == mesh.get_local_rank(dim) else torch.zeros_like(moments) for each in ranks]
        )
        moments = waited(collectives.all_reduce(slots, "sum", (mesh, dim)))
    return moments.movedim(0, 2).contiguous()


def _stand_in(image: Any, options: NormOptions) -> Any:
    """A rank with no values still needs the statistics. It takes a pixel that counts for nothing."""
    sizes = [
        size if axis == 1 or (axis == 0 and not options.across_samples) else 1 for axis, size in enumerate(image.shape)
    ]
    return image if image.numel() else image.new_zeros(sizes)


class _SharedNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, shared: _Shared, input: Any, weight: Any, bias: Any, *running: Any) -> Any:
        options, eps, momentum, groups, _ = context.shared = shared
        seen = _stand_in(input, options)
        (moments,) = NORM(seen, *[None] * 5, eps, None, as_text(options._replace(gives="moments", activation=None)))
        moments = _gathered(moments if input.numel() else torch.zeros_like(moments), groups)
        output, mean, rstd, *updated = NORM(
            seen, weight, bias, None, *running, eps, momentum, as_text(options), moments
        )
        for kept, latest in zip(running, updated, strict=False):
            kept.copy_(latest)
        context.save_for_backward(input, weight, bias, mean, rstd)
        return output if input.numel() else torch.empty_like(input, dtype=output.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        (input, weight, bias, *statistics), shared = context.saved_tensors, context.shared
        options = backward_options(shared.options)
        operands = _stand_in(input, options), weight, bias, None, *statistics, _stand_in(gradient, options)
        (own,) = (total,) = NORM_BACKWARD(*operands, as_text(options._replace(gives="moments")))
        for group in shared.groups:
            total = waited(collectives.all_reduce(total, "sum", group))
        # The kernel divides the sums by the count that it sees.
        share = math.prod(input.shape[2:]) * (input.shape[0] if options.across_samples else 1) / shared.size
        of_input = (
            NORM_BACKWARD(*operands, as_text(options), total * share)[0] if input.numel() else torch.empty_like(input)
        )
        of_terms = (
            each if each is None else own[..., index].sum(0).to(each.dtype) for each, index in ((weight, 1), (bias, 0))
        )
        return None, of_input, *of_terms, None, None


def sharded_norm(
    options: NormOptions, eps: float, tensors: list[Any], running: Any = (None, None), momentum: float | None = None
) -> Any:
    """The tensors are the input, the weight, the bias and the residual. Any `running` statistics are updated."""
    image, *terms, residual = tensors
    if not hasattr(image, "device_mesh"):
        raise ValueError("where any operand is a DTensor, the input must be one")
    shards = Shards(image)
    if any(
        axis is not None and not all(chunks(int(image.shape[axis]), shards.mesh.size(dim)))
        for dim, axis in enumerate(shards.axes)
    ):
        refuse_idle_ranks(tensors)
    dims = [dim for dim, axis in enumerate(shards.axes) if axis or (axis == 0 and options.across_samples)]
    count = math.prod(image.shape[2:]) * (image.shape[0] if options.across_samples else 1)
    fused = options._replace(activation=None) if residual is not None else options
    shared = _Shared(fused, eps, momentum, [(shards.mesh, dim) for dim in dims], count)
    with torch.no_grad():
        kept = [each.to_local() if hasattr(each, "device_mesh") else each for each in running]
    output = _SharedNorm.apply(
        shared, shards.local_image(image), *(each if each is None else shards.local(each) for each in terms), *kept
    )
    if residual is not None:
        value = output.float() + shards.local_image(residual)
        output = (activate(options.activation, value) if options.activation else value).to(output.dtype)
    return shards.whole(output, image.shape)


@torch.compiler.allow_in_graph
def _in_graph(options: str, eps: float, *tensors: Any) -> Any:
    return sharded_norm(options_from(options), eps, [*tensors])


def through_shards(options: NormOptions, eps: float, tensors: list[Any]) -> Any:
    return _in_graph(as_text(options), eps, *tensors)

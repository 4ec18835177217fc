"""Checks a norm's arguments, and describes its results."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from tilewright.kernels.norms.layout import MOST_EXTENT
from tilewright.ops.describe import checks
from tilewright.ops.describe.images import suggests_channels_last
from tilewright.problem import Tensor, activations, channels_last, row_major
from tilewright.problem.norm import MOMENTS, RUNNING, Norm


class NormOptions(NamedTuple):
    """As in `Norm`, but an activation may still be a name. `out_dtype` is the output's, if not the input's own.

    A norm `gives` its "output", or the "terms" for a convolution's prologue. In either pass it may give only the
    "moments" of a shard, which another call takes once they have been merged with those of other shards.
    """

    groups: int
    across_samples: bool = False
    activation: Any = None
    out_dtype: str | None = None
    gives: str = "output"


def image_like(name: str, input: Tensor, dtype: str) -> Tensor:
    order = channels_last if len(input.shape) > 2 and suggests_channels_last(input) else row_major
    return Tensor.dense(name, dtype, input.shape, order(len(input.shape)))


def _check(groups: int, tensors: Mapping[str, Tensor]) -> None:
    if len(shape := tensors["input"].shape) < 2:
        raise ValueError(f"input must have shape (N, C, ...), not {shape}")
    if any(isinstance(size, int) and size >= MOST_EXTENT for size in (*shape[:2], math.prod(shape[2:]))):
        raise ValueError(f"input must have fewer than {MOST_EXTENT} samples, channels and pixels, but is {shape}")
    if shape[1] % checks.integer("num_groups", groups, least=1):
        raise ValueError(f"num_groups={groups} does not divide the {shape[1]} channels of input {shape}")
    vectors = dict.fromkeys(("weight", "bias", *RUNNING), shape[1:2])
    shapes = vectors | {"residual": shape, "gradient": shape}
    for name, tensor in tensors.items():
        checks.dtype(name, tensor.dtype, checks.FLOATS)
        if tensor.shape != shapes.get(name, tensor.shape):
            raise ValueError(f"{name} must have shape {shapes[name]}, not {tensor.shape}")


def _vector(name: str, dtype: str, size: int) -> Tensor:
    return Tensor(name, dtype, (size,), (1,))


def _forward_results(options: NormOptions, tensors: Mapping[str, Tensor]) -> list[Tensor]:
    input = tensors["input"]
    shape = (options.groups,) if options.across_samples else (input.shape[0], options.groups)
    statistics = [Tensor.dense(name, "float32", shape, row_major(len(shape))) for name in ("mean", "rstd")]
    running = [tensors[name] for name in RUNNING if "momentum" in tensors]
    updated = [_vector(f"new_{each.name}", each.dtype, *each.shape) for each in running]
    if options.gives == "terms":
        sets = 1 if options.across_samples else input.shape[0]
        return [Tensor.dense("terms", "float32", (2, sets, input.shape[1]), row_major(3)), *statistics, *updated]
    return [image_like("output", input, options.out_dtype or input.dtype), *statistics, *updated]


def _backward_results(tensors: Mapping[str, Tensor]) -> list[Tensor]:
    input = tensors["input"]
    terms = [
        _vector(f"{name}_gradient", (tensors.get(name) or tensors.get("weight") or input).dtype, input.shape[1])
        for name in ("weight", "bias")
    ]
    added = [image_like("residual_gradient", input, tensors["residual"].dtype)] if "residual" in tensors else []
    return [image_like("input_gradient", input, input.dtype), *terms, *added]


def describe_norm(options: NormOptions, tensors: Mapping[str, Tensor]) -> Norm:
    """The tensors are those that `Norm` calls its inputs, with the numbers first."""
    _check(options.groups, tensors)
    activation = activations.of_one_value("a norm's activation", options.activation)
    if options.gives == "moments":
        samples, channels, *_ = tensors["input"].shape
        shape = 1 if options.across_samples else samples, channels, MOMENTS
        results = [Tensor.dense("own_moments", "float32", shape, row_major(len(shape)))]
    else:
        results = _backward_results(tensors) if "gradient" in tensors else _forward_results(options, tensors)
    return Norm(options.groups, options.across_samples, activation, tuple(tensors.values()), tuple(results))

"""The shapes and layouts that every kind of convolution checks and gives in the same way."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright.ops.describe import epilogue, layouts
from tilewright.ops.operation import Described
from tilewright.problem import Ints, Problem, Tensor, channels_last, row_major


def suggests_channels_last(tensor: Tensor) -> bool:
    """PyTorch's reading of strides: they never shrink from channels out to samples. If in doubt, it says no."""
    ordered = tensor.permuted(channels_last(len(tensor.shape)))
    ends = [size * stride for size, stride in ordered.axes]
    nested = all(stride >= end for stride, end in zip(ordered.strides[1:], ends, strict=False))
    return nested and tensor.size > 0 and 0 != ordered.strides[0] != ends[-2]


def check_dimensions(rank: int, name: str, shape: Ints) -> None:
    if len(shape) not in (rank + 1, rank + 2):
        names = ", ".join("DHW"[-rank:])
        raise ValueError(f"{name} must have shape (N, C, {names}) or (C, {names}), not {shape}")


def check_weight(rank: int, shape: Ints, groups: int, letters: str = "K, C") -> None:
    if len(shape) != rank + 2 or 0 in shape[2:]:
        raise ValueError(
            f"weight must have shape ({letters}, {', '.join('TRS'[-rank:])}) with at least one tap, not {shape}"
        )
    if shape[0] % groups:
        raise ValueError(f"groups={groups} does not divide the {shape[0]} filters of weight {shape}")


def check_channels(rank: int, image: Tensor, weight: Ints, groups: int, needed: int) -> None:
    check_dimensions(rank, image.name, image.shape)
    if (channels := image.shape[-rank - 1]) != needed:
        raise ValueError(
            f"weight of shape {weight} with groups={groups} needs {needed} channels, "
            f"but {image.name} of shape {image.shape} has {channels}"
        )


def logical(rank: int, image: Tensor, in_layout: Any, channels: int) -> Tensor:
    if layout := layouts.named("in_layout", in_layout, for_matrices=False):
        layouts.check_stored(image, in_layout, rank + 2)
        return layout.crop(layout.read(image), channels)
    return image


def batched(rank: int, image: Tensor) -> Tensor:
    whole = len(image.shape) == rank + 2
    return image if whole else image.with_axes((1, image.shape[0] * image.strides[0]), *image.axes)


def _new_output(input: Tensor, weight: Tensor, dtype: str, shape: Ints, is_last: bool) -> Tensor:
    # PyTorch makes a 1-D input contiguous before it looks at the strides.
    deciding = (weight,) if len(shape) == 3 else (input, weight)
    order = channels_last if is_last or input.block or any(map(suggests_channels_last, deciding)) else row_major
    return Tensor.dense("output", dtype, shape, order(len(shape)))


def described(
    bare: Callable[[Tensor, Tensor], Problem],
    given: Tensor,
    sample_shape: Ints,
    tensors: epilogue.Tensors,
    activation: Any = None,
    out_dtype: Any = None,
    out_layout: Any = None,
    preactivation: Any = False,
    is_last: bool = False,
) -> Described:
    """`bare` gives the problem with no epilogue, for an input and an output that both have samples.

    A result that `is_last` is channels-last whatever the operands are.
    """
    rank = len(sample_shape) - 1
    input, dtype = batched(rank, given), epilogue.output_dtype(given, tensors.get("out"), out_dtype)
    if layout := layouts.named("out_layout", out_layout, for_matrices=False):
        result = layout.dense("output", dtype, (input.shape[0], *sample_shape))
    else:
        result = _new_output(input, tensors["weight"], dtype, (input.shape[0], *sample_shape), is_last)
        result = result.with_axes(*result.axes[-len(given.shape) :])

    def for_output(output: Tensor) -> Problem:
        if layout or len(output.shape) == rank + 2:
            return bare(input, layout.read(output) if layout else output)
        return bare(input, output.with_axes((1, output.size), *output.axes))

    return epilogue.complete(for_output, tensors, result, activation, out_layout, preactivation), result

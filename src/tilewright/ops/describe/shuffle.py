"""`pixel_shuffle` as a layout of a convolution's output. No value moves.

Filter (c, i, j) gives channel c of the pixel i rows down and j columns across. The kernel takes its filters in the
order (i, j, c), so that in a channels-last result each row of a shuffled square is one block of adjacent channels.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright.problem import Ints, Problem, Tensor, collapsed


def shuffled_shape(factor: int, shape: Ints, groups: int, layout: str | None) -> Ints:
    """Of one sample's result."""
    filters, *sizes = shape
    if len(sizes) != 2 or groups > 1 or layout:
        raise ValueError("shuffle needs a convolution in two dimensions, with one group and no out_layout")
    if filters % factor**2:
        raise ValueError(f"shuffle={factor} needs a multiple of {factor**2} filters, not {filters}")
    return filters // factor**2, *(size * factor for size in sizes)


def unshuffled(factor: int, image: Tensor) -> Tensor:
    """The result, or a residual, as the kernel sees it."""
    samples, channels, (rows, down), (columns, across) = image.axes
    (size, stride), *outer = nested = collapsed([channels, (factor, across), (factor, down)])
    if len(outer) > 1:
        raise ValueError(f"{image.name} with shuffle must be channels-last, but has strides {image.strides}")
    filters = math.prod(count for count, _ in nested), stride
    pixels = (rows // factor, down * factor), (columns // factor, across * factor)
    return replace(image.with_axes(samples, filters, *pixels), block=(size, outer[0][1]) if outer else None)


def with_filters_in_order(factor: int, problem: Problem) -> Problem:
    if problem.epilogue.sums_channels or problem.epilogue.moments:
        raise ValueError("shuffle takes neither statistics nor an activation that sums over the channels")

    def by_filter(tensor: Tensor) -> Tensor:
        (filters, stride), square = tensor.axes[0], factor**2
        return tensor.with_rows([(filters // square, square * stride), (square, stride)])

    return replace(problem, weight=by_filter(problem.weight), epilogue=problem.epilogue.with_filter_terms(by_filter))

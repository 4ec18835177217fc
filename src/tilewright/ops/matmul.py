"""The matrix product, described as a convolution with no spatial dimension."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.ops import checks
from tilewright.ops.call import Described, Operation, Request, public
from tilewright.problem import Axis, Ints, Problem, Tensor, row_major


def _batch(tensor: Tensor, sizes: Ints) -> tuple[Axis, ...]:
    """The fastest first, with a stride of zero where the tensor is broadcast."""
    given = itertools.chain(tensor.axes[-3::-1], itertools.repeat((1, 0)))
    return tuple((size, stride if own > 1 else 0) for size, (own, stride) in zip(sizes[::-1], given, strict=False))


def _describe(tensors: Sequence[Tensor], *keywords: Any) -> Described:
    a, b, bias = tensors[0], tensors[1], next(iter(tensors[2:]), None)
    checks.operands(a, b)
    shapes = f"a of shape {a.shape} and b of shape {b.shape}"
    if not a.shape or not b.shape:
        raise ValueError(f"{shapes} need at least one dimension each")
    # A vector is a matrix of one row or one column, which the result then lacks.
    rows, columns = a.axes[-2:-1], b.axes[-1:] if len(b.shape) > 1 else ()
    input = a.with_axes(*rows or [(1, 0)], a.axes[-1])
    weight = b.with_axes(*columns or [(1, 0)], b.axes[-2:][0])
    if input.shape[1] != weight.shape[1]:
        raise ValueError(f"{shapes} cannot be multiplied: {input.shape[1]} columns against {weight.shape[1]} rows")
    try:
        sizes = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(f"{shapes} have batch dimensions that do not broadcast") from None
    checks.bias(bias, a.dtype, weight.shape[0])

    whole = Tensor.dense("output", a.dtype, (*sizes, input.shape[0], weight.shape[0]), row_major(len(sizes) + 2))
    input, weight, output = (
        replace(matrix, batch=_batch(tensor, sizes))
        for matrix, tensor in ((input, a), (weight, b), (whole.with_axes(*whole.axes[-2:]), whole))
    )
    shape = (*sizes, *(size for size, _ in rows + columns))
    result = Tensor.dense("output", a.dtype, shape, row_major(len(shape)))
    return Problem(input, weight, output, bias, allows_tf32=checks.keywords(*keywords)), result


_MATMUL = Operation(("a", "b", "bias"), _describe, tf32_flag="matmul")


@public
def matmul(
    a: Any,
    b: Any,
    bias: Any = None,
    *,
    alpha: Any = 1.0,
    residual: Any = None,
    beta: float = 1.0,
    activation: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    in_layout: str | None = None,
    out_layout: str | None = None,
    precision: str | None = None,
    accumulate: str = "fp32",
) -> Request:
    """`a @ b + bias`, with the shapes of `torch.matmul`: vectors, batches and broadcasts, at any strides.

    `bias` has one value for each column of `b`. Sums are fp32, and are rounded once.
    """
    keywords = alpha, residual, beta, activation, out, out_dtype, in_layout, out_layout, accumulate
    return _MATMUL, (a, b) if bias is None else (a, b, bias), keywords, precision

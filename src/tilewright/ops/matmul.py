"""The matrix product, described as a convolution with no spatial dimension."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.ops import checks
from tilewright.ops.call import Operation, Request, public
from tilewright.problem import Problem, Tensor, row_major


def _describe(tensors: Sequence[Tensor], *keywords: Any) -> Problem:
    a, b, bias = tensors[0], tensors[1], next(iter(tensors[2:]), None)
    checks.operands(a, b)
    if not a.shape or not b.shape:
        raise ValueError(f"a and b need at least one dimension, but their shapes are {a.shape} and {b.shape}")
    if a.shape[-1] != b.shape[-2:][0]:
        raise ValueError(
            f"a of shape {a.shape} has {a.shape[-1]} columns, but b of shape {b.shape} has not as many rows"
        )
    if len(a.shape) != 2 or len(b.shape) != 2:
        raise NotImplementedError(f"vectors and batches are not supported yet: a is {a.shape} and b is {b.shape}")
    checks.bias(bias, a.dtype, b.shape[1])
    checks.keywords(*keywords)
    return Problem(a, b.permuted((1, 0)), Tensor.dense("output", a.dtype, (a.shape[0], b.shape[1]), row_major(2)), bias)


_MATMUL = Operation(("a", "b", "bias"), _describe)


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
    """`a @ b + bias`, for `a` of shape (M, K), `b` of shape (K, N) and `bias` of shape (N,).

    Either matrix may be a transposed view. Sums are fp32, and are rounded once.
    """
    keywords = alpha, residual, beta, activation, out, out_dtype, in_layout, out_layout, precision, accumulate
    return _MATMUL, (a, b) if bias is None else (a, b, bias), keywords

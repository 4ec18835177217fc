"""The matrix product, with the shapes of `torch.matmul`."""

from __future__ import annotations

from typing import Any

from tilewright.api.public import public
from tilewright.ops.operation import Operation, OpKind
from tilewright.ops.request import Request, request


@public(OpKind.MATMUL, rank=0)
def matmul(
    operation: Operation,
    /,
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
    """`activation(alpha * a @ b + bias + beta * residual)`, with the shapes of `torch.matmul`, at any strides.

    `bias`, and `alpha` unless it is a number, have one value for each column of `b`. `in_layout` is that of `a`.
    """
    options = out_dtype, in_layout, out_layout, accumulate
    return request(operation, [a, b], bias, alpha, residual, beta, activation, out, options, precision)

"""The checks that all operations share. Each error names the argument and its value."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

from tilewright.problem import Tensor

LIMIT = 2**31

_DTYPES = ("float16", "bfloat16", "float32")
_PLANNED_DTYPES = ("int8", "float8_e4m3fn", "float8_e5m2")


def integer(name: str, value: Any, least: int, whole: Any = None) -> int:
    """`whole` is the argument that the value is a part of."""
    shown = value if whole is None else whole
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} takes integers, not {shown!r}")
    if not least <= int(value) < LIMIT:
        raise ValueError(f"{name} must be at least {least} and below 2^31, not {shown!r}")
    return int(value)


def one_of(name: str, value: Any, choices: Sequence[Any]) -> None:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def extents(name: str, shape: Sequence[int]) -> None:
    if max(shape, default=0) >= LIMIT:
        raise ValueError(f"every extent of {name} must be below 2^31, but its shape is {tuple(shape)}")


def operands(first: Tensor, second: Tensor) -> None:
    for tensor in (first, second):
        extents(tensor.name, tensor.shape)
        if tensor.dtype in _PLANNED_DTYPES:
            raise NotImplementedError(f"8-bit operands are not supported yet, and {tensor.name} is {tensor.dtype}")
        if tensor.dtype not in _DTYPES:
            raise TypeError(f"{tensor.name} must be {', '.join(_DTYPES[:-1])} or {_DTYPES[-1]}, not {tensor.dtype}")
    if first.dtype != second.dtype and (first.dtype, second.dtype) != ("float32", "float16"):
        raise TypeError(f"{second.name} is {second.dtype}, but {first.name} is {first.dtype}")


def bias(tensor: Tensor | None, dtype: str, length: int) -> None:
    if tensor and tensor.dtype not in (dtype, "float32"):
        raise TypeError(f"bias must be float32 or the operands' type, {dtype}, not {tensor.dtype}")
    if tensor and tensor.shape != (length,):
        raise ValueError(f"bias must have shape {(length,)}, not {tensor.shape}")


def keywords(
    alpha: Any,
    residual: Any,
    beta: Any,
    activation: Any,
    out: Any,
    out_dtype: Any,
    in_layout: Any,
    out_layout: Any,
    accumulate: Any,
    precision: Any,
) -> bool:
    """Whether TF32 is allowed."""
    one_of("precision", precision, (None, "ieee", "tf32"))
    one_of("accumulate", accumulate, ("fp32", "fp16"))
    if not isinstance(beta, numbers.Real):
        raise TypeError(f"beta must be a number, not {beta!r}")
    given = {
        "alpha": not (isinstance(alpha, numbers.Real) and alpha == 1),
        "residual": residual is not None,
        "activation": activation is not None,
        "out": out is not None,
        "out_dtype": out_dtype is not None,
        "in_layout": in_layout is not None,
        "out_layout": out_layout is not None,
        "accumulate='fp16'": accumulate == "fp16",
    }
    if missing := [name for name, is_given in given.items() if is_given]:
        raise NotImplementedError(f"not supported yet: {', '.join(missing)}")
    return bool(precision == "tf32")

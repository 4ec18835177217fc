"""The checks that all operations share. Each error names the argument and its value."""

from __future__ import annotations

import numbers
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.problem import FNUZ_DTYPES, FP8_DTYPES, Tensor

LIMIT = 2**31

FLOATS = ("float16", "bfloat16", "float32")
DTYPES = (*FLOATS, "int8", *FP8_DTYPES, *FNUZ_DTYPES)


def integer(name: str, value: Any, least: int, whole: Any = None) -> int:
    """`whole` is the argument that the value is a part of."""
    shown = value if whole is None else whole
    if type(value).__name__ == "SymInt":
        # A size that PyTorch is tracing. It is checked when the call runs.
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} takes integers, not {shown!r}")
    if not least <= int(value) < LIMIT:
        raise ValueError(f"{name} must be at least {least} and below 2^31, not {shown!r}")
    return int(value)


def shape(name: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, tuple | list):
        raise TypeError(f"{name} must be a shape, not {value!r}")
    return tuple(integer(name, each, 0, value) for each in value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def one_of(name: str, value: Any, choices: Sequence[Any]) -> None:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def extents(name: str, shape: Sequence[int]) -> None:
    # Sizes that PyTorch is tracing are checked when the call runs.
    if any(isinstance(size, int) and size >= LIMIT for size in shape):
        raise ValueError(f"every extent of {name} must be below 2^31, but its shape is {tuple(shape)}")


def dtype_name(asked: Any) -> str:
    try:
        return str(asked).removeprefix("torch.") if type(asked).__module__ == "torch" else np.dtype(asked).name
    except TypeError:
        raise TypeError(f"out_dtype must be a PyTorch or NumPy type, or its name, not {asked!r}") from None


def dtype(name: str, given: str, allowed: Sequence[str]) -> None:
    if given not in allowed:
        choices = " or ".join(filter(None, [", ".join(allowed[:-1]), allowed[-1]]))
        raise TypeError(f"{name} must be {choices}, not {given}")


def operands(first: Tensor, second: Tensor) -> None:
    for tensor in (first, second):
        extents(tensor.name, tensor.shape)
        dtype(tensor.name, tensor.dtype, DTYPES)
    pair = first.dtype, second.dtype
    if (
        first.dtype != second.dtype
        and pair != ("float32", "float16")
        and set(pair) not in (set(FP8_DTYPES), set(FNUZ_DTYPES))
    ):
        raise TypeError(f"{second.name} is {second.dtype}, but {first.name} is {first.dtype}")


def allowances(accumulate: Any, precision: Any, winograd: Any = False) -> dict[str, Any]:
    """What a problem may give up for speed."""
    one_of("precision", precision, (None, "ieee", "tf32"))
    one_of("accumulate", accumulate, ("fp32", "fp16"))
    # NVIDIA's switch overrides whatever a program asks of its libraries.
    allows_tf32 = precision == "tf32" and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"
    return {
        "allows_tf32": allows_tf32,
        "allows_fp16_sums": accumulate == "fp16",
        "allows_winograd": flag("winograd", winograd),
    }

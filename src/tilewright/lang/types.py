"""The types of traced values."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np


@dataclass(frozen=True)
class Type:
    """A type's name in printed source, the C type behind that name, and its NumPy type in the emulator."""

    name: str
    c_type: str
    numpy: type[Any]

    @cached_property
    def bytes(self) -> int:
        return np.dtype(self.numpy).itemsize

    @property
    def is_integer(self) -> bool:
        return issubclass(self.numpy, np.integer)

    def __repr__(self) -> str:
        return self.name


boolean = Type("bool", "bool", np.bool_)
u16 = Type("u16", "unsigned short", np.uint16)
i32 = Type("i32", "int", np.int32)
u32 = Type("u32", "unsigned", np.uint32)
i64 = Type("i64", "long long", np.int64)
u64 = Type("u64", "unsigned long long", np.uint64)
f32 = Type("f32", "float", np.float32)

# These only hold values: convert to f32 for arithmetic.
f16 = Type("f16", "unsigned short", np.float16)
bf16 = Type("bf16", "unsigned short", ml_dtypes.bfloat16)
i8 = Type("i8", "unsigned char", np.int8)
e4m3 = Type("e4m3", "unsigned char", ml_dtypes.float8_e4m3fn)
e5m2 = Type("e5m2", "unsigned char", ml_dtypes.float8_e5m2)
# AMD's fp8 has other biases, no negative zero and no infinity.
FNUZ = (
    Type("e4m3fnuz", "unsigned char", ml_dtypes.float8_e4m3fnuz),
    Type("e5m2fnuz", "unsigned char", ml_dtypes.float8_e5m2fnuz),
)

# Bytes that move as one. The emulator only copies them, and these are NumPy's scalars of their sizes. A u64 would do
# for the first, but the assembler of CUDA 13.0 can lose the upper half of one that is packed from 16-bit values.
u32x2 = Type("u32x2", "struct alignas(8) u32x2 { unsigned word[2]; };", np.complex64)
u32x4 = Type("u32x4", "struct alignas(16) u32x4 { unsigned word[4]; };", np.complex128)

SCALARS = (u16, i32, u32, i64, u64, f32, f16, bf16, i8, e4m3, e5m2, *FNUZ)
WORDS = (u32x2, u32x4)
FP8 = (e4m3, e5m2, *FNUZ)
STORAGE_ONLY = (f16, bf16, i8, *FP8, *WORDS)


def largest(type: Type) -> float:
    return float(ml_dtypes.finfo(type.numpy).max)  # type: ignore[no-untyped-call]


def converted(values: Any, type: Type) -> Any:
    """NumPy values as another type. Into 8 bits they are rounded to nearest and saturated, and NaN is 0 in an i8."""
    if type == i8:
        values = np.clip(np.rint(np.nan_to_num(values)), -128, 127)
    elif type in FP8:
        values = np.clip(values, -largest(type), largest(type))
    return values.astype(type.numpy)


def element_type(dtype: str) -> Type:
    """The type of an array's elements, from NumPy's name for it."""
    for scalar in SCALARS:
        if np.dtype(scalar.numpy).name == dtype:
            return scalar
    raise TypeError(f"kernels have no type for {dtype}")

"""Arrays of other libraries, which come and go through DLPack with no copy."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
from contextlib import suppress
from typing import Any

import numpy as np

from tilewright.runtime.arrays import ArrayKind, kind_of

_CPU, _INTEGER, _READ_ONLY = 1, 0, 1

# DLPack's codes for the types that NumPy and CuPy cannot exchange. They travel as integers of the same size.
_CODES = {"bfloat16": 4, "float8_e4m3fn": 10, "float8_e4m3fnuz": 11, "float8_e5m2": 12, "float8_e5m2fnuz": 13}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """The start of a `DLTensor`, up to its type's code."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("dimensions", ctypes.c_int32),
        ("code", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    """A `DLManagedTensorVersioned`. Capsules from before DLPack 1.0 hold a bare `DLTensor`, with no flags."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def _contents(capsule: Any) -> _Tensor | _Versioned:
    name = _capsule_name(capsule)
    return (_Versioned if name == b"dltensor_versioned" else _Tensor).from_address(_capsule_address(capsule, name))


class _Relabelled:
    """Exports an array with its type's code changed by a table. `code` is then the one that it had."""

    def __init__(self, array: Any, codes: dict[int, int]) -> None:
        self._array, self._codes, self.__dlpack_device__ = array, codes, array.__dlpack_device__

    def __dlpack__(self, **options: Any) -> Any:
        contents = _contents(capsule := self._array.__dlpack__(**options))
        tensor = contents.tensor if isinstance(contents, _Versioned) else contents
        self.code, tensor.code = tensor.code, self._codes.get(tensor.code, tensor.code)
        return capsule


def _is_writable(array: Any) -> bool:
    """Only a capsule with flags can say so. JAX's and TensorFlow's immutable arrays have none."""
    with suppress(TypeError):
        contents = _contents(_capsule := array.__dlpack__(max_version=(1, 0)))
        return isinstance(contents, _Versioned) and not contents.flags & _READ_ONLY
    return False


def _library_for(name: str, array: Any) -> Any:
    if array.__dlpack_device__()[0] == _CPU:
        return np
    for library in ("cupy", "torch"):
        if importlib.util.find_spec(library):
            return importlib.import_module(library)
    raise TypeError(f"{name} is a {type(array).__name__} on a GPU, and its result needs CuPy or PyTorch to allocate it")


def _viewed(array: Any, dtype: str) -> Any:
    return array.view(with_kind("array", array)[1].dtype(dtype))


def adopt(name: str, array: Any) -> Any:
    """The same memory as an array of a kind that we know."""
    if not hasattr(array, "__dlpack_device__"):
        raise TypeError(f"{name} must be a PyTorch, CuPy, NumPy or DLPack array, not {type(array).__name__}")
    if name == "out" and not _is_writable(array):
        raise ValueError(f"out is read-only: this {type(array).__name__} does not tell DLPack that it may be written")
    exported = _Relabelled(array, dict.fromkeys(_CODES.values(), _INTEGER))
    adopted = _library_for(name, array).from_dlpack(exported)
    return next((_viewed(adopted, dtype) for dtype, code in _CODES.items() if code == exported.code), adopted)


def with_kind(name: str, given: Any) -> tuple[Any, ArrayKind]:
    kind = kind_of(type(given))
    return (given, kind) if kind else with_kind(name, adopt(name, given))


def wait_for(result: Any) -> None:
    """Ends a call that adopted some array, whose library knows nothing of our stream and may free it at once."""
    with_kind("result", result)[1].wait_for(result)


def hand_back(result: Any, like: Any) -> Any:
    """Such a call's finished result, as an array of `like`'s library if that follows the array API standard."""
    wait_for(result)
    if kind_of(type(like)) or not hasattr(like, "__array_namespace__"):
        return result
    if code := _CODES.get(str(result.dtype).removeprefix("torch.")):
        result = _Relabelled(_viewed(result, f"int{8 * result.itemsize}"), {_INTEGER: code})
    return like.__array_namespace__().from_dlpack(result)

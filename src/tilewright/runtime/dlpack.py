"""Arrays of other libraries, which come and go through DLPack with no copy."""

from __future__ import annotations

import importlib
import importlib.util
from typing import Any

import numpy as np

from tilewright.runtime.arrays import Kind, kind_of

_CPU = 1


def adopt(name: str, array: Any) -> Any:
    """The same memory as an array of a kind that we know."""
    if not hasattr(array, "__dlpack_device__"):
        raise TypeError(f"{name} must be a PyTorch, CuPy, NumPy or DLPack array, not {type(array).__name__}")
    if array.__dlpack_device__()[0] == _CPU:
        return np.from_dlpack(array)
    for library in ("cupy", "torch"):
        if importlib.util.find_spec(library):
            return importlib.import_module(library).from_dlpack(array)
    raise TypeError(f"{name} is a {type(array).__name__} on a GPU, and its result needs CuPy or PyTorch to allocate it")


def with_kind(name: str, given: Any) -> tuple[Any, Kind]:
    kind = kind_of(type(given))
    return (given, kind) if kind else with_kind(name, adopt(name, given))


def hand_back(result: Any, like: Any) -> Any:
    """The result as an array of `like`'s library, if that follows the array API standard."""
    return like.__array_namespace__().from_dlpack(result) if hasattr(like, "__array_namespace__") else result

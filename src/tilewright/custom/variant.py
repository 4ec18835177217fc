"""A `jit` function as it is traced for one chip, one set of argument types and one set of constants."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tilewright.custom.binding import traced_for
from tilewright.lang import Array, Kernel, TraceError, Type, boolean, element_type, f32, i32, i64, number
from tilewright.lang.arrays import ArrayType, array_argument
from tilewright.lang.on_host import OnHost
from tilewright.problem import VECTOR_BYTES, Tensor
from tilewright.targets import Chip
from tilewright.targets.capabilities import array_types

_FLOATS, _BOOLS, _INTEGERS = (float, np.floating), (bool, np.bool_), (int, np.integer)


class Constant(NamedTuple):
    """An argument that is compiled in. Its type keeps 1, 1.0 and True apart."""

    type: type
    value: Any


# How one argument is traced. A plain `Type` is that of a number.
ArgumentType = ArrayType | Type | Constant


def number_type(name: str, value: Any) -> Type:
    if isinstance(value, _FLOATS):
        return f32
    if isinstance(value, _BOOLS):
        return boolean
    if isinstance(value, _INTEGERS):
        if not -(2**63) <= value < 2**63:
            raise ValueError(f"{name} must fit 64 bits, not be {value}")
        return i32 if -(2**31) <= value < 2**31 else i64
    raise TypeError(
        f"{name} must be an array or a number, not {type(value).__name__}: or annotate it as lang.constexpr"
    )


def element_type_on(chip: Chip, name: str, dtype: str) -> Type:
    if dtype not in (offered := dict.fromkeys([*array_types(chip), "int32", "int64"])):
        raise TypeError(f"{name} is {dtype}, which {chip.target} lacks: use {', '.join(offered)}")
    return element_type(dtype)


def array_type(tensor: Tensor, chip: Chip) -> ArrayType:
    dtype = element_type_on(chip, tensor.name, tensor.dtype)
    if not tensor.size:
        return ArrayType(dtype, len(tensor.shape), True, VECTOR_BYTES)
    if not tensor.shape or (tensor.strides[-1] != 1 and tensor.shape[-1] > 1):
        return ArrayType(dtype, len(tensor.shape), False, dtype.bytes)
    steps = [tensor.shape[-1], *(stride for size, stride in tensor.axes[:-1] if size > 1)]
    vector_bytes = math.gcd(VECTOR_BYTES, tensor.alignment_bytes, *(step * dtype.bytes for step in steps))
    return ArrayType(dtype, len(tensor.shape), True, max(vector_bytes, dtype.bytes))


def _declared(name: str, type: ArgumentType) -> Any:
    if isinstance(type, Constant):
        return type.value
    if isinstance(type, ArrayType):
        return array_argument(name, type)
    return number(name, i32) != 0 if type == boolean else number(name, type)


class Variant(NamedTuple):
    """`written` names the arrays that the kernel may store to, and `sizing` the numbers that its grid depends on."""

    kernel: Kernel
    written: frozenset[str]
    sizing: frozenset[str]


@functools.lru_cache(maxsize=1024)
def variant(function: Callable[..., Any], chip: Chip, types: tuple[tuple[str, ArgumentType], ...]) -> Variant:
    arguments: dict[str, Any] = {}

    @functools.wraps(function)
    def with_arguments(chip: Chip) -> None:
        arguments.update({name: _declared(name, type) for name, type in types})
        if (result := function(chip, **arguments)) is not None:
            raise TraceError(f"{function.__name__} returns {result!r}, but a kernel can only store its results")

    kernel = traced_for(chip, with_arguments)
    if kernel.grid.threads % chip.lanes or kernel.grid.threads > chip.threads:
        limits = f"a multiple of {chip.lanes} up to {chip.threads}"
        raise TraceError(f"a block's threads must be {limits} here, not {kernel.grid.threads}", kernel.grid.site)
    numbers = {name for name, type in types if isinstance(type, Type)}
    sizing = kernel.grid.blocks.reads if isinstance(kernel.grid.blocks, OnHost) else set()
    return Variant(kernel, _written(kernel, arguments), frozenset(numbers & sizing))


def _written(kernel: Kernel, arguments: Mapping[str, Any]) -> frozenset[str]:
    """Nobody knows what a kernel does through an address that it declares with `lang.pointer`, so that counts too."""
    arrays = {name: each for name, each in arguments.items() if isinstance(each, Array)}
    own = {each.start.symbol for each in arrays.values()}
    pointed = {each.symbol.name for each in kernel.parameters if each.symbol.type == i64 and each.symbol not in own}
    return frozenset(name for name, each in arrays.items() if each.is_written or name in pointed)

"""The arguments of a kernel that takes arrays, as `tw.jit` has it: the types that it is traced for."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, NamedTuple

from tilewright.lang import Kernel, Launch, Type, boolean, element_type, f32, i32, number, trace
from tilewright.lang.arrays import ArrayType, array_argument
from tilewright.lang.tree import Pointer
from tilewright.problem import VECTOR_BYTES, Tensor
from tilewright.targets import Chip
from tilewright.targets.capabilities import array_types


class Constant(NamedTuple):
    """An argument that is compiled in. Its type keeps 1, 1.0 and True apart."""

    type: type
    value: Any


# How one argument is traced. A plain `Type` is that of a number.
ArgumentType = ArrayType | Type | Constant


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


def declared(name: str, type: ArgumentType) -> Any:
    if isinstance(type, Constant):
        return type.value
    if isinstance(type, ArrayType):
        return array_argument(name, type)
    return number(name, i32) != 0 if type == boolean else number(name, type)


@lru_cache(maxsize=256)
def _traced(function: Callable[..., None], chip: Chip, *types: tuple[str, ArgumentType]) -> Kernel:
    @wraps(function)
    def with_arguments(chip: Chip) -> None:
        function(chip, **{name: declared(name, type) for name, type in types})

    return trace(with_arguments, chip)


def launch_of(function: Callable[..., None], chip: Chip, **arguments: Any) -> Launch:
    """A launch of one of our own such kernels, whose arrays are slices of a plan's operands and workspace.

    A tensor with no dimension is an fp32 number that each call passes, and an `int` is an argument that never changes.
    Anything else is compiled in.
    """

    def type_of(value: Any) -> ArgumentType:
        if isinstance(value, Tensor):
            return array_type(value, chip) if value.shape else f32
        return i32 if type(value) is int else Constant(type(value), value)

    def resolved(argument: Any) -> Any:
        if not isinstance(argument, Pointer):
            return argument
        given = arguments[argument.operand]
        return Pointer(given.name, given.offset * given.itemsize) if isinstance(given, Tensor) else given

    kernel = _traced(function, chip, *((name, type_of(value)) for name, value in arguments.items()))
    launch = kernel.bind(arguments)
    return Launch(kernel, launch.blocks, tuple(map(resolved, launch.arguments)))

"""A `jit` function as it is traced for one chip, one set of argument types and one set of constants."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tilewright.custom.binding import traced_for
from tilewright.kernels.core.signature import ArgumentType, declared
from tilewright.lang import Array, Kernel, TraceError, Type, boolean, f32, i32, i64
from tilewright.lang.on_host import OnHost
from tilewright.targets import Chip

_FLOATS, _BOOLS, _INTEGERS = (float, np.floating), (bool, np.bool_), (int, np.integer)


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
        arguments.update({name: declared(name, type) for name, type in types})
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

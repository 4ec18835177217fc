"""Putting the bits of several narrow values into one wide value, and taking them out. The first lies lowest."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from tilewright.lang.machine import Machine
from tilewright.lang.tracer import TraceError
from tilewright.lang.tree import Operation, Spelling
from tilewright.lang.types import Type, u32, u32x4
from tilewright.lang.values import Value, compute, operand


def _as_word(text: str, type: Type) -> str:
    return text if type == u32 else f"__builtin_bit_cast(u32, {text})"


@cache
def _join(type: Type, result: Type) -> Operation:
    def meaning(machine: Machine, *values: Any) -> Any:
        return np.stack(np.broadcast_arrays(*values), axis=-1).view(result.numpy)[..., 0][()]

    if result == u32x4:
        text = "u32x4{{" + ", ".join(_as_word(f"{{{index}}}", type) for index in range(4)) + "}}"
        return Operation("pack", result, meaning, Spelling(text), pure=True)
    return Operation("pack", result, meaning, Spelling("u32({0}) | u32({1}) << 16", infix=True), pure=True)


@cache
def _part(source: Type, type: Type, index: int) -> Operation:
    def meaning(machine: Machine, value: Any) -> Any:
        return np.ascontiguousarray(np.asarray(value)[..., None]).view(type.numpy)[..., index][()]

    word = f"{{0}}.word[{index}]"
    if source == u32x4:
        text = word if type == u32 else f"__builtin_bit_cast({type}, {word})"
    else:
        text = f"{type}(({{0}}) >> {16 * index})"
    return Operation("unpack", type, meaning, Spelling(text), pure=True)


def pack(values: Sequence[Value]) -> Value:
    """Values of one type that together fill a u32 or a u32x4."""
    type = values[0].type
    if (type.bytes, len(values)) == (2, 8):
        return pack([pack(values[index : index + 2]) for index in range(0, 8, 2)])
    result = {(2, 2): u32, (4, 4): u32x4}.get((type.bytes, len(values)))
    if result is None:
        raise TraceError(f"{len(values)} values of {type} fill neither a u32 nor a u32x4")
    return compute(_join(type, result), *(operand(value, type) for value in values))


def unpack(value: Value, type: Type) -> list[Value]:
    if (value.type, type.bytes) == (u32x4, 2):
        return [half for word in unpack(value, u32) for half in unpack(word, type)]
    if (value.type, type.bytes) not in ((u32, 2), (u32x4, 4)):
        raise TraceError(f"a {value.type} cannot be unpacked into {type}")
    source = operand(value, value.type)
    return [compute(_part(value.type, type, index), source) for index in range(value.type.bytes // type.bytes)]

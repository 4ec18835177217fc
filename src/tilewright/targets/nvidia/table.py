"""An array that is passed by value as a kernel argument, and read at run-time indices. It lies in constant memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from tilewright.lang import Int, Type, Value, i32, parameter
from tilewright.lang.machine import Machine
from tilewright.lang.tree import Items, Operation, Pointer, Spelling
from tilewright.lang.values import compute, operand

# All of a kernel's arguments together, under every driver. CUDA C++ Programming Guide: "Function Parameters".
MOST_ARGUMENT_BYTES = 4096


def _item(machine: Machine, items: Any, index: Any) -> Any:
    if (((index < 0) | (index >= len(items))) & machine.active).any():
        machine.fault("out of bounds", f"an index is outside a table of {len(items)} items")
    return np.take(items, index, mode="clip")


@cache
def _read(type: Type) -> Operation:
    return Operation("load_argument", type, _item, Spelling("{0}.item[{1}]"), pure=True)


class Table:
    """An argument of `length` numbers or addresses. The host computes `items(problem)`, and pads those with zeros."""

    def __init__(self, name: str, items: Callable[[Any], Sequence[int | Pointer]], type: Type, length: int) -> None:
        def padded(problem: Any) -> Items:
            given = items(problem)
            return Items(type, (*given, *[0] * (length - len(given))))

        struct = f"Table_{type}_{length}"
        self._type = type
        self._table = parameter(name, padded, Type(struct, f"struct {struct} {{ {type} item[{length}]; }};", object))

    def __getitem__(self, index: Int) -> Value:
        return compute(_read(self._type), operand(self._table, self._table.type), operand(index, i32))

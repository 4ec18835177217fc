"""Remembers the mutable state that some Python values reach, and puts it back. `torch/snapshot.py` adds PyTorch's."""

from __future__ import annotations

import collections
import copyreg
import io
import random
import socket
import sys
import threading
import types
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np

from tilewright.runtime.arrays import kind_of

_CONTAINERS = dict, list, tuple, set, frozenset, collections.deque

# These stand for state that cannot be put back.
_IRREVERSIBLE = Iterator, io.IOBase, socket.socket, type(threading.Lock()), type(threading.RLock())

# The libraries whose objects hold their own workings, and not a program's state.
_LIBRARIES = {*sys.stdlib_module_names, "numpy", "sympy", "tilewright", "torch"} - {"argparse", "collections", "types"}


def _slots(value: Any) -> dict[str, Any]:
    return {name: getattr(value, name) for name in copyreg._slotnames(type(value)) if hasattr(value, name)}  # type: ignore[attr-defined]


def _attributes(value: Any) -> list[Any]:
    """The table of an object's attributes, and the values in its slots."""
    return [vars(value) if type(value).__dictoffset__ else None, *_slots(value).values()]


def _items(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _are_same(first: Iterable[Any], second: Iterable[Any]) -> bool:
    return list(map(id, first)) == list(map(id, second))


def _refill_table(table: dict[Any, Any], old: dict[Any, Any]) -> None:
    """Past any methods of a subclass, and if possible without emptying it, since another thread may be reading it."""
    base = collections.OrderedDict if isinstance(table, collections.OrderedDict) else dict
    for key in [key for key in table if key not in old]:
        base.__delitem__(table, key)
    if not _are_same(table, old):
        base.clear(table)
    for key, value in old.items():
        if key not in table or table[key] is not value:
            base.__setitem__(table, key, value)


def _refill(container: Any, old: list[Any]) -> None:
    if not _are_same(container, old):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(old)


def _refill_slots(value: Any, old: dict[str, Any]) -> None:
    for name in _slots(value).keys() - old.keys():
        object.__delattr__(value, name)
    for name, each in old.items():
        object.__setattr__(value, name, each)


def _refill_array(array: Any, old: Any) -> None:
    if array.shape == old.shape and array.tobytes() != old.tobytes():
        array[...] = old


class Snapshot(ExitStack):
    """Leaving this puts back all that `keep` was given: containers, arrays, random generators and objects' attributes.

    An object that holds something irreversible, such as an iterator, a file or a lock, is left as it then is. To put
    back only its other attributes would leave it in a state that no call could have produced.
    """

    def __init__(self) -> None:
        super().__init__()
        # By identity. They hold the values, so that no identity is used again.
        self._seen: dict[int, Any] = {}
        self._reversible: dict[int, Any] = {}
        self.keep([random._inst, np.random.mtrand._rand])

    def keep(self, values: Iterable[Any]) -> None:
        waiting = list(values)
        while waiting:
            if id(value := waiting.pop()) not in self._seen:
                self.leave(value)
                waiting += self._keep_one(value)

    def leave(self, value: Any) -> None:
        """Nothing of this value is put back, by whatever way it is reached."""
        self._seen[id(value)] = value

    def _keep_one(self, value: Any) -> list[Any]:
        """Keeps a value's own state, and gives the values that it holds."""
        kind = type(value)
        if issubclass(kind, _CONTAINERS):
            if issubclass(kind, dict):
                self.callback(_refill_table, value, dict(value.items()))
            elif not issubclass(kind, tuple | frozenset):
                self.callback(_refill, value, list(value))
            return _items(value) + (_attributes(value) if self._is_object(value) else [])
        if (array_kind := kind_of(kind)) and not array_kind.is_read_only(value):
            self.callback(_refill_array, value, value.copy())
        elif issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
            self.callback(value.setstate, value.getstate())
        elif issubclass(kind, np.random.RandomState):
            self.callback(value.set_state, value.get_state(legacy=False))
        elif issubclass(kind, np.random.Generator):
            self.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
        elif self._is_object(value) and self._is_reversible(value):
            return self._keep_attributes(value)
        return []

    def _keep_attributes(self, value: Any) -> list[Any]:
        if copyreg._slotnames(type(value)):  # type: ignore[attr-defined]
            self.callback(_refill_slots, value, _slots(value))
        return _attributes(value)

    def _is_object(self, value: Any) -> bool:
        """Whether a value's attributes are the program's own state."""
        kind = type(value)
        return str(kind.__module__).partition(".")[0] not in _LIBRARIES and not issubclass(
            kind, type | types.ModuleType
        )

    def _is_reversible(self, start: Any) -> bool:
        waiting, reached = [start], {}
        while waiting:
            if id(value := waiting.pop()) in reached or id(value) in self._reversible:
                continue
            reached[id(value)], kind = value, type(value)
            if issubclass(kind, _IRREVERSIBLE) or kind.__module__ in ("queue", "threading"):
                return False
            waiting += _items(value) if issubclass(kind, _CONTAINERS) else []
            waiting += _attributes(value) if self._is_object(value) else []
        self._reversible |= reached
        return True

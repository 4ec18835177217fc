"""Tables of prepared calls, which stay bounded in a process that sees new shapes for ever."""

from __future__ import annotations

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


def remember(table: dict[K, V], key: K, value: V, most: int) -> V:
    """Adds an entry, and gives its value. A full table is emptied first, so that lookups need keep no order of use."""
    if len(table) >= most:
        table.clear()
    table[key] = value
    return value

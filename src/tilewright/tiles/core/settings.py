"""Marks on a config's fields, which tell planning what a setting does without planning knowing its name."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Annotated, Any, TypeVar, get_type_hints

T = TypeVar("T")

SAME_BITS, VARIANT = "same bits", "variant"

# The setting says who adds which sums or how operands travel, but not in what order any one sum is added.
SameBits = Annotated[T, SAME_BITS]

# The setting chooses among code paths that the cost model compares poorly, so the autotuner tries each.
Variant = Annotated[T, VARIANT]


_hints: Callable[[type], dict[str, Any]] = cache(partial(get_type_hints, include_extras=True))


def marked(config: object, mark: str) -> tuple[str, ...]:
    """The names of a config's settings that have this mark."""
    hints = _hints(type(config))
    return tuple(name for name, hint in hints.items() if mark in getattr(hint, "__metadata__", ()))

"""`tuning` and `force`. Like PyTorch's flags they hold for the whole process, since work may run on other threads."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tilewright.kernels import ALGORITHMS, Algorithm
from tilewright.problem import Problem


@dataclass(frozen=True)
class Forced:
    algorithm: Algorithm
    config: dict[str, Any]


# Compared by identity, and made anew at every change, so that no plan chosen before a change is reused after it.
@dataclass(frozen=True, eq=False)
class Preferences:
    tuning: bool = False
    forced: Forced | None = None

    @cached_property
    def with_tuning(self) -> Preferences:
        return self if self.tuning else replace(self, tuning=True)

    def forced_for(self, problem: Problem) -> Forced | None:
        """Where there is nothing to multiply, there is no kernel to choose."""
        return self.forced if problem.terms else None


current = Preferences()


@contextmanager
def _setting(name: str, value: Any) -> Iterator[None]:
    global current
    outer = getattr(current, name)
    current = replace(current, **{name: value})
    try:
        yield
    finally:
        current = replace(current, **{name: outer})


def tuning() -> AbstractContextManager[None]:
    """Inside this, a GPU call whose problem has no stored winner times its best candidates, and stores the fastest."""
    return _setting("tuning", True)


def force(kernel: str | Algorithm, **config: Any) -> AbstractContextManager[None]:
    """Inside this, calls use only this kernel, in a config with these values. They raise ValueError if it has none.

    The kernel is a name, or the decorated function from an edited copy of a kernel's file.
    """
    if isinstance(kernel, str):
        if kernel not in ALGORITHMS:
            raise ValueError(f"kernel must be one of {', '.join(ALGORITHMS)}, not {kernel!r}")
        kernel = ALGORITHMS[kernel]
    if not isinstance(kernel, Algorithm):
        raise TypeError(f"kernel must be a name or a function decorated with @algorithm, not {kernel!r}")
    return _setting("forced", Forced(kernel, config))

"""`tuning`, `force` and `prefer`. They hold for the whole process, since work may run on other threads."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from tilewright.kernels import ALGORITHMS, Algorithm
from tilewright.problem import AnyProblem
from tilewright.runtime import cache
from tilewright.runtime.blocks import OpenBlocks


@dataclass(frozen=True)
class Forced:
    """A kernel that a user has asked for. Where it cannot run a problem, a call fails only if it `is_required`."""

    algorithm: Algorithm
    config: dict[str, Any]
    is_required: bool

    def __hash__(self) -> int:
        return hash((self.algorithm, *self.config))


@dataclass(frozen=True, eq=False)
class Preferences:
    """How plans are chosen. Calls keep their plans by it, and compare it by identity, since that is quickest."""

    tuning: bool = False
    forced: Forced | None = None
    uses_store: bool = True

    @cached_property
    def with_tuning(self) -> Preferences:
        return _preferences(True, self.forced)

    @cached_property
    def deterministic(self) -> Preferences:
        """Timings differ from run to run, so under these neither tuning nor a stored winner chooses the plan."""
        return _interned(False, self.forced, False, None)

    def forced_for(self, problem: AnyProblem) -> Forced | None:
        """Where there is nothing to multiply, there is no kernel to choose."""
        return self.forced if problem.terms else None


@lru_cache(maxsize=256)
def _interned(tuning: bool, forced: Forced | None, uses_store: bool, store_state: Hashable) -> Preferences:
    return Preferences(tuning, forced, uses_store)


def _preferences(tuning: bool, forced: Forced | None) -> Preferences:
    """The same object for the same settings, so that plans outlast a block. Untuned ones last until a winner is new."""
    return _interned(tuning, forced, True, (cache.folder(), None if tuning else _new_winners))


def _publish(blocks: list[Forced | None]) -> None:
    """None stands for a block that asks for tuning."""
    global current
    current = _preferences(None in blocks, next(filter(None, reversed(blocks)), None))


def notice_new_winner() -> None:
    global _new_winners
    _new_winners += 1
    _blocks.publish()


_new_winners, _blocks = 0, OpenBlocks(_publish)
current = _preferences(False, None)


@contextmanager
def _block(forced: Forced | None) -> Iterator[None]:
    with _blocks.holding(forced):
        yield


def tuning() -> AbstractContextManager[None]:
    """Inside this, a GPU call whose problem has no stored winner times its best candidates, and stores the fastest."""
    return _block(None)


def _algorithm(kernel: str | Algorithm) -> Algorithm:
    if isinstance(kernel, str):
        if kernel not in ALGORITHMS:
            raise ValueError(f"kernel must be one of {', '.join(ALGORITHMS)}, not {kernel!r}")
        return ALGORITHMS[kernel]
    if not isinstance(kernel, Algorithm):
        raise TypeError(f"kernel must be a name or a function decorated with @algorithm, not {kernel!r}")
    return kernel


def force(kernel: str | Algorithm, **config: Any) -> AbstractContextManager[None]:
    """Inside this, calls use only this kernel, in a config with these values. They raise ValueError if it has none.

    The kernel is a name, or the decorated function from an edited copy of a kernel's file.
    """
    return _block(Forced(_algorithm(kernel), config, is_required=True))


def prefer(kernel: str | Algorithm, **config: Any) -> AbstractContextManager[None]:
    """As `force`, but a call that the kernel cannot run with these values is planned as usual."""
    return _block(Forced(_algorithm(kernel), config, is_required=False))

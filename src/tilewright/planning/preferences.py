"""`tuning`, `force`, `prefer` and `use_bundle`. They hold for the whole process, whose work may be on any thread."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from tilewright.kernels import ALGORITHMS, Algorithm
from tilewright.problem import AnyProblem
from tilewright.runtime import bundle, cache
from tilewright.runtime.blocks import OpenBlocks
from tilewright.runtime.engines import why_no_kernels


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
        return _interned(False, self.forced, False, bundle.current)

    def forced_for(self, problem: AnyProblem) -> Forced | None:
        """Where there is nothing to multiply, there is no kernel to choose."""
        return self.forced if problem.terms else None


@lru_cache(maxsize=256)
def _interned(tuning: bool, forced: Forced | None, uses_store: bool, store_state: Hashable) -> Preferences:
    return Preferences(tuning, forced, uses_store)


def _preferences(tuning: bool, forced: Forced | None) -> Preferences:
    """The same object for the same settings, so that plans outlast a block. Untuned ones last until a winner is new."""
    # Tuning would compile what a strict bundle lacks.
    tuning = tuning and not bundle.is_strict()
    return _interned(tuning, forced, True, (cache.folder(), bundle.current, None if tuning else _new_winners))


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


def use_bundle(folder: str | os.PathLike[str] | None, *, strict: bool = False) -> None:
    """From now on, kernels and winners come first from this folder, which `tilewright bundle` has made. None ends that.

    With `strict`, a call that needs any other kernel raises RuntimeError, and nothing is compiled or tuned.
    """
    found = None if folder is None else bundle.Bundle(folder, strict)
    if found and (reason := found.why_unusable()):
        found.complain(f"is passed over: {reason}")
    bundle.current = found
    why_no_kernels.cache_clear()
    _blocks.publish()

"""Compiles all that many calls need at once, where each call would otherwise compile its own in turn.

A compiled graph knows its calls in advance. Those of any other function are found by running it, and PyTorch's own
kernels then stand in for ours, so that every call gives its true result.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from tilewright.lang import Launch
from tilewright.ops.execute.kernel_call import Launcher
from tilewright.ops.request import Request
from tilewright.runtime.engines import Engine


class Launching(Protocol):
    """A plan, or anything else whose launches are traced when they are first asked for."""

    @property
    def launches(self) -> Sequence[Launch]: ...


Needed = tuple[Engine, Launching]


def needed_by(calls: Iterable[Launcher]) -> list[Needed]:
    return [(call.engine, plan) for call in calls for plan in call.needed_plans()]


@contextmanager
def _progress(total: int) -> Iterator[Callable[[], None]]:
    """Gives a function that counts one more as done. Only `warmup` shows a bar, and only on a terminal."""
    if deferral.get() is None:
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns, console = (*Progress.get_default_columns(), MofNCompleteColumn()), Console(stderr=True)
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        yield partial(progress.advance, progress.add_task("tilewright: compiling", total=total))


def compile_all(needed: Sequence[Needed]) -> None:
    with _progress(len(needed)) as advance, ThreadPoolExecutor(os.cpu_count()) as pool:
        loading = {}
        # Tracing needs Python's lock and compiling does not, so this thread traces while the others compile.
        for engine, plan in needed:
            for launch in plan.launches:
                if (key := (engine, launch.kernel)) not in loading:
                    loading[key] = pool.submit(engine.load, [launch.kernel])
            loading[key].add_done_callback(lambda _: advance())
        for each in loading.values():
            each.result()


@dataclass
class Deferral:
    """The kernel calls that have been put off. `stand_in` gives a request's result without them, or else None."""

    stand_in: Callable[[Request], Any]
    calls: dict[Launcher, None] = field(default_factory=dict)
    # While a stand-in runs, its own convolutions must not be given to our kernels.
    is_standing_in: bool = False

    def result_without(self, pieces: Sequence[Launcher], compute: Callable[[], Any]) -> Any:
        """What `compute` gives, if a call's pieces can be put off. None means that they must run now."""
        if not any(piece.can_be_deferred for piece in pieces):
            return None
        self.is_standing_in = True
        try:
            result = compute()
        finally:
            self.is_standing_in = False
        if result is not None:
            self.calls.update(dict.fromkeys(pieces))
        return result


# Only the thread that asked has its calls put off.
deferral: ContextVar[Deferral | None] = ContextVar("deferral", default=None)


@contextmanager
def deferring(stand_in: Callable[[Request], Any]) -> Iterator[Deferral]:
    token = deferral.set(deferred := Deferral(stand_in))
    try:
        yield deferred
    finally:
        deferral.reset(token)


@contextmanager
def undeferred() -> Iterator[None]:
    """Suspends `deferring`, for calls that must run now to be timed."""
    token = deferral.set(None)
    try:
        yield
    finally:
        deferral.reset(token)

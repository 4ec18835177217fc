"""Compiles all that a function's calls need at once, where each call would otherwise compile its own in turn.

Until then PyTorch's own kernels stand in for ours, so that every call gives its true result.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from tilewright.ops.execute.kernel_call import KernelCall
from tilewright.ops.request import Request


@dataclass
class Deferral:
    """The kernel calls that have been put off. `stand_in` gives a request's result without them, or else None."""

    stand_in: Callable[[Request], Any]
    calls: dict[KernelCall, None] = field(default_factory=dict)
    # While a stand-in runs, its own convolutions must not be given to our kernels.
    is_standing_in: bool = False

    def result_without(self, pieces: Sequence[KernelCall], compute: Callable[[], Any]) -> Any:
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

    def compile(self) -> None:
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        wanted = [(call.engine, plan) for call in self.calls for plan in call.needed_plans()]
        columns, console = (*Progress.get_default_columns(), MofNCompleteColumn()), Console(stderr=True)
        with (
            Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress,
            ThreadPoolExecutor(os.cpu_count()) as pool,
        ):
            task, loading = progress.add_task("tilewright: compiling", total=len(wanted)), {}
            # Tracing needs Python's lock and compiling does not, so this thread traces while the others compile.
            for engine, plan in wanted:
                for launch in plan.launches:
                    if (key := (engine, launch.kernel)) not in loading:
                        loading[key] = pool.submit(engine.load, [launch.kernel])
                loading[key].add_done_callback(lambda _: progress.advance(task))
            for each in loading.values():
                each.result()


# Only the thread that asked has its calls put off.
deferral: ContextVar[Deferral | None] = ContextVar("deferral", default=None)


@contextmanager
def deferring(stand_in: Callable[[Request], Any]) -> Iterator[Deferral]:
    token = deferral.set(deferred := Deferral(stand_in))
    try:
        yield deferred
    finally:
        deferral.reset(token)

"""Measurements that get ready side by side, each in a process of its own, and then have the machine in turns."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from typing import Any

# Gets ready, and gives the function that measures. It must survive pickling, and so must what it measures.
Task = Callable[[], Callable[[], Any]]

# In a worker: its task's second half.
_measure: Callable[[], Any]


def _get_ready(task: Task) -> None:
    global _measure
    _measure = task()


def _take_turn() -> Any:
    return _measure()


def _with_plain_errors(function: Callable[..., Any], *arguments: Any) -> Any:
    """A compiler's own errors may not survive pickling."""
    try:
        return function(*arguments)
    except Exception as error:
        raise ValueError(f"{type(error).__name__}: {error}") from None


class Turns(ExitStack):
    """Runs tasks in waves of `side_by_side`. No turn is taken while any task of its wave is still getting ready."""

    def __init__(self, tasks: Mapping[str, Task], side_by_side: int) -> None:
        super().__init__()
        self._waiting, self._side_by_side = dict(tasks), side_by_side
        self._wave: dict[str, tuple[ProcessPoolExecutor, Future[None]]] = {}

    def _start_wave(self) -> None:
        for name in list(self._waiting)[: self._side_by_side]:
            # A forked process cannot use the GPU.
            worker = self.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            self._wave[name] = worker, worker.submit(_with_plain_errors, _get_ready, self._waiting.pop(name))
        wait(ready for _, ready in self._wave.values())

    def take(self, name: str) -> Any:
        """What a task measures. Tasks must be taken in their order. One that fails raises ValueError."""
        if not self._wave:
            self._start_wave()
        worker, ready = self._wave.pop(name)
        try:
            with worker:
                ready.result()
                return worker.submit(_with_plain_errors, _take_turn).result()
        except BrokenProcessPool:
            raise ValueError("its process died") from None

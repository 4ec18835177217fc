"""Settings that `with` blocks make for the whole process. Blocks on different threads may end in any order."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

T = TypeVar("T")


class OpenBlocks(Generic[T]):
    """The values of the blocks that are open. `publish` is given them after each change, the latest last."""

    def __init__(self, publish: Callable[[list[T]], None]) -> None:
        self._publish, self._lock = publish, threading.RLock()
        self._values: dict[object, T] = {}

    @contextmanager
    def holding(self, value: T) -> Iterator[T]:
        block = object()
        try:
            with self._lock:
                self._values[block] = value
                self.publish()
            yield value
        finally:
            with self._lock:
                self._values.pop(block, None)
                self.publish()

    def publish(self) -> None:
        with self._lock:
            self._publish(list(self._values.values()))

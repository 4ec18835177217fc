"""Loading and launching through the HIP runtime, written from its documentation. It has never met a card."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tilewright.lang import Kernel, Launch
from tilewright.lang.tree import Pointer

# HIP counts a grid's threads in 32 bits.
MOST_THREADS = 2**32 - 1


class DriverError(RuntimeError):
    pass


class Device:
    """`library` is libamdhip64, as ctypes loads it."""

    def __init__(self, library: Any, index: int) -> None:
        self._library, self._index = library, index

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise DriverError(f"{name} failed with HIP error {status}")

    @contextmanager
    def _current(self) -> Iterator[None]:
        outer = ctypes.c_int()
        self._call("hipGetDevice", ctypes.pointer(outer))
        self._call("hipSetDevice", self._index)
        try:
            yield
        finally:
            self._call("hipSetDevice", outer.value)

    def load(self, kernel: Kernel, code: bytes) -> Any:
        module, function = ctypes.c_void_p(), ctypes.c_void_p()
        with self._current():
            self._call("hipModuleLoadData", ctypes.pointer(module), code)
            self._call("hipModuleGetFunction", ctypes.pointer(function), module, kernel.name.encode())
        # HIP may read the code again later, so it must stay alive.
        return function, code

    def launcher(
        self, launches: Sequence[tuple[Any, Launch]], operands: Sequence[str]
    ) -> Callable[[Sequence[int], int], None]:
        """A function of the operands' addresses and a stream that starts each (loaded function, launch) in turn."""
        for _, launch in launches:
            if launch.blocks * launch.kernel.grid.threads > MOST_THREADS:
                raise ValueError(f"{launch.kernel.name} would need 2^32 threads or more, which HIP cannot launch")

        def start(addresses: Sequence[int], stream: int) -> None:
            given = dict(zip(operands, addresses, strict=True))
            with self._current():
                for (function, _), launch in launches:
                    values = [
                        np.array(
                            each.at(given[each.operand]) if isinstance(each, Pointer) else each,
                            parameter.symbol.type.numpy,
                        )
                        for parameter, each in zip(launch.kernel.parameters, launch.arguments, strict=True)
                    ]
                    places = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
                    # Shared memory is declared in the kernel, so the launch asks for none.
                    sizes = launch.blocks, 1, 1, launch.kernel.grid.threads, 1, 1, 0
                    self._call("hipModuleLaunchKernel", function, *sizes, ctypes.c_void_p(stream), places, None)

        return start

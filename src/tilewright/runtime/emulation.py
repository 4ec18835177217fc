"""The process-wide switch that sends calls on host arrays to the emulator."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from tilewright.emulator import Run
from tilewright.targets import named_chip

current: Run | None = None


@contextmanager
def emulate(target: str = "sm90", sms: int = 2) -> Iterator[Run]:
    """Runs the GPU kernels themselves on host arrays, for a chip of `sms` multiprocessors.

    The default chip is tiny, so that persistent loops wrap even on small problems. A fault raises `KernelFault`.
    """
    global current
    if not isinstance(sms, int):
        raise TypeError(f"sms must be an integer, not {sms!r}")
    if sms < 1:
        raise ValueError(f"sms must be at least 1, not {sms}")
    run = Run(replace(named_chip(target), name=f"emulated {target}", sms=sms))
    outer, current = current, run
    try:
        yield run
    finally:
        current = outer

"""The process-wide switch that sends calls on host arrays to the emulator."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from tilewright.emulator import Run
from tilewright.runtime.blocks import OpenBlocks
from tilewright.targets import Chip, named_chip

# The chip of the latest block that is open. Plans are kept by it, so they outlast the block.
chip: Chip | None = None
_runs: list[Run] = []


def _publish(runs: list[Run]) -> None:
    global chip, _runs
    chip, _runs = runs[-1].chip if runs else None, runs


_blocks = OpenBlocks(_publish)


def run_on(emulated: Chip) -> Run:
    """The run that records launches on this chip. Another thread may have just ended the last one."""
    return next((run for run in reversed(_runs) if run.chip == emulated), None) or Run(emulated)


@contextmanager
def emulate(target: str = "sm90", sms: int = 2) -> Iterator[Run]:
    """Runs the GPU kernels themselves on host arrays, for a chip of `sms` multiprocessors.

    The default chip is tiny, so that persistent loops wrap even on small problems. A fault raises `KernelFault`.
    """
    if not isinstance(sms, int):
        raise TypeError(f"sms must be an integer, not {sms!r}")
    if sms < 1:
        raise ValueError(f"sms must be at least 1, not {sms}")
    with _blocks.holding(Run(replace(named_chip(target), name=f"emulated {target}", sms=sms))) as run:
        yield run

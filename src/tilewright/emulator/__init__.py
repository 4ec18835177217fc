"""Runs a traced kernel on NumPy, and catches its faults."""

from tilewright.emulator.faults import KernelFault
from tilewright.emulator.memory import Buffer
from tilewright.emulator.run import LaunchRecord, Run

__all__ = ["Buffer", "KernelFault", "LaunchRecord", "Run"]

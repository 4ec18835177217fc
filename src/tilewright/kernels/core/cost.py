"""What the families' cost models share. Each predicts a kernel's time from counts of its work, with no timing.

The `rates.json` beside each model has its constants, fitted by least squares to 6,000 timings of 170 problems on an
H100. Only sm90's `promotion_cycles` and `short_row_cycles` are estimates. Other chips take the same figures, which need
only rank plans.
"""

from __future__ import annotations

import json
from importlib import resources
from types import SimpleNamespace
from typing import Any, Protocol

from tilewright.problem import Problem
from tilewright.targets import Chip
from tilewright.tiles.core.access import Access

# What one Hopper SM does in a cycle: 16-bit products on the tensor cores, plain ones, and bytes of shared memory.
PRODUCTS_PER_CYCLE, FMAS_PER_CYCLE, SHARED_BYTES_PER_CYCLE = 2048, 128, 128
CYCLES_PER_US = 1940

Rates = SimpleNamespace


class Work(Protocol):
    """What one config of a kernel does for one problem, as counts."""

    @property
    def tiles(self) -> int: ...

    @property
    def blocks_per_sm(self) -> int: ...

    def predicted_us(self, problem: Any, chip: Chip) -> float: ...


def rates_of(family: str) -> Rates:
    return Rates(**json.loads((resources.files("tilewright.kernels") / family / "rates.json").read_bytes()))


def slowest(rates: Rates, *times: float) -> float:
    """A rounded maximum: two limits that are close get in each other's way. So each rate looks above the chip's own."""
    return float(sum(time**rates.sharpness for time in times) ** (1 / rates.sharpness))


def thread_store_cycles(rates: Rates, output: Access) -> float:
    """What each output costs, where threads store it."""
    return float(getattr(rates, f"store_cycles_along_{output.along}"))


def mainloop_us(rates: Rates, problem: Problem, busiest_cycles: float, loaded_bytes: float) -> float:
    """The busiest SM, or else the traffic to L2 or to device memory, sets a GEMM's time."""
    l2_us = (loaded_bytes + problem.output.bytes) / rates.l2_bytes_per_us
    limits = busiest_cycles / CYCLES_PER_US, l2_us, problem.bytes / rates.memory_bytes_per_us
    return float(rates.launch_us + slowest(rates, *limits))

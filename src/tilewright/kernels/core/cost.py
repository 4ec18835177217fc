"""What the families' cost models share. Each estimates a kernel's time from counts of its work, with no timing.

The `rates.json` beside each model has its constants, which scripts/cost_model fits to timings on an H100. Other chips
take the same figures, which need only rank plans. The fit puts arrays in their place, so a model only does arithmetic
on a rate: it takes `slowest`, and never `max`.
"""

from __future__ import annotations

import json
from functools import cache
from importlib import resources
from types import SimpleNamespace
from typing import Any, Protocol

from tilewright.problem import AnyProblem, Problem
from tilewright.targets import Chip
from tilewright.tiles.core.spec import OutputSpec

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

    @property
    def l2_bytes(self) -> float:
        """What all blocks together load."""

    def estimated_us(self, problem: Any, chip: Chip) -> float: ...


@cache
def rates_of(family: str) -> Rates:
    return Rates(**json.loads((resources.files("tilewright.kernels") / family / "rates.json").read_bytes()))


def slowest(rates: Rates, *times: float) -> float:
    """A rounded maximum: two limits that are close get in each other's way. So each rate looks above the chip's own."""
    return sum(time**rates.sharpness for time in times) ** (1 / rates.sharpness)


def thread_store_cycles(rates: Rates, output: OutputSpec) -> float:
    """What each output costs where threads store it, and load any residual."""
    cycles = getattr(rates, f"store_cycles_along_{output.along}")
    return cycles + (getattr(rates, f"residual_cycles_along_{output.along}") if output.residual else 0)


def memory_us(rates: Rates, problem: AnyProblem) -> float:
    """A phase of a channels-first dgrad writes only part of each sector, which must then be read too."""
    output = problem.output
    is_spaced = min(map(abs, output.strides)) > 1
    return (problem.bytes + is_spaced * output.size * rates.spaced_output_bytes) / rates.memory_bytes_per_us


def mainloop_us(rates: Rates, problem: Problem, busiest_cycles: float, loaded_bytes: float) -> float:
    """The busiest SM, or else the traffic to L2 or to device memory, sets a GEMM's time."""
    l2_us = (loaded_bytes + problem.output.bytes) / rates.l2_bytes_per_us
    return rates.launch_us + slowest(rates, busiest_cycles / CYCLES_PER_US, l2_us, memory_us(rates, problem))

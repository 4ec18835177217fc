"""What the families' cost models share. Each estimates a kernel's time from counts of its work, with no timing.

The `rates.json` beside each model has its constants, which scripts/cost_model fits to timings on an H100. Other cards
take them at their own `Pace`, until a survey gives their target a file such as `rates_sm89.json`. The fit puts arrays
in their place, so a model only does arithmetic on a rate: it takes `slowest`, and never `max`.
"""

from __future__ import annotations

import json
from functools import cache
from importlib import resources
from importlib.resources.abc import Traversable
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

from tilewright.lang import Type
from tilewright.problem import AnyProblem, Problem
from tilewright.targets import H100, Chip
from tilewright.targets.nvidia import peaks
from tilewright.tiles.core.spec import OutputSpec

# What one Hopper SM does in a cycle: 16-bit products on the tensor cores, and bytes of shared memory.
PRODUCTS_PER_CYCLE, SHARED_BYTES_PER_CYCLE = 2048, 128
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


def rates_file(family: str, target: str) -> Traversable:
    name = "rates.json" if target == H100.target else f"rates_{target}.json"
    return resources.files("tilewright.kernels") / family / name


@cache
def rates_of(family: str, target: str) -> Rates:
    file = rates_file(family, target)
    return Rates(**json.loads(file.read_bytes())) if file.is_file() else rates_of(family, H100.target)


class Pace(NamedTuple):
    """A card's clock, and the rates of its L2 and its memory, over the H100's."""

    clock: float = 1
    l2: float = 1
    memory: float = 1


def _takes_h100_rates(chip: Chip) -> bool:
    """The trees that correct Hopper's estimates know only the H100's own."""
    return chip.target == H100.target or chip.vendor != "nvidia"


@cache
def pace_of(chip: Chip) -> Pace:
    """NVIDIA states no rate for most L2 caches. Measured ones go roughly with the multiprocessors' cycles."""
    if _takes_h100_rates(chip):
        return Pace()
    clock = chip.speeds.clock_mhz / H100.speeds.clock_mhz
    return Pace(clock, clock * chip.sms / H100.sms, chip.speeds.memory_gb_per_s / H100.speeds.memory_gb_per_s)


def cycles_us(cycles: float, chip: Chip) -> float:
    return cycles / (CYCLES_PER_US * pace_of(chip).clock)


def tensor_cycles(products: float, types: tuple[Type, Type] | None, chip: Chip, fp16_sums: bool = False) -> float:
    """A limit that the rates lack, since `mma.sync` does not reach it on an H100. On GeForce it is the usual one."""
    if _takes_h100_rates(chip):
        return 0
    per_cycle = peaks.tensor_products_per_cycle(chip, types, fp16_sums)
    return products / per_cycle if per_cycle else 0


def slowest(rates: Rates, *times: float) -> float:
    """A rounded maximum: two limits that are close get in each other's way. So each rate looks above the chip's own."""
    return sum(time**rates.sharpness for time in times) ** (1 / rates.sharpness)


def thread_store_cycles(rates: Rates, output: OutputSpec) -> float:
    """What each output costs where threads store it, and load any residual."""
    cycles = getattr(rates, f"store_cycles_along_{output.along}")
    return cycles + (getattr(rates, f"residual_cycles_along_{output.along}") if output.residual else 0)


def l2_us(rates: Rates, size_bytes: float, chip: Chip) -> float:
    return size_bytes / (rates.l2_bytes_per_us * pace_of(chip).l2)


def memory_us(rates: Rates, problem: AnyProblem, chip: Chip) -> float:
    """A phase of a channels-first dgrad writes only part of each sector, which must then be read too."""
    output = problem.output
    is_spaced = min(map(abs, output.strides)) > 1
    size_bytes = problem.bytes + is_spaced * output.size * rates.spaced_output_bytes
    return size_bytes / (rates.memory_bytes_per_us * pace_of(chip).memory)


def mainloop_us(rates: Rates, problem: Problem, chip: Chip, busiest_cycles: float, loaded_bytes: float) -> float:
    """The busiest SM, or else the traffic to L2 or to device memory, sets a GEMM's time."""
    traffic_us = l2_us(rates, loaded_bytes + problem.output.bytes, chip), memory_us(rates, problem, chip)
    return rates.launch_us + slowest(rates, cycles_us(busiest_cycles, chip), *traffic_us)

"""Predicts a plan's time from counts, with no timing.

A step takes as long as the slowest of the tensor cores, shared memory and the loads. The busiest block's steps and
stores, or else the traffic to L2 or to device memory, set the whole time.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.kernels.algorithm import Work
from tilewright.problem import Problem, ceil_div
from tilewright.targets import Chip
from tilewright.targets.nvidia import wgmma

# What one Hopper SM does in a cycle.
PRODUCTS_PER_CYCLE = 2048
SHARED_BYTES_PER_CYCLE = 128


@dataclass(frozen=True)
class Rates:
    """Fitted by least squares to 3,400 timings of 48 layers on an H100, 19 of them from outside the suite.

    The limits add up through `_slowest`, so each alone looks higher than the chip's own.
    """

    cycles_per_us: float = 1710
    launch_us: float = 1.74
    cluster_launch_us: float = 0.245
    step_cycles: float = 2.5
    cluster_step_cycles: float = 12.7
    shortest_step_cycles: float = 126
    load_latency_cycles: float = 922
    received_bytes_per_cycle: float = 178
    requested_bytes_per_cycle: float = 283
    l2_bytes_per_us: float = 13.6e6
    memory_bytes_per_us: float = 3.24e6
    store_cycles_per_output: float = 0.068
    store_pass_cycles: float = 270
    sharpness: float = 2.54


RATES = Rates()


def _slowest(*times: float) -> float:
    """A rounded maximum: two limits that are close get in each other's way."""
    return float(sum(time**RATES.sharpness for time in times) ** (1 / RATES.sharpness))


def _step_cycles(work: Work, itemsize: int) -> float:
    tiling, rates = work.tiling, RATES
    read_bytes = tiling.filters // wgmma.ROWS * (wgmma.ROWS + tiling.pixels) * tiling.depth * itemsize
    multiplying = max(
        tiling.filters * tiling.pixels * tiling.depth / PRODUCTS_PER_CYCLE,
        read_bytes / SHARED_BYTES_PER_CYCLE,
    )
    return (
        rates.step_cycles
        + rates.cluster_step_cycles * (tiling.cluster > 1)
        + _slowest(
            multiplying,
            rates.shortest_step_cycles,
            work.received_bytes / rates.received_bytes_per_cycle,
            work.requested_bytes / rates.requested_bytes_per_cycle,
            rates.load_latency_cycles / work.lookahead_steps,
        )
    )


def predicted_us(work: Work, problem: Problem, chip: Chip) -> float:
    tiling, rates = work.tiling, RATES
    waves = ceil_div(work.tiles, chip.sms // tiling.cluster * tiling.cluster)
    main_loop = work.steps_per_tile * _step_cycles(work, problem.input.itemsize)
    store = tiling.group_filters * tiling.pixels * rates.store_cycles_per_output
    store += tiling.store_passes * rates.store_pass_cycles
    if tiling.pingpong:
        cycles = (waves - 1) * max(main_loop, (main_loop + store) / 2) + main_loop + store
    else:
        cycles = waves * (main_loop + store)
    l2_bytes = work.tiles * work.steps_per_tile * work.requested_bytes + problem.output.bytes
    busy_us = _slowest(
        cycles / rates.cycles_per_us, l2_bytes / rates.l2_bytes_per_us, problem.bytes / rates.memory_bytes_per_us
    )
    return rates.launch_us + rates.cluster_launch_us * (tiling.cluster > 1) + busy_us

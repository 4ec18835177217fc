"""Predicts a kernel's time from counts, with no timing.

A step takes as long as the slowest of the tensor cores, shared memory and the loads. The busiest SM's steps and stores,
or else the traffic to L2 or to device memory, set the whole time.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tilewright.kernels.algorithm import BoxWork, Gathering, HopperWork, PortableWork, Work
from tilewright.kernels.sm90.gather_configs import GATHERING_WARPS
from tilewright.problem import Problem, ceil_div
from tilewright.targets import Chip
from tilewright.targets.nvidia import wgmma
from tilewright.targets.nvidia.threads import WARPGROUP_THREADS
from tilewright.tiles.core.spec import Access, KernelSpec, spec_of

# What one Hopper SM does in a cycle: 16-bit products on the tensor cores, plain ones, and bytes of shared memory.
PRODUCTS_PER_CYCLE, FMAS_PER_CYCLE = 2048, 128
SHARED_BYTES_PER_CYCLE = 128


@dataclass(frozen=True)
class Rates:
    """Fitted by least squares to 6,000 timings of 170 problems on an H100, but for the two rates of
    promotion and short rows, which are estimates.

    The limits add up through `_slowest`, so each alone looks higher than the chip's own. Other chips take the same
    figures, which need only rank plans.
    """

    sharpness: float = 1.38
    cycles_per_us: float = 1940
    launch_us: float = 1.72
    cluster_launch_us: float = 0.184
    l2_bytes_per_us: float = 29.9e6
    memory_bytes_per_us: float = 4.28e6
    pass_launch_us: float = 1.33
    pass_bytes_per_us: float = 1.99e6

    step_cycles: float = 2.14
    promotion_cycles: float = 100
    cluster_step_cycles: float = 14.8
    shortest_step_cycles: float = 57.7
    short_row_cycles: float = 2.1
    load_latency_cycles: float = 490
    received_bytes_per_cycle: float = 565
    requested_bytes_per_cycle: float = 844

    gather_start_cycles: float = 2200
    gather_trip_cycles: float = 641
    gather_run_cycles: float = 0.477
    gather_load_cycles: float = 0.0505
    gather_sector_cycles: float = 0.0109

    tma_store_pass_cycles: float = 187
    tma_store_cycles: float = 0.0447
    vector_store_cycles: float = 0.0757
    channel_store_cycles: float = 0.475
    row_store_cycles: float = 0.291
    store_address_cycles: float = 1.98

    portable_product_cycles: float = 1.65
    portable_fma_cycles: float = 1.4
    portable_step_cycles: float = 1050
    portable_tile_cycles: float = 606
    portable_shared_cycles: float = 0.101
    portable_scalar_load_cycles: float = 0.182

    box_sharpness: float = 1.55
    box_launch_us: float = 1.02
    box_bytes_per_us: float = 3.99e6
    box_l2_bytes_per_us: float = 39.2e6
    box_stretch_bytes: float = 297
    box_scattered_bytes: float = 7750
    box_issue_cycles: float = 0.91
    box_setup_slots: float = 96.6
    box_shared_slots: float = 2.95
    box_copy_slots: float = 11.5
    box_load_slots: float = 11.4
    box_store_slots: float = 5.95
    box_transposing_slots: float = 4.91
    box_product_slots: float = 8.87
    box_latency_cycles: float = 676
    box_load_latency_cycles: float = 10
    box_arrival_bytes_per_cycle: float = 6.94
    box_lockstep: float = 0.0356
    box_last_cycles: float = 0.126
    box_lone_warp_cycles: float = 0.873


RATES = Rates()


def _slowest(*times: float) -> float:
    """A rounded maximum: two limits that are close get in each other's way."""
    return float(sum(time**RATES.sharpness for time in times) ** (1 / RATES.sharpness))


def _thread_store_cycles(output: Access, outputs: int) -> float:
    each = {
        "vectors": RATES.vector_store_cycles,
        "channels": RATES.channel_store_cycles,
        "rows": RATES.row_store_cycles,
    }
    return outputs * each[output.along]


def _gather_cycles(work: Gathering) -> float:
    """Each warp's share takes a trip to memory. Only the warps whose shares lie in a free patch can make theirs."""
    rates, shares = RATES, math.ceil(work.patch_runs / work.share_runs)
    each_load = rates.gather_load_cycles + rates.gather_sector_cycles * work.sectors_per_load
    trips = shares * _slowest(1 / GATHERING_WARPS, 1 / (shares * (work.patches - 1)))
    issuing = shares * work.share_runs * (rates.gather_run_cycles + work.loads_per_run * each_load)
    return work.patches_per_step * (trips * rates.gather_trip_cycles + issuing)


def _hopper_step_cycles(work: HopperWork, spec: KernelSpec) -> float:
    tiling, rates, (rows, columns) = work.tiling, RATES, work.tiling.group_shape
    row_bytes, groups = tiling.depth * spec.itemsize, 1 if tiling.pingpong else 2
    multiplying = max(
        tiling.filters * tiling.pixels * row_bytes / 2 / PRODUCTS_PER_CYCLE,
        groups * rows // wgmma.ROWS * (wgmma.ROWS + columns) * row_bytes / SHARED_BYTES_PER_CYCLE,
    )
    if spec.is_fp8:
        # Each warpgroup stops after each step to promote its sums. Only the other's products can fill the gap.
        promoting = rates.promotion_cycles + rows * columns / WARPGROUP_THREADS
        multiplying = max(multiplying, multiplying / groups + promoting)
    limits = (
        multiplying,
        rates.shortest_step_cycles,
        work.short_rows * rates.short_row_cycles,
        work.received_bytes / rates.received_bytes_per_cycle,
        work.requested_bytes / rates.requested_bytes_per_cycle,
        rates.load_latency_cycles / work.lookahead_steps,
        _gather_cycles(work.gathering) if work.gathering else 0,
    )
    return rates.step_cycles + rates.cluster_step_cycles * (tiling.cluster > 1) + _slowest(*limits)


def _hopper_cycles(work: HopperWork, problem: Problem, chip: Chip) -> float:
    tiling, rates, outputs = work.tiling, RATES, math.prod(work.tiling.group_shape)
    waves = ceil_div(work.tiles, chip.sms // tiling.cluster * tiling.cluster)
    main_loop = work.steps_per_tile * _hopper_step_cycles(work, spec_of(problem))
    if tiling.store_passes:
        store = outputs * rates.tma_store_cycles + tiling.store_passes * rates.tma_store_pass_cycles
    else:
        store = _thread_store_cycles(spec_of(problem).output, outputs) + tiling.pixels * rates.store_address_cycles
    # In ping-pong one group's store hides behind the other's mainloop, but each group still has both to do.
    between_tiles = (
        _slowest(main_loop, (main_loop + store) / 2) / _slowest(1, 0.5) if tiling.pingpong else main_loop + store
    )
    return rates.gather_start_cycles * (work.gathering is not None) + (waves - 1) * between_tiles + main_loop + store


def _portable_cycles(work: PortableWork, problem: Problem, chip: Chip) -> float:
    tiling, rates, spec, size = work.tiling, RATES, spec_of(problem), work.instruction.a_type.bytes
    products, rows = tiling.filters * tiling.pixels * tiling.depth, tiling.filters + tiling.pixels
    if work.instruction.registers == 1:
        multiplying = products / FMAS_PER_CYCLE * rates.portable_fma_cycles
    else:
        multiplying = products * size / 2 / PRODUCTS_PER_CYCLE * rates.portable_product_cycles
    warp_side = (tiling.filters * tiling.pixels / work.warps) ** 0.5
    shared = (2 * rows + work.warps * 2 * warp_side) * tiling.depth * size / SHARED_BYTES_PER_CYCLE
    scalar_rows = tiling.pixels * (spec.input.along != "vectors") + tiling.filters * (spec.weight.along != "vectors")
    loading = shared * rates.portable_shared_cycles + scalar_rows * tiling.depth * rates.portable_scalar_load_cycles

    # Blocks on one SM hide each other's latency, and share its throughput.
    tiles = ceil_div(work.tiles, chip.sms)
    resident = min(tiles, work.resident)
    step = _slowest(multiplying, loading, rates.portable_step_cycles / resident)
    store = _thread_store_cycles(spec.output, tiling.filters * tiling.pixels) / 2
    return tiles * (work.steps_per_tile * step + store + rates.portable_tile_cycles / resident)


def _box_us(work: BoxWork, problem: Problem, chip: Chip) -> float:
    """An SM's four schedulers share out the warps' issue slots, and its resident blocks hide each other's waits."""
    rates, blocks = RATES, ceil_div(work.tiles, chip.sms)
    slots = (
        rates.box_setup_slots
        + work.arithmetic
        + work.shared_accesses * rates.box_shared_slots
        + work.copies * rates.box_copy_slots
        + work.loads * rates.box_load_slots
        + work.stores * rates.box_store_slots
        + work.transposing_accesses * rates.box_transposing_slots
        + work.products * rates.box_product_slots
    )
    issuing = ceil_div(blocks * work.warps, 4) * slots * rates.box_issue_cycles
    alone = rates.box_latency_cycles + work.loads * rates.box_load_latency_cycles + slots * rates.box_lone_warp_cycles
    waiting = (ceil_div(blocks, work.resident) + blocks / work.resident) / 2 * alone
    scattered_bytes = work.scattered_stores * work.warps * rates.box_scattered_bytes
    l2_bytes = (
        work.tiles
        * work.boxes_per_block
        * (work.requested_bytes + work.stretches * rates.box_stretch_bytes + scattered_bytes)
    )
    limits = (
        *(cycles * work.boxes_per_block / rates.cycles_per_us for cycles in (issuing, waiting)),
        l2_bytes / rates.box_l2_bytes_per_us,
        problem.bytes / rates.box_bytes_per_us,
    )
    # Nothing is multiplied until the first patches have come, and nothing is loaded while the last are multiplied.
    ends = min(blocks, work.resident) ** rates.box_lockstep * (
        work.requested_bytes / rates.box_arrival_bytes_per_cycle + slots * work.warps * rates.box_last_cycles
    )
    return (
        rates.box_launch_us
        + ends / rates.cycles_per_us
        + float(sum(time**rates.box_sharpness for time in limits) ** (1 / rates.box_sharpness))
    )


def main_kernel_us(work: Work, problem: Problem, chip: Chip) -> float:
    if isinstance(work, BoxWork):
        return _box_us(work, problem, chip)
    tiling, rates = work.tiling, RATES
    if isinstance(work, HopperWork):
        cycles, step_bytes = _hopper_cycles(work, problem, chip), work.requested_bytes
    else:
        cycles = _portable_cycles(work, problem, chip)
        step_bytes = (tiling.filters + tiling.pixels) * tiling.depth * problem.input.itemsize
    l2_bytes = work.tiles * work.steps_per_tile * step_bytes + problem.output.bytes
    limits = cycles / rates.cycles_per_us, l2_bytes / rates.l2_bytes_per_us, problem.bytes / rates.memory_bytes_per_us
    return rates.launch_us + rates.cluster_launch_us * (tiling.cluster > 1) + _slowest(*limits)


def pass_us(scratch_bytes: int) -> float:
    """A small kernel that fills or sums a piece of the workspace."""
    return RATES.pass_launch_us + scratch_bytes / RATES.pass_bytes_per_us


def copy_us(size_bytes: int) -> float:
    """A kernel that reads so many bytes from device memory, and writes as many."""
    return pass_us(size_bytes * 3 // 2)


def host_us(launches: int) -> float:
    """What an eager call costs the slowest host that we measured beside an H100. The fastest took half as long."""
    return 19 + 9 * (launches - 1)

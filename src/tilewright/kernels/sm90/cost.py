"""The Hopper mainloops' cost model. A step takes as long as the slowest of the tensor cores, shared memory and the
loads, and the busiest SM runs its tiles' steps and stores one after another."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from tilewright.kernels.core import cost
from tilewright.kernels.core.cost import PRODUCTS_PER_CYCLE, SHARED_BYTES_PER_CYCLE, slowest
from tilewright.problem import Problem, ceil_div
from tilewright.targets import H100, Chip
from tilewright.targets.nvidia import wgmma
from tilewright.targets.nvidia.threads import WARPGROUP_THREADS
from tilewright.tiles.core.spec import KernelSpec, spec_of
from tilewright.tiles.core.tiling import HopperTiling

RATES = cost.rates_of("sm90", H100.target)

# With only two patches, the next cannot load while one is transformed and one is read.
TWO_PATCH_SLOWDOWN = 1.07


@dataclass(frozen=True)
class HopperWork:
    """A Hopper mainloop's `Work`. A step is one stage's products."""

    tiling: HopperTiling
    tiles: int
    steps_per_tile: float
    # How many steps the loads may run ahead of the products.
    lookahead_steps: int
    # What a block asks L2 for by TMA, in an average step.
    requested_bytes: float
    # The rows that TMA fetches in a step, and those of them that are too short to hide its walk to them.
    tma_rows: float = 0
    short_rows: int = 0
    # What a prologue in the loader takes in a step, and the shared memory that it reads and writes.
    prologue_cycles: float = 0
    prologue_bytes: float = 0
    blocks_per_sm: int = 1

    @property
    def l2_bytes(self) -> float:
        return self.tiles * self.steps_per_tile * self.requested_bytes

    def _start_cycles(self) -> float:
        return RATES.start_cycles

    def _gathering_cycles(self) -> float:
        return 0

    def _step_cycles(self, spec: KernelSpec) -> float:
        tiling, (rows, columns) = self.tiling, self.tiling.group_shape
        row_bytes, groups = tiling.depth * spec.itemsize, 1 if tiling.pingpong else 2
        multiplying = max(
            tiling.filters * tiling.pixels * row_bytes / 2 / PRODUCTS_PER_CYCLE,
            (groups * rows // wgmma.ROWS * (wgmma.ROWS + columns) * row_bytes + self.prologue_bytes)
            / SHARED_BYTES_PER_CYCLE,
        )
        if spec.product.is_fp8:
            # Each warpgroup stops after each step to promote its sums. Only the other's products can fill the gap.
            promoting = RATES.promotion_cycles + rows * columns / WARPGROUP_THREADS
            multiplying = slowest(RATES, multiplying, multiplying / groups + promoting)
        limits = (
            multiplying,
            RATES.shortest_step_cycles,
            self.tma_rows * RATES.row_cycles + self.short_rows * RATES.short_row_cycles,
            RATES.load_latency_cycles / self.lookahead_steps,
            self._gathering_cycles(),
            self.prologue_cycles,
        )
        return RATES.cluster_step_cycles * (tiling.cluster > 1) + slowest(RATES, *limits)

    def estimated_us(self, problem: Problem, chip: Chip) -> float:
        tiling, spec, outputs = self.tiling, spec_of(problem), math.prod(self.tiling.group_shape)
        waves = ceil_div(self.tiles, chip.sms // tiling.cluster * tiling.cluster)
        mainloop = self.steps_per_tile * self._step_cycles(spec) + RATES.tile_cycles
        if tiling.store_passes:
            store = outputs * RATES.tma_store_cycles + tiling.store_passes * RATES.tma_store_pass_cycles
            store += tiling.store_passes * RATES.tma_residual_cycles if spec.output.residual else 0
        else:
            store = outputs * cost.thread_store_cycles(RATES, spec.output) + tiling.pixels * RATES.store_address_cycles
        further_stages = bool(spec.output.preactivation) + spec.output.sums_channels / 2
        store += further_stages * outputs * RATES.store_cycles_along_vectors
        store += outputs * RATES.moment_cycles if spec.output.gives_moments else 0
        between_tiles = alone = mainloop + store
        if tiling.pingpong:
            # One group's store hides behind the other's mainloop, but each group still has both to do.
            between_tiles = slowest(RATES, mainloop, alone / 2) / slowest(RATES, 1, 0.5)
        cycles = self._start_cycles() + (waves - 1) * between_tiles + alone
        time_us = cost.mainloop_us(RATES, problem, chip, cycles, self.l2_bytes)
        return time_us + RATES.cluster_launch_us * (tiling.cluster > 1)


@dataclass(frozen=True, kw_only=True)
class GatherWork(HopperWork):
    """Adds what threads load. A run is the places that one load fills, and a share is the runs that a warp takes."""

    warps: int
    patches_per_step: float
    patch_runs: float
    share_runs: int
    loads_per_run: int
    sectors_per_load: float
    patches: int
    # Only the correction reads these: the shared memory that L1 goes without, and how a band's stores are aligned.
    shared_bytes: int
    band_alignment: int

    def _start_cycles(self) -> float:
        return RATES.gather_start_cycles

    def _gathering_cycles(self) -> float:
        """Each share takes a trip to memory. Only the warps whose shares lie in a free patch can make theirs."""
        shares = math.ceil(self.patch_runs / self.share_runs)
        each_load = RATES.gather_load_cycles + RATES.gather_sector_cycles * self.sectors_per_load
        trips = shares * slowest(RATES, 1 / self.warps, 1 / (shares * (self.patches - 1)))
        issuing = shares * self.share_runs * (RATES.gather_run_cycles + self.loads_per_run * each_load)
        return self.patches_per_step * (trips * RATES.gather_trip_cycles + issuing)


@dataclass(frozen=True, kw_only=True)
class WinogradWork(HopperWork):
    """A step multiplies half of a tile's pixels, and has this share of a patch. Shared memory sets its time.

    That fits timings on an H200 as it is, and the learnt correction has seen none of them.
    """

    patch_bytes: float
    patches: int
    is_corrected: ClassVar[bool] = False

    def _step_cycles(self, spec: KernelSpec) -> float:
        tiling, row_bytes = self.tiling, self.tiling.depth * spec.itemsize
        # Each warpgroup reads its filters and the pixels. TMA writes the filters, and the patch is rewritten too.
        moved_bytes = (2 * tiling.filters + tiling.pixels) * row_bytes + 3 * self.patch_bytes
        return moved_bytes / SHARED_BYTES_PER_CYCLE * (TWO_PATCH_SLOWDOWN if self.patches == 2 else 1)

"""The portable mainloop's cost model. The blocks on one SM hide each other's latency, and share its throughput."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.kernels.core import cost
from tilewright.kernels.core.cost import PRODUCTS_PER_CYCLE, SHARED_BYTES_PER_CYCLE
from tilewright.lang import f16
from tilewright.problem import Problem, ceil_div
from tilewright.targets import Chip
from tilewright.targets.nvidia import peaks
from tilewright.targets.warp_instruction import WarpInstruction
from tilewright.tiles.core.spec import spec_of
from tilewright.tiles.core.tiling import Tiling

# A ring hides no latency in about so many first steps, while it fills.
_FILLING_STEPS = 8


@dataclass(frozen=True)
class PortableWork:
    tiling: Tiling
    tiles: int
    steps_per_tile: float
    instruction: WarpInstruction
    warps: int
    blocks_per_sm: int
    l2_bytes: float
    # How many pixels of input a step loads.
    loaded_pixels: float
    buffers: int
    # The pixels of input that a tile loads before its first step, if they are a patch.
    first_pixels: int

    @property
    def is_corrected(self) -> bool:
        """The trees were fitted to no plan with a patch."""
        return not self.first_pixels

    def _product_cycles(self, rates: cost.Rates, chip: Chip) -> float:
        """The cost of the `mma.sync` products. `planning.correction` adjusts Hopper's other estimates, but not those of
        plans with a patch, which would look too quick beside them at the usual rate.
        """
        return rates.patch_product_cycles if chip.target == "sm90" and not self.is_corrected else rates.product_cycles

    def estimated_us(self, problem: Problem, chip: Chip) -> float:
        rates = cost.rates_of("portable", chip.target)
        tiling, spec, size = self.tiling, spec_of(problem), self.instruction.a_type.bytes
        outputs, rows = tiling.filters * tiling.pixels, tiling.filters + self.loaded_pixels
        if self.instruction.registers == 1:
            multiplying = outputs / peaks.fmas_per_cycle(chip) * rates.fma_cycles
        else:
            multiplying = outputs * size / 2 / PRODUCTS_PER_CYCLE * self._product_cycles(rates, chip)
        shared = 2 * (rows + (outputs * self.warps) ** 0.5) * size / SHARED_BYTES_PER_CYCLE
        sides = (self.loaded_pixels, spec.input), (tiling.filters, spec.weight)
        scalar_cycles = sum(count for count, access in sides if access.along != "vectors") * rates.scalar_load_cycles
        # A weight gradient loads each element by itself.
        loading = shared * rates.shared_cycles + (rows * rates.wgrad_load_cycles if spec.layer else scalar_cycles)

        tiles = ceil_div(self.tiles, chip.sms)
        together = min(tiles, self.blocks_per_sm)
        latency = rates.step_cycles + loading * tiling.depth / self.warps * rates.lone_warp_cycles
        if self.buffers > 2:
            filling = _FILLING_STEPS / max(self.steps_per_tile, _FILLING_STEPS)
            latency *= filling + (1 - filling) * rates.pipelined_latency
        is_staged = spec.input.along != "vectors" or self.instruction.prepare is not None
        start = rates.tile_cycles + is_staged * self.first_pixels * tiling.depth * rates.first_patch_cycles
        limit = cost.tensor_cycles(outputs * tiling.depth, spec.product.types, chip, self.instruction.sum_type == f16)
        step = cost.slowest(rates, tiling.depth * multiplying, tiling.depth * loading, latency / together, limit)
        store = outputs * cost.thread_store_cycles(rates, spec.output) / 2
        cycles = tiles * (self.steps_per_tile * step + store + start / together)
        return cost.mainloop_us(rates, problem, chip, cycles, self.l2_bytes)

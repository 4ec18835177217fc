"""The portable mainloop's cost model. The blocks on one SM hide each other's latency, and share its throughput."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.kernels.core import cost
from tilewright.kernels.core.cost import FMAS_PER_CYCLE, PRODUCTS_PER_CYCLE, SHARED_BYTES_PER_CYCLE
from tilewright.problem import Problem, ceil_div
from tilewright.targets import Chip
from tilewright.targets.warp_instruction import WarpInstruction
from tilewright.tiles.core.spec import spec_of
from tilewright.tiles.core.tiling import Tiling

RATES = cost.rates_of("portable")


@dataclass(frozen=True)
class PortableWork:
    tiling: Tiling
    tiles: int
    steps_per_tile: float
    instruction: WarpInstruction
    warps: int
    blocks_per_sm: int
    l2_bytes: float

    def estimated_us(self, problem: Problem, chip: Chip) -> float:
        tiling, spec, size = self.tiling, spec_of(problem), self.instruction.a_type.bytes
        outputs, rows = tiling.filters * tiling.pixels, tiling.filters + tiling.pixels
        if self.instruction.registers == 1:
            multiplying = outputs / FMAS_PER_CYCLE * RATES.fma_cycles
        else:
            multiplying = outputs * size / 2 / PRODUCTS_PER_CYCLE * RATES.product_cycles
        shared = 2 * (rows + (outputs * self.warps) ** 0.5) * size / SHARED_BYTES_PER_CYCLE
        sides = (tiling.pixels, spec.input), (tiling.filters, spec.weight)
        scalar_cycles = sum(count for count, access in sides if access.along != "vectors") * RATES.scalar_load_cycles
        # A weight gradient loads each element by itself.
        loading = shared * RATES.shared_cycles + (rows * RATES.wgrad_load_cycles if spec.layer else scalar_cycles)

        tiles = ceil_div(self.tiles, chip.sms)
        together = min(tiles, self.blocks_per_sm)
        latency = RATES.step_cycles + loading * tiling.depth / self.warps * RATES.lone_warp_cycles
        step = cost.slowest(RATES, tiling.depth * multiplying, tiling.depth * loading, latency / together)
        store = outputs * cost.thread_store_cycles(RATES, spec.output) / 2
        cycles = tiles * (self.steps_per_tile * step + store + RATES.tile_cycles / together)
        return cost.mainloop_us(RATES, problem, cycles, self.l2_bytes)

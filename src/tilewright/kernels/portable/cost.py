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

    def predicted_us(self, problem: Problem, chip: Chip) -> float:
        tiling, spec, size = self.tiling, spec_of(problem), self.instruction.a_type.bytes
        outputs, rows = tiling.filters * tiling.pixels, tiling.filters + tiling.pixels
        if self.instruction.registers == 1:
            multiplying = outputs / FMAS_PER_CYCLE * RATES.fma_cycles
        else:
            multiplying = outputs * size / 2 / PRODUCTS_PER_CYCLE * RATES.product_cycles
        shared = 2 * (rows + (outputs * self.warps) ** 0.5) * size / SHARED_BYTES_PER_CYCLE
        sides = (tiling.pixels, spec.input), (tiling.filters, spec.weight)
        scalar_rows = sum(count for count, access in sides if access.along != "vectors")
        loading = shared * RATES.shared_cycles + scalar_rows * RATES.scalar_load_cycles

        tiles = ceil_div(self.tiles, chip.sms)
        together = min(tiles, self.blocks_per_sm)
        step = cost.slowest(RATES, tiling.depth * multiplying, tiling.depth * loading, RATES.step_cycles / together)
        store = outputs * cost.thread_store_cycles(RATES, spec.output) / 2
        cycles = tiles * (self.steps_per_tile * step + store + RATES.tile_cycles / together)
        step_bytes = rows * tiling.depth * problem.input.itemsize
        return cost.mainloop_us(RATES, problem, cycles, self.tiles * self.steps_per_tile * step_bytes)

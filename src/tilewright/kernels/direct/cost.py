"""The cost model of the direct kernels, those for weight gradients included.

An SM's four schedulers share out its warps' issue slots, and the blocks that it holds hide each other's waits.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.kernels.core.cost import CYCLES_PER_US, rates_of, slowest
from tilewright.problem import AnyProblem, ceil_div
from tilewright.targets import Chip

RATES = rates_of("direct")


@dataclass(frozen=True)
class BoxWork:
    """A block loads a box's patch, multiplies it and stores it. The counts are for one warp and one box."""

    tiles: int
    boxes_per_block: int
    warps: int
    blocks_per_sm: int
    # Instructions that compute, accesses to shared and to global memory, and 16x16x16 matrix products.
    arithmetic: float
    shared_accesses: float
    copies: float
    loads: float
    stores: float
    products: float
    # Of those accesses, the ones that transpose into shared memory, and the stores whose lanes are far apart.
    transposing_accesses: float
    scattered_stores: float
    # What a box's copies ask of L2, and in how many separate stretches of memory.
    requested_bytes: float
    stretches: float

    def predicted_us(self, problem: AnyProblem, chip: Chip) -> float:
        blocks = ceil_div(self.tiles, chip.sms)
        slots = (
            RATES.setup_slots
            + self.arithmetic
            + self.shared_accesses * RATES.shared_slots
            + self.copies * RATES.copy_slots
            + self.loads * RATES.load_slots
            + self.stores * RATES.store_slots
            + self.transposing_accesses * RATES.transposing_slots
            + self.products * RATES.product_slots
        )
        issuing = ceil_div(blocks * self.warps, 4) * slots * RATES.issue_cycles
        alone = RATES.latency_cycles + self.loads * RATES.load_latency_cycles + slots * RATES.lone_warp_cycles
        waiting = (ceil_div(blocks, self.blocks_per_sm) + blocks / self.blocks_per_sm) / 2 * alone
        scattered_bytes = self.scattered_stores * self.warps * RATES.scattered_bytes
        box_bytes = self.requested_bytes + self.stretches * RATES.stretch_bytes + scattered_bytes
        limits = (
            *(cycles * self.boxes_per_block / CYCLES_PER_US for cycles in (issuing, waiting)),
            self.tiles * self.boxes_per_block * box_bytes / RATES.l2_bytes_per_us,
            problem.bytes / RATES.memory_bytes_per_us,
        )
        # Nothing is multiplied until the first patches come, and nothing is loaded while the last are multiplied.
        ends = self.requested_bytes / RATES.arrival_bytes_per_cycle + slots * self.warps * RATES.last_cycles
        ends *= min(blocks, self.blocks_per_sm) ** RATES.lockstep
        return float(RATES.launch_us + ends / CYCLES_PER_US + slowest(RATES, *limits))

"""The cost model of the direct kernels. Those for weight gradients share it, with rates of their own.

An SM's four schedulers share out its warps' issue slots, and the blocks that it holds hide each other's waits.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from tilewright.kernels.core.cost import cycles_us, l2_us, memory_us, rates_of, slowest, tensor_cycles
from tilewright.lang import f16
from tilewright.problem import AnyProblem, ceil_div
from tilewright.targets import Chip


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

    family: ClassVar[str] = "direct"

    @property
    def l2_bytes(self) -> float:
        return self.tiles * self.boxes_per_block * self.requested_bytes

    def estimated_us(self, problem: AnyProblem, chip: Chip) -> float:
        rates, blocks = rates_of(self.family, chip.target), ceil_div(self.tiles, chip.sms)
        slots = (
            rates.setup_slots
            + self.arithmetic
            + self.shared_accesses * rates.shared_slots
            + self.copies * rates.copy_slots
            + self.loads * rates.load_slots
            + self.stores * rates.store_slots
            + self.transposing_accesses * rates.transposing_slots
            + self.products * rates.product_slots
        )
        issuing = ceil_div(blocks * self.warps, 4) * slots * rates.issue_cycles
        alone = rates.latency_cycles + self.loads * rates.load_latency_cycles + slots * rates.lone_warp_cycles
        waiting = (ceil_div(blocks, self.blocks_per_sm) + blocks / self.blocks_per_sm) / 2 * alone
        scattered_bytes = self.scattered_stores * self.warps * rates.scattered_bytes
        box_bytes = self.requested_bytes + self.stretches * rates.stretch_bytes + scattered_bytes
        # They are of fp16 or of bf16, at one rate.
        multiplying = tensor_cycles(blocks * self.warps * self.products * 16**3, (f16, f16), chip)
        limits = (
            *(cycles_us(cycles * self.boxes_per_block, chip) for cycles in (issuing, waiting, multiplying)),
            l2_us(rates, self.tiles * self.boxes_per_block * box_bytes, chip),
            memory_us(rates, problem, chip),
        )
        # Nothing is multiplied until the first patches come, and nothing is loaded while the last are multiplied.
        ends = self.requested_bytes / rates.arrival_bytes_per_cycle + slots * self.warps * rates.last_cycles
        ends *= min(blocks, self.blocks_per_sm) ** rates.lockstep
        return rates.launch_us + cycles_us(ends, chip) + slowest(rates, *limits)

"""The least time that a problem could take."""

from __future__ import annotations

from dataclasses import dataclass

# Both measured on the H100: a large bf16 product on random data, and a device-to-device copy.
PEAK_FLOPS_PER_US = 800e6
PEAK_BYTES_PER_US = 3.0e6


@dataclass(frozen=True)
class Floor:
    flops: int
    bytes: int
    operand_bytes: int

    @property
    def peak_flops_per_us(self) -> float:
        return PEAK_FLOPS_PER_US * (2 if self.operand_bytes == 1 else 1)

    @property
    def arithmetic_us(self) -> float:
        return self.flops / self.peak_flops_per_us

    @property
    def memory_us(self) -> float:
        return self.bytes / PEAK_BYTES_PER_US

    @property
    def us(self) -> float:
        return max(self.arithmetic_us, self.memory_us)

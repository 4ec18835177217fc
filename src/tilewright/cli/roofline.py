"""The least time that a problem could take on a chip."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.cli.problems import Case
from tilewright.problem import as_gemm
from tilewright.targets import H100, Chip
from tilewright.targets.nvidia import peaks
from tilewright.tiles.core.spec import spec_of

# What an H100 sustains of its peaks: 800 TFLOP/s in a large bf16 product on random data, and 3.0 TB/s in a copy.
HOPPER_TENSOR_SHARE = 800e6 / (2 * 2048 * H100.sms * H100.speeds.clock_mhz)
HOPPER_MEMORY_SHARE = 3000 / H100.speeds.memory_gb_per_s


@dataclass(frozen=True)
class Floor:
    flops: int
    bytes: int
    flops_per_us: float
    bytes_per_us: float

    @property
    def arithmetic_us(self) -> float:
        return self.flops / self.flops_per_us

    @property
    def memory_us(self) -> float:
        return self.bytes / self.bytes_per_us

    @property
    def us(self) -> float:
        return max(self.arithmetic_us, self.memory_us)


def floor_of(case: Case, chip: Chip) -> Floor:
    """At the chip's peaks for the problem's types, or on Hopper at what it sustains. Other vendors get an H100's."""
    chip, product = chip if chip.vendor == "nvidia" else H100, spec_of(as_gemm(case.problem)).product
    tensor_share, memory_share = (HOPPER_TENSOR_SHARE, HOPPER_MEMORY_SHARE) if chip.target == H100.target else (1, 1)
    on_tensor_cores = tensor_share * peaks.tensor_products_per_cycle(chip, product.types, product.fp16_sums)
    flops_per_us = 2 * (on_tensor_cores or peaks.fmas_per_cycle(chip)) * chip.sms * chip.speeds.clock_mhz
    return Floor(case.flops, case.bytes, flops_per_us, memory_share * chip.speeds.memory_gb_per_s * 1e3)

"""The passes' cost model: a launch, and bytes at the speed of memory."""

from tilewright.kernels.core.cost import rates_of

RATES = rates_of("passes")


def pass_us(size_bytes: int) -> float:
    return float(RATES.launch_us + size_bytes / RATES.bytes_per_us)

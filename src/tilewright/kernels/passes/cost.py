"""The passes' cost model: a launch, and bytes at the speed of memory. Each pass has its own rates for those."""

from collections.abc import Callable

from tilewright.kernels.core.cost import pace_of, rates_of
from tilewright.targets import Chip


def pass_cost(name: str, size_bytes: int, chip: Chip) -> Callable[[], float]:
    rates, pace = vars(rates_of("passes", chip.target)), pace_of(chip).memory
    return lambda: rates[f"{name}_launch_us"] + size_bytes / (rates[f"{name}_bytes_per_us"] * pace)

"""The passes' cost model: a launch, and bytes at the speed of memory. Each pass has its own rates for those."""

from collections.abc import Callable

from tilewright.kernels.core.cost import rates_of

RATES = vars(rates_of("passes"))


def pass_cost(name: str, size_bytes: int) -> Callable[[], float]:
    return lambda: RATES[f"{name}_launch_us"] + size_bytes / RATES[f"{name}_bytes_per_us"]

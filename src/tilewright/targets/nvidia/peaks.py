"""How many products a multiprocessor makes in a cycle, at most. These give NVIDIA's published peaks."""

from __future__ import annotations

from tilewright.lang import Type, i8
from tilewright.targets.chip import Chip
from tilewright.targets.nvidia.mma import mma_sync

# Of fp16, with fp16 sums. All other chips, from Turing to GeForce Blackwell, make 512.
_PRODUCTS = {80: 1024, 87: 1024, 90: 2048, 100: 4096, 103: 4096, 110: 4096}


def fmas_per_cycle(chip: Chip) -> int:
    return 64 if chip.generation in (75, 80) else 128


def tensor_products_per_cycle(chip: Chip, types: tuple[Type, Type] | None, fp16_sums: bool = False) -> int:
    """0 if the tensor cores lack these types. None stands for IEEE fp32."""
    if not types or not mma_sync(*types, chip.generation):
        return 0
    is_halved = chip.speeds.is_geforce and not fp16_sums and types[0] != i8
    return _PRODUCTS.get(chip.generation, 512) * 2 // types[0].bytes // (1 + is_halved)

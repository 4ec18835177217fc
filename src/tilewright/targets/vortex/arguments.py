"""Where a kernel's arguments lie. They begin with the block of Vortex's own GEMM, so its host code and tools fit."""

from __future__ import annotations

from tilewright.lang import Kernel
from tilewright.problem import round_up

ADDRESS = 0x7FFF0000

# Offsets of u32s.
BLOCKS = 40
# The kernel sets this to 1, and does nothing else, on a chip that has the wrong lanes or too few warps for a block.
REFUSED = 44

_MATRICES = {"input": 16, "weight": 24, "output": 32}
_FIRST_OWN = 48


def header(m: int, n: int, k: int, blocks: int) -> list[tuple[str, int, int]]:
    """Each u32's name, offset and value. The sizes are only for those tools: our kernels have their own arguments."""
    return [("M", 0, m), ("N", 4, n), ("K", 8, k), ("blocks", BLOCKS, blocks), ("refused", REFUSED, 0)]


def offsets(kernel: Kernel) -> list[int]:
    found, free, end = [], dict(_MATRICES), _FIRST_OWN
    for symbol in (parameter.symbol for parameter in kernel.parameters):
        if symbol.name in free:
            found.append(free.pop(symbol.name))
        else:
            found.append(round_up(end, symbol.type.bytes))
            end = found[-1] + symbol.type.bytes
    return found

"""What a kernel for any chip asks of the one that it is traced for."""

from __future__ import annotations

from tilewright.lang import Type
from tilewright.targets.chip import Chip
from tilewright.targets.nvidia import mma, threads
from tilewright.targets.warp_instruction import WarpInstruction, plain_fma


def warp_instruction(chip: Chip, product_type: Type | None) -> WarpInstruction:
    """The matrix unit's instruction for a type. For None, and where the unit lacks the type, it is plain fp32."""
    return (product_type and mma.mma_sync(product_type, chip.generation)) or plain_fma(chip.lanes)


def follow_previous_kernel(chip: Chip) -> None:
    """On chips that can, lets all that comes before this overlap the end of the stream's previous kernel."""
    if chip.generation >= 90:
        threads.follow_previous_kernel()

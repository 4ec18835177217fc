"""What a kernel for any chip asks of the one that it is traced for."""

from __future__ import annotations

from tilewright.lang import Type
from tilewright.targets.chip import Chip
from tilewright.targets.nvidia import mma, threads
from tilewright.targets.warp_instruction import WarpInstruction, plain_fma


def warp_instruction(chip: Chip, types: tuple[Type, Type] | None) -> WarpInstruction:
    """The matrix unit's instruction for two operands. For None, and where the unit lacks a type, it is plain fp32."""
    return (types and mma.mma_sync(*types, chip.generation)) or plain_fma(chip.lanes)


def follow_previous_kernel(chip: Chip) -> None:
    """On chips that can, lets all that comes before this overlap the end of the stream's previous kernel."""
    if chip.generation >= 90:
        threads.follow_previous_kernel()

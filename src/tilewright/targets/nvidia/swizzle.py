"""The shared-memory swizzle that TMA and wgmma share. PTX ISA: "Swizzling Modes"."""

from __future__ import annotations

from typing import Any

CHUNK_BYTES = 16
SPANS_BYTES = (32, 64, 128)


def swizzled(address: Any, span_bytes: int) -> Any:
    """Where a byte really lies, for rows of `span_bytes`. The address is a number, an array or a traced value.

    Bits from 7 up are XORed into bits from 4 up. They are bits of the address itself and not of an offset in a tile,
    which is why wgmma may start reading at any row of a tile.
    """
    return address ^ (address >> 3 & span_bytes - CHUNK_BYTES)

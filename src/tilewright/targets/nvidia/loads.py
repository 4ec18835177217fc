"""Loads with a hint to the cache. PTX ISA: "ld"."""

from __future__ import annotations

from functools import cache

from tilewright.lang import Type, Value, boolean, i64, load
from tilewright.lang.memory import load_operation
from tilewright.targets.nvidia.ptx import Instruction


@cache
def _load(type: Type, masked: bool) -> Instruction:
    bits = 8 * type.bytes
    mnemonic = f"ld.global.L2::256B.b{bits}"
    text = f"{mnemonic} $result, [$address];"
    if masked:
        text = f"{{ .reg .pred p; setp.ne.b32 p, $mask, 0; mov.b{bits} $result, 0; @p {text} }}"
    name, meaning = f"{'masked_' * masked}load_with_neighbours_{type}", load_operation("global", type).meaning
    return Instruction(name, text, meaning, {"address": i64, "mask": boolean}, type, mnemonic)


def load_with_neighbours(type: Type, address: Value, mask: Value | bool) -> Value:
    """As `load`, for one element. On a miss, L2 fetches the 256 bytes around it, which suits device memory better."""
    # Inline PTX has no 8-bit registers.
    return load(type, address, mask) if type.bytes == 1 else _load(type, mask is not True)(address, mask)

"""The facts about a chip that kernels and planning rely on."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Chip:
    name: str
    target: str
    sms: int
    shared_bytes: int
    l2_bytes: int
    lanes: int = 32


H100 = Chip("NVIDIA H100 80GB HBM3", "sm90", sms=132, shared_bytes=227 * 1024, l2_bytes=50 << 20)

_CHIPS = {"sm90": H100}
_PLANNED = ("sm75", "sm80", "sm86", "sm89", "gfx908", "gfx90a", "gfx942", "vortex8", "vortex32")


def named_chip(target: str) -> Chip:
    """A typical chip of a target."""
    if target in _PLANNED:
        raise NotImplementedError(f"there are no kernels for target {target!r} yet, only for {', '.join(_CHIPS)}")
    if target not in _CHIPS:
        raise ValueError(f"target must be one of {', '.join(_CHIPS)}, not {target!r}")
    return _CHIPS[target]

"""The facts about a chip that kernels and planning rely on."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.problem import round_up

MOST_THREAD_REGISTERS = 255


def vendor_of(target: str) -> str:
    return "nvidia" if target.startswith("sm") else "amd" if target.startswith("gfx") else "vortex"


@dataclass(frozen=True)
class Speeds:
    """A card's boost clock and the peak rate of its memory. GeForce tensor cores add in fp32 at half their rate."""

    clock_mhz: int
    memory_gb_per_s: int
    is_geforce: bool = False


@dataclass(frozen=True)
class Chip:
    """Only NVIDIA's chips have `speeds` of their own. The others are planned at an H100's."""

    name: str
    target: str
    sms: int
    shared_bytes: int
    l2_bytes: int
    speeds: Speeds = Speeds(1980, 3352)
    lanes: int = 32
    # A multiprocessor's registers.
    registers: int = 65536

    @property
    def vendor(self) -> str:
        return vendor_of(self.target)

    @property
    def generation(self) -> int:
        """NVIDIA's compute capability, times ten. Other vendors' chips have none of its features, and give 0."""
        return int(self.target.removeprefix("sm")) if self.vendor == "nvidia" else 0

    @property
    def threads(self) -> int:
        """How many a multiprocessor holds."""
        if self.vendor == "nvidia":
            return {75: 1024, 80: 2048, 90: 2048, 100: 2048, 103: 2048}.get(self.generation, 1536)
        return (32 if self.vendor == "amd" else 16) * self.lanes

    def blocks_per_sm(self, threads: int, registers: int, shared_bytes: int) -> int:
        """How many blocks fit on a multiprocessor. Each of its four schedulers holds a quarter of the registers."""
        if registers > MOST_THREAD_REGISTERS:
            return 0
        warps = min(self.registers // 4 // (round_up(registers, 8) * self.lanes) * 4, self.threads // self.lanes)
        # The system keeps a KiB for each block.
        return min(warps // (threads // self.lanes), (self.shared_bytes + 1024) // (shared_bytes + 1024), 16)


H100 = Chip("NVIDIA H100 80GB HBM3", "sm90", sms=132, shared_bytes=227 * 1024, l2_bytes=50 << 20)

# NVIDIA's published figures.
_CARDS = {
    "t4": Chip("NVIDIA T4", "sm75", 40, 64 << 10, 4 << 20, Speeds(1590, 320)),
    "a100": Chip("NVIDIA A100 40GB", "sm80", 108, 163 << 10, 40 << 20, Speeds(1410, 1555)),
    "rtx3090": Chip("NVIDIA GeForce RTX 3090", "sm86", 82, 99 << 10, 6 << 20, Speeds(1695, 936, is_geforce=True)),
    "rtx4090": Chip("NVIDIA GeForce RTX 4090", "sm89", 128, 99 << 10, 72 << 20, Speeds(2520, 1008, is_geforce=True)),
    "l4": Chip("NVIDIA L4", "sm89", 58, 99 << 10, 48 << 20, Speeds(2040, 300)),
    "h100": H100,
    "b200": Chip("NVIDIA B200", "sm100", 148, 227 << 10, 126 << 20, Speeds(1965, 7672)),
    "rtx5090": Chip("NVIDIA GeForce RTX 5090", "sm120", 170, 99 << 10, 96 << 20, Speeds(2407, 1792, is_geforce=True)),
}

_CHIPS = {
    **{_CARDS[name].target: _CARDS[name] for name in ("t4", "a100", "rtx3090", "rtx4090", "h100", "b200", "rtx5090")},
    "gfx908": Chip("AMD Instinct MI100", "gfx908", sms=120, shared_bytes=64 * 1024, l2_bytes=8 << 20, lanes=64),
    "gfx90a": Chip("AMD Instinct MI210", "gfx90a", sms=104, shared_bytes=64 * 1024, l2_bytes=8 << 20, lanes=64),
    "gfx942": Chip("AMD Instinct MI300X", "gfx942", sms=304, shared_bytes=64 * 1024, l2_bytes=32 << 20, lanes=64),
    "vortex8": Chip("Vortex with 8 lanes", "vortex8", sms=1, shared_bytes=128 * 1024, l2_bytes=0, lanes=8),
    "vortex32": Chip("Vortex with 32 lanes", "vortex32", sms=1, shared_bytes=128 * 1024, l2_bytes=0),
    **_CARDS,
}
NAMES = [*_CHIPS]


def named_chip(target: str) -> Chip:
    """A card by its name, or a typical one of a target."""
    if target not in _CHIPS:
        raise ValueError(f"target must be one of {', '.join(_CHIPS)}, not {target!r}")
    return _CHIPS[target]

"""The portable mainloop's configs, and what their settings mean for the sums."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.lang import f32
from tilewright.targets import Chip
from tilewright.targets.capabilities import FP16_SUMS, warp_instruction, warp_instructions
from tilewright.targets.warp_instruction import WarpInstruction
from tilewright.tiles.core.settings import SameBits
from tilewright.tiles.core.spec import FP8_PROMOTION_TERMS, IEEE_PROMOTION_TERMS, PROMOTION_TERMS, KernelSpec
from tilewright.tiles.core.tiling import Tiling
from tilewright.tiles.warp.patch_table import patch_taps

# Each instruction rounds an fp16 sum by up to 2^-11. So many of them stay within the bound of 1e-2, on any data.
_FP16_ROUNDINGS = 32


@dataclass(frozen=True)
class Config(Tiling):
    warp_filters: SameBits[int]
    warp_pixels: SameBits[int]
    # A patch has room for so many pixels of input. With none, the input is loaded for each tap.
    patch_places: int

    @property
    def warps(self) -> int:
        return self.filters // self.warp_filters * (self.pixels // self.warp_pixels)

    def instruction_for(self, spec: KernelSpec, chip: Chip) -> WarpInstruction:
        return default_instruction(spec, chip)

    def row_bytes(self, spec: KernelSpec, chip: Chip) -> int:
        """One step's terms of a filter or of a pixel, as they lie in shared memory."""
        return self.depth * default_instruction(spec, chip).a_type.bytes


@dataclass(frozen=True)
class ChoosingConfig(Config):
    """For chips that have several instructions for a type."""

    instruction: str

    def instruction_for(self, spec: KernelSpec, chip: Chip) -> WarpInstruction:
        return warp_instructions(chip, spec.product.types)[self.instruction]


def default_instruction(spec: KernelSpec, chip: Chip) -> WarpInstruction:
    """The default, whose types are those of all the others."""
    return warp_instruction(chip, spec.product.types)


def has_fp16_sums(config: Config) -> bool:
    return isinstance(config, ChoosingConfig) and config.instruction == FP16_SUMS


def _promotion_terms(spec: KernelSpec, config: Config, chip: Chip) -> int | None:
    instruction = default_instruction(spec, chip)
    if has_fp16_sums(config):
        return _FP16_ROUNDINGS * (16 if chip.generation >= 80 else 8)
    if instruction.a_type == f32 and not instruction.prepare:
        return IEEE_PROMOTION_TERMS if spec.product.long_ieee_sum else None
    return FP8_PROMOTION_TERMS if spec.product.is_fp8 else PROMOTION_TERMS if spec.product.long_sum else None


def promotion_period(spec: KernelSpec, config: Config, chip: Chip) -> int | None:
    """After so many loads of the pixels, the sums are promoted. It is 0 if even one patch has too many terms."""
    terms = _promotion_terms(spec, config, chip)
    return terms and terms // (config.depth * (patch_taps(spec.window) if config.patch_places else 1))

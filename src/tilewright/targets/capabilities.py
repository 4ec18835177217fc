"""What a kernel for any chip asks of the one that it is traced for."""

from __future__ import annotations

from tilewright.lang import Type, f16, f32
from tilewright.problem import FNUZ_DTYPES, FP8_DTYPES
from tilewright.targets.amd import mfma
from tilewright.targets.chip import Chip
from tilewright.targets.nvidia import mma, threads
from tilewright.targets.vortex.wmma import wmma
from tilewright.targets.warp_instruction import WarpInstruction, plain_fma

FP16_SUMS = "mma_fp16_sums"


def array_types(chip: Chip) -> tuple[str, ...]:
    if chip.vendor == "vortex":
        return ("float32",)
    fp8 = FP8_DTYPES if chip.vendor == "nvidia" else FNUZ_DTYPES if chip.target == "gfx942" else ()
    return "float32", "float16", "bfloat16", "int32", "int8", *fp8


def warp_instructions(chip: Chip, types: tuple[Type, Type] | None) -> dict[str, WarpInstruction]:
    """Those that can multiply two operands, by name, the default first. None stands for IEEE fp32."""
    if chip.vendor == "amd":
        return mfma.wave_tiles(*types or (f32, f32), chip.target)
    if chip.vendor == "vortex":
        return {"wmma": wmma(chip.lanes), "fma": plain_fma(chip.lanes)}
    if not (instruction := types and mma.mma_sync(*types, chip.generation)):
        return {"fma": plain_fma(chip.lanes)}
    in_fp16 = types == (f16, f16) and mma.mma_sync(f16, f16, chip.generation, f16)
    return {"mma": instruction, FP16_SUMS: in_fp16} if in_fp16 else {"mma": instruction}


def warp_instruction(chip: Chip, types: tuple[Type, Type] | None) -> WarpInstruction:
    return next(iter(warp_instructions(chip, types).values()))


def follow_previous_kernel(chip: Chip) -> None:
    """On chips that can, lets all that comes before this overlap the end of the stream's previous kernel."""
    if chip.generation >= 90:
        threads.follow_previous_kernel()

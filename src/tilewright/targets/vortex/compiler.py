"""Source in, an RV32IMF ELF out."""

from __future__ import annotations

import re

from tilewright.targets import clang
from tilewright.targets.binary import Binary, CompileError
from tilewright.targets.vortex.start import ENTRY, JOIN, OPCODE, SPLIT, STACK_BYTES

_MACHINE = "--target=riscv32-unknown-elf", "-march=rv32imf", "-mabi=ilp32f", "-mno-relax"

# Lanes that split must meet at one join, so no asm may be copied. Products and sums round apart, as in the emulator.
_OPTIONS: tuple[str, ...] = "-ffreestanding", "-fno-pic", "-fconvergent-functions", "-ffp-contract=off"
_OPTIONS += f"-Wframe-larger-than={STACK_BYTES}", "-Werror=frame-larger-than"
_LINKING = f"--image-base={ENTRY:#x}", f"-Ttext={ENTRY:#x}", "--omagic"


def identity(target: str) -> tuple[object, ...]:
    return clang.version("vortex"), _MACHINE, _OPTIONS, _LINKING


def compile_source(source: str, target: str) -> Binary:
    code, assembly = clang.build(source, "vortex", _MACHINE, _OPTIONS, _LINKING)
    splits, joins = (len(re.findall(rf"\.insn r {OPCODE}, {each},", assembly)) for each in (SPLIT, JOIN))
    if splits != joins:
        raise CompileError(f"clang made {joins} joins of {splits}, so lanes would not meet again")
    return Binary(code, assembly, assembly)

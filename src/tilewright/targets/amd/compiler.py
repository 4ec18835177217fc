"""Source in, an HSA code object out. It needs neither a GPU nor ROCm."""

from __future__ import annotations

import re

from tilewright.targets import clang
from tilewright.targets.binary import Binary

# Version 5 loads from ROCm 5.2 on. clang's own default would need 6.3.
_MACHINE = "--target=amdgcn-amd-amdhsa", "-mcode-object-version=5"

# Left to itself, clang loads a kernel's many arguments in wide groups, and reserves scratch memory to spill those.
_OPTIONS = "-nogpulib", "-mllvm", "-amdgpu-ir-lower-kernel-arguments=0"


def identity(target: str) -> tuple[object, ...]:
    return clang.version("amd"), _MACHINE, _OPTIONS, target


def compile_source(source: str, target: str) -> Binary:
    code, assembly = clang.build(source, "amd", [*_MACHINE, f"-mcpu={target}"], _OPTIONS, ["-shared"])
    spilled_registers, registers = (
        sum(map(int, re.findall(rf"\.{name}:\s*(\d+)", assembly))) for name in ("vgpr_spill_count", "vgpr_count")
    )
    return Binary(code, assembly, assembly, 4 * spilled_registers, registers)

"""For each vendor, the way from a traced kernel to machine code."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from tilewright.lang import Kernel
from tilewright.targets.amd import compiler as amd_compiler
from tilewright.targets.amd.dialect import amd_source
from tilewright.targets.binary import Binary
from tilewright.targets.chip import vendor_of
from tilewright.targets.nvidia import compiler as nvidia_compiler
from tilewright.targets.nvidia.dialect import cuda_source
from tilewright.targets.vortex import compiler as vortex_compiler
from tilewright.targets.vortex.dialect import vortex_source


@dataclass(frozen=True)
class Toolchain:
    """Each function also takes the target. `identity` is all that a binary depends on besides its source."""

    source: Callable[[Kernel, str], str]
    compile: Callable[[str, str], Binary]
    identity: Callable[[str], tuple[object, ...]]
    source_suffix: str
    binary_suffix: str


def toolchain(target: str) -> Toolchain:
    match vendor_of(target):
        case "nvidia":
            nvidia = nvidia_compiler.compile_source, nvidia_compiler.identity
            return Toolchain(lambda kernel, _: cuda_source(kernel), *nvidia, ".cu", ".cubin")
        case "amd":
            amd = amd_compiler.compile_source, amd_compiler.identity
            return Toolchain(lambda kernel, _: amd_source(kernel), *amd, ".cpp", ".hsaco")
        case _:
            return Toolchain(vortex_source, vortex_compiler.compile_source, vortex_compiler.identity, ".cpp", ".elf")


@lru_cache(maxsize=256)
def source_of(kernel: Kernel, target: str) -> str:
    return toolchain(target).source(kernel, target)

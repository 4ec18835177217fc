"""NVRTC: CUDA source in, machine code out. It needs no GPU."""

from __future__ import annotations

import re
from functools import cache
from typing import Any

from tilewright.targets.binary import Binary, CompileError

INSTALL_HINT = "PyTorch for CUDA brings it; without PyTorch, install tilewright[cu12] or tilewright[cu13]"


def _nvrtc() -> Any:
    from cuda.bindings import nvrtc

    return nvrtc


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        raise CompileError(f"{function.__name__} failed with {status.name}")
    return results[0] if len(results) == 1 else results


@cache
def version() -> tuple[int, int]:
    try:
        major, minor = _call(_nvrtc().nvrtcVersion)
    except (ImportError, RuntimeError) as error:
        raise CompileError(f"NVIDIA's compiler, NVRTC, could not be loaded. {INSTALL_HINT}.") from error
    return major, minor


def _known_generations() -> list[int]:
    version()
    return list(_call(_nvrtc().nvrtcGetSupportedArchs))


def _architecture(target: str) -> str:
    """A chip also runs the code of the first chip of its major version, which an older NVRTC may know instead."""
    generation = int(target.removeprefix("sm"))
    usable = {generation, generation // 10 * 10}.intersection(_known_generations())
    if not usable:
        raise CompileError("NVRTC {}.{} cannot compile for {}: install a later one".format(*version(), target))
    # wgmma and setmaxnreg exist only in the architecture-specific form of sm90.
    return f"sm_{max(usable)}" + ("a" if target == "sm90" else "")


def options(target: str) -> tuple[str, ...]:
    architecture = _architecture(target)
    # Warnings 177 and 550 are about unused variables, which traced parts leave for the compiler to remove.
    return f"--gpu-architecture={architecture}", "--std=c++17", "--diag-suppress=177,550", "--ptxas-options=--verbose"


def identity(target: str) -> tuple[object, ...]:
    return version(), options(target)


def compile_source(source: str, target: str) -> Binary:
    version()
    nvrtc = _nvrtc()
    flags = [option.encode() for option in options(target)]
    program = _call(nvrtc.nvrtcCreateProgram, source.encode(), b"kernel.cu", 0, [], [])

    def fetch(size: Any, contents: Any) -> bytes:
        buffer = bytearray(_call(size, program))
        _call(contents, program, buffer)
        return bytes(buffer)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode()
        if status:
            raise CompileError(f"NVRTC could not compile a kernel for {target}:\n{log}")
        spilled_bytes = sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
        registers = max(map(int, re.findall(r"Used (\d+) registers", log)), default=None)
        ptx = fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).rstrip(b"\0").decode()
        return Binary(fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log, ptx, spilled_bytes, registers)
    finally:
        nvrtc.nvrtcDestroyProgram(program)

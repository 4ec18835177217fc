"""clang and its linker, as the ziglang package ships them. They serve AMD and Vortex."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tilewright.targets.binary import CompileError

# Kernels view the same bytes as several types, and their addresses may wrap.
_LANGUAGE = "-std=c++17", "-O2", "-fno-strict-aliasing", "-fwrapv", "-fno-exceptions", "-fno-math-errno"


def _program(extra: str) -> Path:
    if (package := importlib.util.find_spec("ziglang")) is None or package.origin is None:
        raise CompileError(f"compiling for this target needs clang: install tilewright[{extra}]")
    return Path(package.origin).with_name("zig")


def version(extra: str) -> str:
    _program(extra)
    return importlib.metadata.version("ziglang")


def build(
    source: str, extra: str, machine: Sequence[str], options: Sequence[str], linking: Sequence[str]
) -> tuple[bytes, str]:
    """The linked file and the assembly."""
    steps = (
        ["clang", *machine, *_LANGUAGE, *options, "-S", "kernel.cpp", "-o", "kernel.s"],
        ["clang", *machine, "-c", "kernel.s", "-o", "kernel.o"],
        ["ld.lld", *linking, "kernel.o", "-o", "kernel"],
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "kernel.cpp").write_text(source)
        for step in steps:
            done = subprocess.run([_program(extra), *step], cwd=folder, capture_output=True, text=True)
            if done.returncode:
                raise CompileError(f"{step[0]} could not build a kernel with {' '.join(machine)}:\n{done.stderr}")
        return (folder / "kernel").read_bytes(), (folder / "kernel.s").read_text()

"""What every vendor's compiler gives, and how it fails."""

from __future__ import annotations

from dataclasses import dataclass


class CompileError(RuntimeError):
    pass


@dataclass(frozen=True)
class Binary:
    """`log` is what the compiler said, or else its `assembly`. On NVIDIA that is PTX. Spills cost speed on a GPU."""

    code: bytes
    log: str
    assembly: str
    spilled_bytes: int = 0
    # A thread's, where the compiler chooses how many.
    registers: int | None = None

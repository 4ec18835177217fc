"""Finds out whether this machine can run our kernels, and through which array library."""

from __future__ import annotations

import importlib
import importlib.util

from tilewright.runtime.engines import why_no_kernels


def library_sees_gpu(name: str) -> bool:
    """For "torch" or "cupy"."""
    return bool(importlib.util.find_spec(name) and importlib.import_module(name).cuda.is_available())


def why_no_gpu(*libraries: str) -> str | None:
    """None if one of these libraries has a GPU that we have kernels for."""
    if not any(map(library_sees_gpu, libraries)):
        return f"no GPU was found through {' or '.join(libraries)}"
    return why_no_kernels(0)


def require_nvidia_gpu(command: str) -> None:
    if reason := why_no_gpu("torch") or (importlib.import_module("torch").version.hip and "this PyTorch is for ROCm"):
        raise RuntimeError(f"{command} needs an NVIDIA GPU and PyTorch for CUDA, but {reason}. Run tilewright doctor")

"""Runs a kernel function of one's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright.lang import trace
from tilewright.runtime import emulation
from tilewright.runtime.arrays import kind_of
from tilewright.runtime.engines import engine_for


def launch(function: Callable[[], None], **arrays: Any) -> None:
    """Traces `function` and runs it on these arrays: on their GPU, or inside `emulate` on the host.

    Its arguments' host functions are given a dict of the arrays' descriptions, by the same names.
    """
    kinds = {kind_of(type(array)) for array in arrays.values()}
    if len(kinds) != 1 or (kind := kinds.pop()) is None:
        raise TypeError(f"launch needs arrays that are all PyTorch, all CuPy or all NumPy, not {list(arrays)}")
    signatures = {name: kind.signature(array) for name, array in arrays.items()}
    devices = {signature[1] for signature in signatures.values()}
    if len(devices) > 1:
        raise ValueError(f"launch needs arrays on one device, not on {sorted(map(str, devices))}")
    device = devices.pop()
    if (engine := engine_for(kind.gpu(device), emulation.current)) is None:
        raise ValueError("a kernel runs on host arrays only inside tilewright.emulate()")
    tensors = {name: kind.describe(name, signature) for name, signature in signatures.items()}
    start = engine.starter([trace(function).bind(tensors)], [], list(tensors.values()))
    start([kind.address(array) for array in arrays.values()], kind.stream_getter(device)())

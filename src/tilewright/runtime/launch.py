"""Runs a kernel function of one's own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright.lang import trace
from tilewright.runtime import emulation
from tilewright.runtime.arrays import kind_of
from tilewright.runtime.engines import engine_for
from tilewright.targets import Chip


def launch(function: Callable[[Chip], None], /, **arrays: Any) -> None:
    """Traces `function(chip)` and runs it on these arrays: on their GPU, or inside `emulate` on the host.

    Its arguments' host functions are given a dict of the arrays' descriptions, by the same names.
    """
    kinds = {kind_of(type(array)) for array in arrays.values()}
    if len(kinds) != 1 or (kind := kinds.pop()) is None:
        given = {name: type(array).__name__ for name, array in arrays.items()}
        raise TypeError(f"launch needs arrays that are all PyTorch, all CuPy or all NumPy, not {given}")
    signatures = {name: kind.signature(array) for name, array in arrays.items()}
    for name, signature in signatures.items():
        if signature[-1] is None:
            raise ValueError(f"{name} must be plain memory, whose bytes are its values: pass a dense copy of it")
    devices = {signature[1] for signature in signatures.values()}
    if len(devices) > 1:
        raise ValueError(f"launch needs arrays on one device, not on {sorted(map(str, devices))}")
    device = devices.pop()
    if (engine := engine_for(kind.gpu(device), emulation.chip)) is None:
        raise ValueError("a kernel runs on host arrays only inside tilewright.emulate()")

    tensors = {name: kind.describe(name, signature) for name, signature in signatures.items()}
    bound = trace(function, engine.chip).bind(tensors)
    if missing := {each.operand for each in bound.arguments if hasattr(each, "operand")} - arrays.keys():
        raise TypeError(f"the kernel points to {', '.join(sorted(missing))}, but was given only {', '.join(arrays)}")
    inputs = [tensor for name, tensor in tensors.items() if kind.is_read_only(arrays[name])]
    outputs = [tensor for tensor in tensors.values() if tensor not in inputs]
    if bound.blocks:
        start = engine.starter([bound], inputs, outputs)
        start([kind.address(arrays[tensor.name]) for tensor in (*inputs, *outputs)], kind.stream_getter(device)())

"""Traces and runs a kernel function that declares its own arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright.custom.binding import Arrays, bound, traced_for
from tilewright.runtime.arrays import kind_of
from tilewright.targets import Chip


def launch(function: Callable[[Chip], None], /, **arrays: Any) -> None:
    """Traces `function(chip)` and runs it on these arrays: on their GPU, or inside `emulate` on the host.

    Its arguments' host functions are given a dict of the arrays' descriptions, by the same names.
    """
    kinds = {kind_of(type(array)) for array in arrays.values()}
    if len(kinds) != 1 or (kind := kinds.pop()) is None:
        given = {name: type(array).__name__ for name, array in arrays.items()}
        raise TypeError(f"launch needs arrays that are all PyTorch, all CuPy or all NumPy, not {given}")
    described = Arrays.of({name: kind.signature(array) for name, array in arrays.items()})
    engine, tensors = described.engine(), described.tensors
    if (ready := bound(traced_for(engine.chip, function), tensors, arrays)) is None:
        return
    inputs = [tensor for name, tensor in tensors.items() if kind.is_read_only(arrays[name])]
    outputs = [tensor for tensor in tensors.values() if tensor not in inputs]
    addresses = [kind.address(arrays[tensor.name]) for tensor in (*inputs, *outputs)]
    engine.starter([ready], inputs, outputs)(addresses, kind.stream_getter(described.device)())

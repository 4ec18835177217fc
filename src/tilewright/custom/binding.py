"""What `jit` and `launch` both do between tracing a user's kernel and starting it: check it, and bind it."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from tilewright.lang import Kernel, Launch, TraceError, trace
from tilewright.lang.tree import Grid, Parameter
from tilewright.problem import Tensor
from tilewright.runtime import emulation
from tilewright.runtime.arrays import ArrayKind, Signature
from tilewright.runtime.engines import Engine, engine_for
from tilewright.targets import Chip
from tilewright.targets.toolchains import source_of

MOST_BLOCKS = 2**31 - 1


class Arrays(NamedTuple):
    """A call's arrays, by name. They are of one kind, and on one device."""

    kind: ArrayKind
    device: Any
    tensors: dict[str, Tensor]

    @classmethod
    def of(cls, signatures: Mapping[str, Signature]) -> Arrays:
        if len(kinds := {signature[0] for signature in signatures.values()}) != 1:
            given = {name: signature[0].name for name, signature in signatures.items()}
            raise TypeError(f"a kernel needs arrays that are all PyTorch, all CuPy or all NumPy, not {given}")
        for name, signature in signatures.items():
            if signature[-1] is None:
                raise ValueError(f"{name} must be plain memory, whose bytes are its values: pass a dense copy of it")
        if len(devices := {signature[1] for signature in signatures.values()}) > 1:
            raise ValueError(f"a kernel needs arrays on one device, not on {sorted(map(str, devices))}")
        kind = kinds.pop()
        return cls(kind, devices.pop(), {name: kind.describe(name, each) for name, each in signatures.items()})

    def engine(self) -> Engine:
        return engine_at(self.kind.gpu(self.device))


def engine_at(gpu_index: int | None) -> Engine:
    if (engine := engine_for(gpu_index, emulation.chip)) is None:
        raise ValueError("a kernel runs on host arrays only inside tilewright.emulate()")
    return engine


def traced_for(chip: Chip, function: Callable[[Chip], None]) -> Kernel:
    """The traced kernel. It is printed too, so that the emulator runs nothing that the chip's printer refuses."""
    try:
        kernel = trace(function, chip)
    except (AttributeError, IndexError) as error:
        # A part has been given the wrong kind of thing, or a shape has no such dimension.
        lines = [(frame.filename, frame.lineno or 0) for frame in traceback.extract_tb(error.__traceback__)]
        raise TraceError(f"this cannot be traced: {error}", tuple(lines[::-1])) from error
    source_of(kernel, chip.target)
    return kernel


def _host_value(what: str, declared: Grid | Parameter, function: Callable[[Any], Any], named: Any) -> Any:
    try:
        return function(named)
    except (LookupError, AttributeError, TypeError) as error:
        raise TraceError(f"{what} cannot be worked out from {', '.join(named)}: {error!r}", declared.site) from error


def _argument(parameter: Parameter, named: Mapping[str, Any]) -> Any:
    name, type = parameter.symbol.name, parameter.symbol.type
    value = _host_value(f"the parameter {name}", parameter, parameter.value, named)
    if type.is_integer and not hasattr(value, "operand"):
        limits = np.iinfo(type.numpy)
        if not isinstance(value, int | np.integer) or not limits.min <= value <= limits.max:
            raise TraceError(f"the parameter {name} is {value!r}, which is no {type}", parameter.site)
    return value


def bound(kernel: Kernel, named: Mapping[str, Any], operands: Collection[str]) -> Launch | None:
    """A checked `Kernel.bind`, for a launch that will be given these `operands`. None if there are no blocks."""
    blocks = _host_value("the count of blocks", kernel.grid, kernel.grid.blocks, named)
    if not isinstance(blocks, int | np.integer) or not 0 <= blocks <= MOST_BLOCKS:
        raise TraceError(f"the count of blocks is {blocks!r}, and not from 0 to {MOST_BLOCKS}", kernel.grid.site)
    if not blocks:
        return None
    arguments = tuple(_argument(each, named) for each in kernel.parameters)
    if missing := {each.operand for each in arguments if hasattr(each, "operand")}.difference(operands):
        raise TypeError(f"the kernel points to {', '.join(sorted(missing))}, but was given only {', '.join(operands)}")
    return Launch(kernel, int(blocks), arguments)

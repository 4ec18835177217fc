"""Launches as a bundle holds them: bound to their sizes, and with a binary for each kernel, so that none is traced."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from tilewright.lang import Kernel, Launch
from tilewright.lang.tree import Grid, Operation, Parameter, Pointer, Symbol
from tilewright.lang.types import SCALARS
from tilewright.runtime.bundle import Bundle, binary_name
from tilewright.targets.nvidia.tensor_map import TENSOR_MAP, Im2colMap, TensorMap
from tilewright.targets.nvidia.threads import follow_previous_kernel, starts_early
from tilewright.targets.toolchains import source_of

_TYPES = {each.name: each for each in (*SCALARS, TENSOR_MAP)}
_RECORDS: dict[str, Any] = {each.__name__: each for each in (Pointer, TensorMap, Im2colMap)}


@dataclass(eq=False)
class PrebuiltKernel(Kernel):
    """All that a driver asks of a kernel. It has no body, but the `code` of a bundle's file, which is its `binary`."""

    binary: str
    code: bytes = field(repr=False)
    starts_early: bool

    @cached_property
    def operations(self) -> frozenset[Operation]:
        return frozenset([follow_previous_kernel.operation] if self.starts_early else [])


@lru_cache(maxsize=256)
def binary_of(kernel: Kernel, target: str) -> str:
    """The name that its binary has in a bundle, or would have."""
    return kernel.binary if isinstance(kernel, PrebuiltKernel) else binary_name(source_of(kernel, target))


def _written(argument: Any) -> Any:
    is_record = type(argument) in _RECORDS.values()
    return {"record": type(argument).__name__} | asdict(argument) if is_record else np.asarray(argument).item()


def as_json(launch: Launch, target: str) -> dict[str, Any]:
    kernel = launch.kernel
    return {
        "kernel": kernel.name,
        "binary": binary_of(kernel, target),
        "blocks": launch.blocks,
        "threads": kernel.grid.threads,
        "shared_bytes": kernel.shared_bytes,
        "starts_early": starts_early(kernel),
        "parameters": [(each.symbol.name, each.symbol.type.name) for each in kernel.parameters],
        "arguments": [*map(_written, launch.arguments)],
    }


def _read(argument: Any) -> Any:
    if not isinstance(argument, dict):
        return argument
    fields: dict[str, Any] = {name: tuple(each) if isinstance(each, list) else each for name, each in argument.items()}
    return _RECORDS[fields.pop("record")](**fields)


def _unbound(problem: Any) -> Any:
    raise TypeError("a kernel from a bundle is bound already")


def from_json(launch: Mapping[str, Any], bundle: Bundle) -> Launch | None:
    """None if its binary is damaged."""
    if (code := bundle.read(launch["binary"])) is None:
        return None
    parameters = [Parameter(Symbol(_TYPES[type], name), _unbound) for name, type in launch["parameters"]]
    outline = launch["kernel"], Grid(_unbound, launch["threads"]), parameters, launch["shared_bytes"]
    kernel = PrebuiltKernel(*outline, [], launch["binary"], code, launch["starts_early"])
    return Launch(kernel, launch["blocks"], tuple(map(_read, launch["arguments"])))

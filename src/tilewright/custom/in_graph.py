"""A `jit` function inside `torch.compile`: one operator, which tells PyTorch which of its tensors are written.

A graph names the kernel by a text that only this process can look up. The text is the same wherever the kernel is, so
Inductor's cache keeps working.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from tilewright.custom.binding import engine_at
from tilewright.custom.function import KernelFunction, Parameter, functions
from tilewright.kernels.core.signature import element_type_on
from tilewright.lang.arrays import ArrayType
from tilewright.ops.describe import checks
from tilewright.problem import VECTOR_BYTES
from tilewright.runtime import cache
from tilewright.targets.toolchains import source_of

# The operator's lists of arguments, and the constants that stay in this process.
READ, WRITTEN, INTEGER, FLOAT, CONSTANT = LISTS = range(5)

_library = torch.library.Library("tilewright", "FRAGMENT")
_library.define("launch(Tensor[] read, Tensor(a!)[] written, SymInt[] integers, float[] floats, str kernel) -> ()")


class _Entry(NamedTuple):
    """For each of a function's arguments, the operator's list that has it."""

    function: KernelFunction
    lists: tuple[int, ...]
    constants: tuple[Any, ...]


_entries: dict[str, _Entry] = {}


def _launch(*arguments: Any) -> None:
    *lists, name = arguments
    if name not in _entries:
        raise RuntimeError(f"the kernel {name} was traced in another process: compile the function that calls it here")
    entry = _entries[name]
    unread = [*map(iter, (*lists, entry.constants))]
    values = [next(unread[each]) for each in entry.lists]
    entry.function.prepared(values)(values)


_library.impl("launch", _launch, "CompositeExplicitAutograd")
torch.library.register_fake("tilewright::launch", lambda *_: None, lib=_library)


def _written_and_digest(function: KernelFunction, values: Sequence[Any]) -> tuple[set[str], str]:
    """From a trace for arrays that are dense and aligned, since their strides may not be settled yet."""
    named = function.run_time_arguments(values)
    if not (tensors := {name: value for name, value in named.items() if isinstance(value, torch.Tensor)}):
        raise TypeError(f"while PyTorch traces, {function.function.__name__} takes only its tensors")
    chip = engine_at(next(iter(tensors.values())).device.index).chip
    dtypes = {name: element_type_on(chip, name, checks.dtype_name(each.dtype)) for name, each in tensors.items()}
    arrays = {name: ArrayType(dtypes[name], each.dim(), True, VECTOR_BYTES) for name, each in tensors.items()}
    examples = [0 if isinstance(each, torch.SymInt) else each for each in values]
    variants = [each for each, _ in function.variants(chip, function.types(examples, arrays))]
    sources = (source_of(each.kernel, chip.target) for each in variants)
    return {name for each in variants for name in each.written}, cache.digest(*sources)


def _registered(entry: _Entry, digest: str) -> str:
    """Kernels that print alike may still differ, as in their grids. Then each gets a name of its own."""
    name = f"{entry.function.function.__name__} {digest}"
    while _entries.setdefault(name, entry) != entry:
        name += "'"
    return name


def _fixed(parameter: Parameter, value: Any) -> Any:
    """Only an integer argument may stay a symbol."""
    symbols = torch.SymFloat, torch.SymBool, *([torch.SymInt] if parameter.is_constant else [])
    return guard_scalar(value) if isinstance(value, symbols) else value


def _list_for(parameter: Parameter, value: Any, written: set[str]) -> int:
    if parameter.is_constant:
        return CONSTANT
    if isinstance(value, torch.Tensor):
        return WRITTEN if parameter.name in written else READ
    return {int: INTEGER, torch.SymInt: INTEGER, float: FLOAT}.get(type(value), CONSTANT)


@torch.compiler.disable
def _call_operator(function: KernelFunction, given: Sequence[Any]) -> None:
    """Dynamo must not look inside, even after a graph break: it would put off the entry until the graph had run."""
    values = [*map(_fixed, function.parameters, given)]
    written, digest = _written_and_digest(function, values)
    lists = tuple(_list_for(*each, written) for each in zip(function.parameters, values, strict=True))
    *passed, constants = ([each for each, own in zip(values, lists, strict=True) if own == kind] for kind in LISTS)
    # As in an eager call, no gradient flows through the kernel.
    with torch.no_grad():
        torch.ops.tilewright.launch(*passed, _registered(_Entry(function, lists, tuple(constants)), digest))


@torch.compiler.allow_in_graph
def call_in_graph(identity: str, *given: Any) -> None:
    _call_operator(functions[identity], given)

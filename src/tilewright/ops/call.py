"""From a call to its result. All that depends only on shapes, types and options is done once, and kept."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright import rewrites
from tilewright.emulator import Run
from tilewright.ops import host, overlap, trial
from tilewright.ops.kernel_call import KernelCall, deferred
from tilewright.ops.request import Described, Operation, Structure
from tilewright.planning import preferences
from tilewright.planning.candidates import candidates
from tilewright.planning.plan import Plan
from tilewright.planning.preferences import Preferences
from tilewright.problem import Problem, Tensor
from tilewright.runtime import dlpack, emulation
from tilewright.runtime.arrays import Kind, Signature, kind_of
from tilewright.runtime.engines import Card, engine_for
from tilewright.targets import H100

Arrays = Sequence[Any]

# Computes a problem, given the values of its numbers and the addresses of its arrays.
Compute = Callable[[Sequence[Any]], None]

# From a call's numbers and arrays to its result.
Call = Callable[[Sequence[float], Arrays], Any]


class Prepared(NamedTuple):
    call: Call
    result: Tensor
    pieces: Sequence[KernelCall]


def _signatures(names: Sequence[str], arrays: Arrays) -> tuple[Arrays, tuple[Signature, ...]]:
    signatures = []
    for array in arrays:
        if (kind := kind_of(type(array))) is None:
            named = zip(names, arrays, strict=True)
            return _signatures(
                names, [each if kind_of(type(each)) else dlpack.adopt(name, each) for name, each in named]
            )
        signatures.append(kind.signature(array))
    return arrays, tuple(signatures)


def _tensors(names: Sequence[str], signatures: Sequence[Signature]) -> dict[str, Tensor]:
    kind, device = signatures[0][:2]
    for name, signature in zip(names, signatures, strict=True):
        if signature[0] is not kind:
            raise TypeError(f"{name} is a {signature[0].name} array, but {names[0]} is a {kind.name} array")
        if signature[1] != device:
            raise ValueError(f"{name} is on device {signature[1]}, but {names[0]} is on device {device}")
    return {name: kind.describe(name, signature) for name, signature in zip(names, signatures, strict=True)}


def describe_tensors(structure: Structure, tensors: dict[str, Tensor], precision: str | None) -> Described:
    operation, _, numbers, *options = structure
    # A number alpha goes by another name than an array does.
    by_value = {"scale" if name == "alpha" else name: Tensor(name, dtype, (), ()) for name, dtype in numbers}
    return operation.describe(tensors | by_value, *options, precision)


def describe(structure: Structure, signatures: Sequence[Signature], precision: str | None) -> Described:
    return describe_tensors(structure, _tensors(structure[1], signatures), precision)


def _in_turn(pieces: Sequence[Problem], computes: Sequence[Compute]) -> Compute:
    """Each piece gets the addresses of its own slices."""
    offsets = [[tensor.offset * tensor.itemsize for tensor in piece.operands] for piece in pieces]
    if len(pieces) == 1 and not any(offsets[0]):
        return computes[0]

    def compute(operands: Sequence[Any]) -> None:
        for each, offsets_bytes in zip(computes, offsets, strict=True):
            each([*map(operator.add, operands, offsets_bytes)])

    return compute


def _returning_new(compute: Compute, kind: Kind, new_output: Callable[[], Any]) -> Call:
    address = kind.address

    def call(numbers: Sequence[float], arrays: Arrays) -> Any:
        output = new_output()
        if deferred.get() is not None:
            output[...] = 0
        compute([*numbers, *map(address, arrays), address(output)])
        return output

    return call


def _filling_out(compute: Compute, kind: Kind, tensors: Sequence[Tensor]) -> Call:
    check_apart = overlap.checker(tensors[:-1], tensors[-1])

    def call(numbers: Sequence[float], arrays: Arrays) -> Any:
        addresses = [*map(kind.address, arrays)]
        check_apart(addresses)
        kind.announce_write(arrays[-1])
        compute([*numbers, *addresses])
        return arrays[-1]

    return call


@functools.lru_cache(maxsize=4096, typed=True)
def _prepare(
    signatures: Sequence[Signature], run: Run | None, wishes: Preferences, precision: str | None, *structure: Any
) -> Prepared:
    (problem, result), (operation, names, *_) = describe(structure, signatures, precision), structure
    kind, device = signatures[0][:2]
    engine, pieces = engine_for(kind.gpu(device), run), operation.pieces(problem) if result.size else []
    if isinstance(engine, Card) and engine.chip.vendor == "amd":
        trial.check(engine, kind, device)
    kernel_calls = [KernelCall(piece, kind, device, engine, wishes) for piece in pieces] if engine else []
    on_host = (functools.partial(host.compute, rewrites.simplified(piece)) for piece in pieces)
    compute = _in_turn(pieces, [each.compute for each in kernel_calls] or list(on_host))
    if names[-1] == "out":
        return Prepared(_filling_out(compute, kind, list(_tensors(names, signatures).values())), result, kernel_calls)
    return Prepared(_returning_new(compute, kind, kind.allocator(result, device)), result, kernel_calls)


def _precision(operation: Operation, signature: Signature, asked: str | None) -> str | None:
    kind, _, dtype = signature[:3]
    return kind.default_precision(dtype, "conv" if operation.rank else "matmul") if asked is None else asked


def prepared(structure: Structure, arrays: Arrays, wishes: Preferences) -> Prepared:
    """For a caller that keeps its own table of calls."""
    signatures = _signatures(structure[1], arrays)[1]
    return _prepare(signatures, emulation.current, wishes, _precision(structure[0], signatures[0], None), *structure)


def execute(
    structure: Structure,
    numbers: Sequence[float],
    given: Arrays,
    precision: str | None,
    wishes: Preferences | None = None,
) -> Any:
    arrays, signatures = _signatures(structure[1], given)
    key = (
        signatures,
        emulation.current,
        wishes or preferences.current,
        _precision(structure[0], signatures[0], precision),
    )
    try:
        found = _prepare(*key, *structure)
    except TypeError:
        # An option may be unhashable. Without the cache it is accepted, or refused by its name.
        found = None
    result = (found or _prepare.__wrapped__(*key, *structure)).call(numbers, arrays)
    if result is arrays[-1]:
        return given[-1]
    return result if arrays[0] is given[0] else dlpack.hand_back(result, given[0])


def plans(structure: Structure, arrays: Arrays, precision: str | None) -> list[Plan]:
    """Those of a call's first piece."""
    operation, signatures = structure[0], _signatures(structure[1], arrays)[1]
    problem, result = describe(structure, signatures, _precision(operation, signatures[0], precision))
    if not result.size:
        return []
    (kind, device, *_), piece = signatures[0], operation.pieces(problem)[0]
    engine = engine_for(kind.gpu(device), emulation.current)
    return candidates(piece, engine.chip if engine else H100, preferences.current.forced_for(piece))

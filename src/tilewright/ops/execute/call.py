"""From a call to its result. All that depends only on shapes, types and options is done once, and kept."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tilewright.kernels.core.plan import Plan
from tilewright.ops.execute import amd_selftest, host, overlap, saved_calls
from tilewright.ops.execute.kernel_call import Launcher, launcher_for
from tilewright.ops.execute.precompile import deferral, needed_by
from tilewright.ops.operation import Described, Operation
from tilewright.ops.request import Structure
from tilewright.planning import preferences
from tilewright.planning.candidates import candidates
from tilewright.planning.preferences import Preferences
from tilewright.problem import AnyProblem, Problem, Tensor, rewrites
from tilewright.problem.norm import MEAN, VARIANCE
from tilewright.runtime import dlpack, emulation
from tilewright.runtime.arrays import ArrayKind, Signature, kind_of
from tilewright.runtime.engines import GpuEngine, engine_for
from tilewright.targets import H100, Chip

Arrays = Sequence[Any]

# Computes a problem, given the values of its numbers and the addresses of its arrays.
Compute = Callable[[Sequence[Any]], None]

# From a call's numbers and arrays to its result.
Call = Callable[[Sequence[float], Arrays], Any]


class Prepared(NamedTuple):
    """A planned call. `call` takes arrays, and `compute` is the same for a caller that has only their addresses."""

    call: Call
    compute: Compute
    problem: Problem
    result: Tensor
    pieces: Sequence[Launcher]
    saved: saved_calls.SavedCall


def _plain(name: str, given: Any) -> Any:
    """An array of a kind that we know, in plain memory: the one that is given, a view of it, or else a copy."""
    array, kind = dlpack.with_kind(name, given)
    return array if kind.is_plain(array) else kind.as_plain(name, array)


def plain_arrays(names: Sequence[str], arrays: Arrays) -> tuple[Arrays, tuple[Signature, ...]]:
    """The arrays whose addresses a call may use, with their signatures."""
    signatures = []
    for array in arrays:
        if (kind := kind_of(type(array))) is None or (signature := kind.signature(array))[-1] is None:
            return plain_arrays(names, [*map(_plain, names, arrays)])
        signatures.append(signature)
    return arrays, tuple(signatures)


def described_arrays(names: Sequence[str], signatures: Sequence[Signature]) -> dict[str, Tensor]:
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
    return describe_tensors(structure, described_arrays(structure[1], signatures), precision)


def _in_turn(pieces: Sequence[AnyProblem], computes: Sequence[Compute]) -> Compute:
    """Each piece gets the addresses of its own slices."""
    offsets = [[tensor.offset * tensor.itemsize for tensor in piece.operands] for piece in pieces]
    if len(pieces) == 1 and not any(offsets[0]):
        return computes[0]

    def compute(operands: Sequence[Any]) -> None:
        for each, offsets_bytes in zip(computes, offsets, strict=True):
            each([*map(operator.add, operands, offsets_bytes)])

    return compute


def _returning_new(compute: Compute, kind: ArrayKind, new_output: Callable[[], Any]) -> Call:
    address = kind.address

    def call(numbers: Sequence[float], arrays: Arrays) -> Any:
        output = new_output()
        compute([*numbers, *map(address, arrays), address(output)])
        return output

    return call


def _filling_out(compute: Compute, kind: ArrayKind, tensors: Sequence[Tensor]) -> Call:
    check_apart = overlap.checker(tensors[:-1], tensors[-1])

    def call(numbers: Sequence[float], arrays: Arrays) -> Any:
        addresses = [*map(kind.address, arrays)]
        check_apart(addresses)
        kind.announce_write(arrays[-1])
        compute([*numbers, *addresses])
        return arrays[-1]

    return call


def _with_results(inner: Call, inputs: int, allocators: Sequence[Callable[[], Any]], sets: slice | int | None) -> Call:
    """Further results are arrays too, after so many `inputs` and before the output. With `sets`, moments come last."""

    def call(numbers: Sequence[float], arrays: Arrays) -> Any:
        results = [*map(operator.call, allocators)]
        output = inner(numbers, [*arrays[:inputs], *results, *arrays[inputs:]])
        if sets is not None:
            results[-1:] = results[-1][sets, :, MEAN], results[-1][sets, :, VARIANCE]
        return output, *results

    return call


def _planned(
    new_launcher: Callable[..., Launcher],
    structure: Structure,
    signatures: Sequence[Signature],
    emulated: Chip | None,
    prefs: Preferences,
    precision: str | None,
) -> Prepared:
    operation, names, *_ = structure
    problem, result = describe_tensors(structure, tensors := described_arrays(names, signatures), precision)
    kind, device = signatures[0][:2]
    engine, pieces = engine_for(kind.gpu(device), emulated), []
    if result.size:
        pieces = operation.pieces_on(problem, engine.chip, prefs.forced) if engine else operation.pieces(problem)
    if isinstance(engine, GpuEngine) and engine.chip.vendor == "amd":
        amd_selftest.check(engine, kind, device)
    kernel_calls = [new_launcher(piece, kind, device, engine, prefs) for piece in pieces] if engine else []
    saved = saved_calls.of_operation(structure, tensors, precision)
    if pieces:
        saved_calls.enter(saved, needed_by(kernel_calls))
    on_host = (functools.partial(host.compute, rewrites.simplified(piece)) for piece in pieces)
    compute = _in_turn(pieces, [each.compute for each in kernel_calls] or list(on_host))
    if has_out := names[-1] == "out":
        call = _filling_out(compute, kind, [*tensors.values()])
    else:
        call = _returning_new(compute, kind, kind.allocator(result, device))
    if results := problem.epilogue.results:
        allocators = [kind.allocator(result if each is problem.preactivation else each, device) for each in results]
        sets = None if not problem.epilogue.moments else slice(None) if structure[-1] == "sample" else 0
        call = _with_results(call, len(names) - has_out, allocators, sets)
    return Prepared(call, compute, problem, result, kernel_calls, saved)


@functools.lru_cache(maxsize=4096, typed=True)
def _prepare(
    signatures: Sequence[Signature], emulated: Chip | None, prefs: Preferences, precision: str | None, *structure: Any
) -> Prepared:
    return _planned(launcher_for, structure, signatures, emulated, prefs, precision)


def precision_for(operation: Operation, first: Any, asked: str | None = None) -> str | None:
    """Unless one is asked for, the first array's own library decides. One that came through DLPack has no say."""
    if asked is None and (kind := kind_of(type(first))):
        return kind.default_precision(first.dtype, operation.precision_flag)
    return asked


def prepared_for(
    structure: Structure, signatures: Sequence[Signature], precision: str | None, prefs: Preferences
) -> Prepared:
    """For a caller that keeps its own table of calls, and gives them only plain memory."""
    prefs = prefs.deterministic if signatures[0][0].is_deterministic() else prefs
    return _prepare(tuple(signatures), emulation.chip, prefs, precision, *structure)


def prepared(structure: Structure, arrays: Arrays, prefs: Preferences) -> Prepared:
    """The same from arrays, in the precision that their library allows."""
    precision = precision_for(structure[0], arrays[0])
    return prepared_for(structure, plain_arrays(structure[1], arrays)[1], precision, prefs)


def prepared_with(
    new_launcher: Callable[..., Launcher], structure: Structure, arrays: Arrays, precision: str | None
) -> Prepared:
    """A call that shares its launchers with no other. `new_launcher` takes the arguments of `launcher_for`."""
    signatures = plain_arrays(structure[1], arrays)[1]
    prefs = preferences.current.deterministic if signatures[0][0].is_deterministic() else preferences.current
    return _planned(new_launcher, structure, signatures, emulation.chip, prefs, precision)


def returned(result: Any, arrays: Arrays, given: Arrays) -> Any:
    """A result as its caller expects it, where the call ran on other `arrays` than those that were given."""
    if isinstance(result, tuple):
        return tuple(returned(each, arrays, given) for each in result)
    adopted = not all(kind_of(type(each)) for each in given)
    if result is not arrays[-1]:
        return dlpack.hand_back(result, given[0]) if adopted else result
    if adopted:
        dlpack.wait_for(result)
    if kind_of(type(out := given[-1])) and out is not result:
        out[...] = result
    return out


def execute(
    structure: Structure,
    numbers: Sequence[float],
    given: Arrays,
    precision: str | None,
    prefs: Preferences | None = None,
) -> Any:
    arrays, signatures = plain_arrays(structure[1], given)
    (kind, _, dtype, _, _, _), prefs = signatures[0], prefs or preferences.current
    prefs = prefs.deterministic if kind.is_deterministic() else prefs
    # Only fp32 has a choice of precision, and this spares other calls the asking.
    precision = precision_for(structure[0], given[0], precision) if dtype.itemsize == 4 else precision
    try:
        found = _prepare(signatures, emulation.chip, prefs, precision, *structure)
    except TypeError:
        # An option may be unhashable. Without the cache it is accepted, or refused by its name.
        found = None
    found = found or _prepare.__wrapped__(signatures, emulation.chip, prefs, precision, *structure)
    if (deferred := deferral.get()) is not None:
        stand_in = functools.partial(deferred.stand_in, (structure, tuple(numbers), arrays, precision or "ieee"))
        if (result := deferred.result_without(found.pieces, stand_in)) is not None:
            return returned(result, arrays, given)
    result = found.call(numbers, arrays)
    return result if arrays is given else returned(result, arrays, given)


def plans(structure: Structure, arrays: Arrays, precision: str | None) -> list[Plan]:
    """Those of a call's first piece."""
    operation, signatures = structure[0], plain_arrays(structure[1], arrays)[1]
    problem, result = describe(structure, signatures, precision_for(operation, arrays[0], precision))
    if not result.size:
        return []
    kind, device, *_ = signatures[0]
    prefs = preferences.current.deterministic if kind.is_deterministic() else preferences.current
    chip = engine.chip if (engine := engine_for(kind.gpu(device), emulation.chip)) else H100
    piece = operation.pieces_on(problem, chip, prefs.forced)[0]
    return candidates(piece, chip, prefs.forced_for(piece), prefs.uses_store)

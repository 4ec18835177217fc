"""From a call to its result. All that depends only on shapes, types and options is done once, and kept."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import rewrites
from tilewright.emulator import Run
from tilewright.ops import host, overlap
from tilewright.ops.request import Described, Operation, Structure
from tilewright.planning import preferences, store
from tilewright.planning.candidates import candidates
from tilewright.planning.plan import Plan
from tilewright.planning.preferences import Forced, Preferences
from tilewright.problem import Problem, Tensor
from tilewright.runtime import dlpack, emulation
from tilewright.runtime.arrays import Kind, Signature, kind_of
from tilewright.runtime.engines import Engine, Gpu, Start, engine_for
from tilewright.targets import H100

Arrays = Sequence[Any]

# Computes a problem, given the values of its numbers and the addresses of its arrays.
Compute = Callable[[Sequence[Any]], None]

# From a call's numbers and arrays to its result.
Call = Callable[[Sequence[float], Arrays], Any]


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


def describe(structure: Structure, signatures: Sequence[Signature], precision: str | None) -> Described:
    operation, names, numbers, *options = structure
    # A number alpha goes by another name than an array does.
    by_value = {"scale" if name == "alpha" else name: Tensor(name, dtype, (), ()) for name, dtype in numbers}
    return operation.describe(_tensors(names, signatures) | by_value, *options, precision)


def _forced(problem: Problem, wishes: Preferences) -> Forced | None:
    """Where there is nothing to multiply, there is no kernel to choose."""
    return wishes.forced if problem.terms else None


class _KernelCall:
    """Runs a problem's best plan. Tuning needs real operands, so the plan is settled at the first call."""

    def __init__(self, problem: Problem, kind: Kind, device: Any, engine: Engine, wishes: Preferences) -> None:
        self._kind, self._device, self._engine, self._wishes = kind, device, engine, wishes
        self._plans, self._stream = (
            candidates(problem, engine.chip, _forced(problem, wishes)),
            kind.stream_getter(device),
        )
        self._start: Start | None = None

    def compute(self, operands: Sequence[Any]) -> None:
        stream = self._stream()
        (self._start or self._settle(operands[:-1], stream))(operands, stream)

    def _allocate(self, size_bytes: int) -> tuple[Any, int]:
        array = self._kind.allocator(Tensor("scratch", "uint8", (size_bytes,), (1,)), self._device)()
        return array, self._kind.address(array)

    def _settle(self, inputs: Sequence[int], stream: int) -> Start:
        plans, engine = self._plans, self._engine
        plan = plans[0]
        if self._wishes.tuning and plan.measured_us is None and isinstance(engine, Gpu):
            if engine.device.is_capturing(stream):
                return self._starter(plan)
            from tilewright.planning import tuner

            plan = tuner.fastest(plans, engine, inputs, stream, self._allocate)
            if self._wishes.forced is None and plan.measured_us is not None:
                store.save(plan.problem, plan.chip, store.Winner(plan.kernel, plan.config, plan.measured_us))
        self._plans, self._start = [plan], self._starter(plan)
        return self._start

    def _starter(self, plan: Plan) -> Start:
        start = plan.starter(self._engine)
        if not plan.workspace:
            return start
        allocators, address = [self._kind.allocator(each, self._device) for each in plan.workspace], self._kind.address

        def start_with_workspace(addresses: Sequence[int], stream: int) -> None:
            # The allocator hands this memory out again only to later work on the same stream.
            workspace = [allocate() for allocate in allocators]
            start([*addresses, *map(address, workspace)], stream)

        return start_with_workspace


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
) -> Call:
    (problem, result), (operation, names, *_) = describe(structure, signatures, precision), structure
    kind, device = signatures[0][:2]
    engine, pieces = engine_for(kind.gpu(device), run), operation.pieces(problem) if result.size else []

    def computer(piece: Problem) -> Compute:
        if engine:
            return _KernelCall(piece, kind, device, engine, wishes).compute
        return functools.partial(host.compute, rewrites.simplified(piece))

    compute = _in_turn(pieces, [computer(piece) for piece in pieces])
    if names[-1] == "out":
        return _filling_out(compute, kind, list(_tensors(names, signatures).values()))
    return _returning_new(compute, kind, kind.allocator(result, device))


def _precision(operation: Operation, signature: Signature, asked: str | None) -> str | None:
    kind, _, dtype = signature[:3]
    return kind.default_precision(dtype, "conv" if operation.rank else "matmul") if asked is None else asked


def execute(structure: Structure, numbers: Sequence[float], given: Arrays, precision: str | None) -> Any:
    arrays, signatures = _signatures(structure[1], given)
    precision = _precision(structure[0], signatures[0], precision)
    key = (signatures, emulation.current, preferences.current, precision) + structure  # noqa: RUF005  (quicker)
    try:
        call = _prepare(*key)
    except TypeError:
        # An option may be unhashable. Without the cache it is accepted, or refused by its name.
        call = None
    result = (call or _prepare.__wrapped__(*key))(numbers, arrays)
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
    return candidates(piece, engine.chip if engine else H100, _forced(piece, preferences.current))

"""From a call to its result. All that depends only on shapes, types and options is done once, and kept."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, ParamSpec

from tilewright import rewrites
from tilewright.emulator import Run
from tilewright.ops import host
from tilewright.planning import preferences, store
from tilewright.planning.candidates import candidates
from tilewright.planning.plan import Plan
from tilewright.planning.preferences import Preferences
from tilewright.problem import Problem, Tensor
from tilewright.runtime import dlpack, emulation
from tilewright.runtime.arrays import Kind, Signature, kind_of
from tilewright.runtime.engines import Engine, Gpu, Start, engine_for
from tilewright.targets import H100

P = ParamSpec("P")

Arrays = Sequence[Any]


# A call's problem, and the array that it returns: the same memory as the problem's output, perhaps in another shape.
Described = tuple[Problem, Tensor]


@dataclass(frozen=True, eq=False)
class Operation:
    """`describe(tensors, *options, precision)` checks a call, whose arrays have these names."""

    names: tuple[str, ...]
    describe: Callable[..., Described]
    tf32_flag: Literal["conv", "matmul"]


# An operation, its arrays, its other arguments and its precision. Making a record of them would take a microsecond.
Request = tuple[Operation, Arrays, tuple[Any, ...], str | None]


def _signatures(operation: Operation, arrays: Arrays) -> tuple[Arrays, tuple[Signature, ...]]:
    signatures = []
    for array in arrays:
        if (kind := kind_of(type(array))) is None:
            named = zip(operation.names, arrays, strict=False)
            return _signatures(
                operation, [each if kind_of(type(each)) else dlpack.adopt(name, each) for name, each in named]
            )
        signatures.append(kind.signature(array))
    return arrays, tuple(signatures)


def _describe(operation: Operation, signatures: Sequence[Signature], options: Sequence[Any]) -> Described:
    kind, device = signatures[0][:2]
    tensors, first = [], operation.names[0]
    for name, signature in zip(operation.names, signatures, strict=False):
        if signature[0] is not kind:
            raise TypeError(f"{name} is a {signature[0].name} array, but {first} is a {kind.name} array")
        if signature[1] != device:
            raise ValueError(f"{name} is on device {signature[1]}, but {first} is on device {device}")
        tensors.append(kind.describe(name, signature))
    return operation.describe(tensors, *options)


class _KernelCall:
    """Runs a problem's best plan. Tuning needs real operands, so the plan is settled at the first call."""

    def __init__(self, described: Described, kind: Kind, device: Any, engine: Engine, wishes: Preferences) -> None:
        problem, result = described
        self._kind, self._device, self._engine, self._wishes = kind, device, engine, wishes
        self._new_output, self._stream = kind.allocator(result, device), kind.stream_getter(device)
        self._plans = candidates(problem, engine.chip, wishes.forced)
        self._start: Start | None = None

    def __call__(self, arrays: Arrays) -> Any:
        output, stream, address = self._new_output(), self._stream(), self._kind.address
        addresses = [*map(address, arrays), address(output)]
        (self._start or self._settle(addresses[:-1], stream))(addresses, stream)
        return output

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


def _host_call(described: Described, kind: Kind, device: Any) -> Callable[[Arrays], Any]:
    problem, new_output = rewrites.simplified(described[0]), kind.allocator(described[1], device)

    def run(arrays: Arrays) -> Any:
        output = new_output()
        if problem.output.size:
            host.convolve(problem, [kind.address(array) for array in (*arrays, output)])
        return output

    return run


@functools.lru_cache(maxsize=4096, typed=True)
def _prepare(
    operation: Operation, signatures: Sequence[Signature], run: Run | None, wishes: Preferences, *options: Any
) -> Callable[[Arrays], Any]:
    described = _describe(operation, signatures, options)
    for name, signature in zip(operation.names, signatures, strict=False):
        if signature[-1]:
            raise NotImplementedError(f"there are no gradients yet, and {name} requires one: use torch.no_grad()")
    kind, device = signatures[0][:2]
    engine = engine_for(kind.gpu(device), run)
    if engine is None or described[1].size == 0:
        return _host_call(described, kind, device)
    return _KernelCall(described, kind, device, engine, wishes)


def _precision(operation: Operation, signature: Signature, asked: str | None) -> str | None:
    kind, _, dtype = signature[:3]
    return kind.default_precision(dtype, operation.tf32_flag) if asked is None else asked


def _execute(operation: Operation, given: Arrays, options: tuple[Any, ...], precision: str | None) -> Any:
    arrays, signatures = _signatures(operation, given)
    options += (_precision(operation, signatures[0], precision),)
    try:
        call = _prepare(operation, signatures, emulation.current, preferences.current, *options)
    except TypeError:
        # An option may be unhashable. Without the cache it is accepted, or refused by its name.
        call = None
    call = call or _prepare.__wrapped__(operation, signatures, emulation.current, preferences.current, *options)
    return call(arrays) if arrays[0] is given[0] else dlpack.hand_back(call(arrays), given[0])


_requests: dict[Callable[..., Any], Callable[..., Request]] = {}


def public(request: Callable[P, Request]) -> Callable[P, Any]:
    """Makes a function that only gathers its arguments into one that returns the result."""

    @functools.wraps(request)
    def function(*arguments: P.args, **keywords: P.kwargs) -> Any:
        return _execute(*request(*arguments, **keywords))

    function.__signature__ = inspect.signature(request).replace(return_annotation="Any")  # type: ignore[attr-defined]
    _requests[function] = request
    return function


def explain(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> list[Plan]:
    """The plans that could run `function(*arguments, **keywords)`, best first. Nothing is compiled or run.

    For host arrays outside `emulate`, they are the plans for an H100.
    """
    if not callable(function) or function not in _requests:
        raise TypeError(f"function must be one of tilewright's convolutions or its matmul, not {function!r}")
    operation, arrays, options, precision = _requests[function](*arguments, **keywords)
    signatures = _signatures(operation, arrays)[1]
    problem, _ = _describe(operation, signatures, (*options, _precision(operation, signatures[0], precision)))
    kind, device = signatures[0][:2]
    engine = engine_for(kind.gpu(device), emulation.current)
    return (
        candidates(problem, engine.chip if engine else H100, preferences.current.forced) if problem.output.size else []
    )

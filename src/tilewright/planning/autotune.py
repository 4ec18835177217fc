"""Times the best candidates on the GPU, on scratch copies of the caller's operands."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tilewright.kernels.core.plan import Plan
from tilewright.planning.candidates import sort_key
from tilewright.problem import Tensor, ceil_div
from tilewright.runtime.engines import CudaEngine

CONTENDERS, OF_EACH_KIND, COARSE_ROUNDS = 20, 2, 3
FINALISTS, FINE_ROUNDS = 5, 11

MAX_COPIES = 24
MIN_LAUNCHES = 4

# Gets so many bytes from the caller's allocator: the array that owns them, and their address.
Allocate = Callable[[int], tuple[Any, int]]


class Bench:
    """Sets of operands that together overflow L2, as a model's other layers would between two calls of this one."""

    def __init__(
        self, plans: Sequence[Plan], gpu: CudaEngine, inputs: Sequence[int], stream: int, allocate: Allocate
    ) -> None:
        self._gpu, self._stream, self._allocate = gpu, stream, allocate
        self._owners: list[Any] = []
        problem = plans[0].problem
        *tensors, output = problem.operands
        sizes = sorted((each.bytes, each.name) for plan in plans for each in plan.workspace)
        largest = {name: size_bytes for size_bytes, name in sizes}
        self._workspace = {name: self._scratch(size_bytes) for name, size_bytes in largest.items()}
        self._sets = [[*inputs, self._room_for(output, 0)]]
        footprint = sum(len(tensor.span_bytes) for tensor in problem.operands)
        for _ in range(min(3 * gpu.chip.l2_bytes // footprint, MAX_COPIES - 1)):
            self._sets.append([*map(self._copy, tensors, inputs), self._room_for(output, 0)])

    def _scratch(self, size_bytes: int) -> int:
        owner, address = self._allocate(size_bytes)
        self._owners.append(owner)
        return address

    def _room_for(self, tensor: Tensor, address: int) -> int:
        """The first element's address in new memory, as well aligned as `address`."""
        span = tensor.span_bytes
        misalignment = (address + span.start) % 256
        return self._scratch(len(span) + misalignment) + misalignment - span.start

    def _copy(self, tensor: Tensor, address: int) -> int:
        if not tensor.shape:
            return address
        span, copy = tensor.span_bytes, self._room_for(tensor, address)
        self._gpu.stopwatch.copy(self._gpu.device, copy + span.start, address + span.start, len(span), self._stream)
        return copy

    def _contender(self, plan: Plan, laps: int) -> Callable[[int], None]:
        start = self._gpu.starter(plan.launches, *plan.arrays)
        workspace = [self._workspace[each.name] for each in plan.workspace]

        def run(stream: int) -> None:
            for addresses in self._sets * laps:
                start([*addresses, *workspace], stream)

        return run

    def time_plans(self, plans: Sequence[Plan], rounds: int) -> list[Plan]:
        """The plans with their times, the best first."""
        self._gpu.load(launch.kernel for plan in plans for launch in plan.launches)
        laps = ceil_div(MIN_LAUNCHES, len(self._sets))
        runs = [self._contender(plan, laps) for plan in plans]
        times = self._gpu.stopwatch.median_times_us(self._gpu.device, runs, rounds, after=self._stream)
        calls = laps * len(self._sets)
        timed = (replace(plan, measured_us=time / calls) for time, plan in zip(times, plans, strict=True))
        return sorted(timed, key=sort_key)


def contenders(plans: Sequence[Plan]) -> list[Plan]:
    """The best by the cost model, and a few of each other kind that comes close: it ranks unlike plans least well."""
    chosen: list[Plan] = []
    kinds: Counter[tuple[Any, ...]] = Counter()
    for plan in plans:
        kind = plan.variant
        if len(chosen) < CONTENDERS or (kinds[kind] < OF_EACH_KIND and plan.predicted_us < 1.5 * plans[0].predicted_us):
            chosen.append(plan)
            kinds[kind] += 1
    return chosen


def fastest(plans: Sequence[Plan], gpu: CudaEngine, inputs: Sequence[int], stream: int, allocate: Allocate) -> Plan:
    chosen = contenders(plans)
    bench = Bench(chosen, gpu, inputs, stream, allocate)
    return bench.time_plans(bench.time_plans(chosen, COARSE_ROUNDS)[:FINALISTS], FINE_ROUNDS)[0]

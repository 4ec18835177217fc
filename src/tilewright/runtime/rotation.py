"""Times launches on sets of operands that together overflow L2, as a model's other layers would between two calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tilewright.problem import Tensor, ceil_div
from tilewright.runtime.arrays import ArrayKind
from tilewright.runtime.engines import CudaEngine, Start

MOST_SETS = 24
LEAST_LAUNCHES = 4

# What starts a contender, and the operands that it is given in turn.
Contender = tuple[Start, Sequence[Sequence[int]]]


class Rotation:
    """Sets of operands to time on. Their memory comes from the caller's allocator, and is filled on its stream."""

    def __init__(self, gpu: CudaEngine, kind: ArrayKind, device: Any) -> None:
        self._gpu, self._kind, self._device, self._stream = gpu, kind, device, kind.stream_getter(device)()
        self._owners: list[Any] = []

    def set_count(self, operands: Iterable[Tensor]) -> int:
        footprint = max(sum(len(tensor.span_bytes) for tensor in operands), 1)
        return min(3 * self._gpu.chip.l2_bytes // footprint + 1, MOST_SETS)

    def scratch(self, size_bytes: int) -> int:
        self._owners.append(self._kind.allocator(Tensor("scratch", "uint8", (size_bytes,), (1,)), self._device)())
        return self._kind.address(self._owners[-1])

    def room_for(self, tensor: Tensor, address: int = 0) -> int:
        """The first element's address in new memory, as well aligned as `address`."""
        span = tensor.span_bytes
        misalignment = (address + span.start) % 256
        return self.scratch(len(span) + misalignment) + misalignment - span.start

    def copy(self, tensor: Tensor, address: int) -> int:
        span, copy = tensor.span_bytes, self.room_for(tensor, address)
        self._gpu.stopwatch.copy(self._gpu.device, copy + span.start, address + span.start, len(span), self._stream)
        return copy

    def times_us(self, contenders: Sequence[Contender], rounds: int) -> list[float]:
        """The median time of one call of each. They run in turns."""
        laps = ceil_div(LEAST_LAUNCHES, count := len(contenders[0][1]))

        def runner(start: Start, sets: Sequence[Sequence[int]]) -> Callable[[int], None]:
            def run(stream: int) -> None:
                for operands in [*sets] * laps:
                    start(operands, stream)

            return run

        runs = [runner(*each) for each in contenders]
        times = self._gpu.stopwatch.median_times_us(self._gpu.device, runs, rounds, after=self._stream)
        return [time / (laps * count) for time in times]

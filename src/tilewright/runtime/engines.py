"""The two places where kernels run: a GPU, and the emulator."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from typing import Any, Protocol

from tilewright.emulator import Buffer, Run
from tilewright.lang import Kernel, Launch
from tilewright.problem import Tensor
from tilewright.runtime.binaries import binaries
from tilewright.targets import Chip
from tilewright.targets.nvidia.dialect import cuda_source

# Starts launches, given the operands' addresses and a stream.
Start = Callable[[Sequence[int], int], None]

source_of = lru_cache(maxsize=1024)(cuda_source)


class Engine(Protocol):
    @property
    def chip(self) -> Chip: ...

    def load(self, kernels: Iterable[Kernel]) -> None: ...

    def starter(self, launches: Sequence[Launch], inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Start:
        """The addresses will be those of the inputs, then the outputs."""


class Emulator:
    def __init__(self, run: Run) -> None:
        self._run, self.chip = run, run.chip

    def load(self, kernels: Iterable[Kernel]) -> None:
        """It runs them as they were traced."""

    def starter(self, launches: Sequence[Launch], inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Start:
        def start(addresses: Sequence[int], stream: int) -> None:
            buffers = {
                tensor.name: Buffer(address, tensor.span_bytes, writable=tensor in outputs)
                for tensor, address in zip([*inputs, *outputs], addresses, strict=True)
            }
            for launch in launches:
                self._run.launch(launch, buffers)

        return start


class Gpu:
    def __init__(self, index: int) -> None:
        from tilewright.targets.nvidia import driver, stopwatch

        self._driver, self.stopwatch = driver, stopwatch
        self.device = driver.Device(index)
        self.chip = self.device.chip
        self._functions: dict[str, Any] = {}

    def load(self, kernels: Iterable[Kernel]) -> None:
        """Compiles those that are new, in parallel."""
        new = {source: kernel for kernel in kernels if (source := source_of(kernel)) not in self._functions}
        for source, code in binaries(new, self.chip.target).items():
            self._functions[source] = self.device.load(new[source], code)

    def starter(self, launches: Sequence[Launch], inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Start:
        self.load(launch.kernel for launch in launches)
        loaded = [(self._functions[source_of(launch.kernel)], launch) for launch in launches]
        return self._driver.launcher(self.device, loaded, [tensor.name for tensor in (*inputs, *outputs)])


@cache
def gpu(index: int) -> Gpu:
    return Gpu(index)


def why_no_kernels(index: int) -> str | None:
    chip = gpu(index).chip
    return None if chip.generation >= 75 else f"{chip.name} is {chip.target}, and the kernels need sm75 or later"


def engine_for(gpu_index: int | None, emulation: Run | None) -> Engine | None:
    """None for host arrays outside `emulate`."""
    if gpu_index is not None:
        return gpu(gpu_index)
    return Emulator(emulation) if emulation else None

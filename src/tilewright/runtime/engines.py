"""The places where kernels run: an NVIDIA GPU, an AMD GPU, and the emulator."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from tilewright.emulator import Buffer
from tilewright.lang import Kernel, Launch, grid, trace
from tilewright.problem import Tensor
from tilewright.runtime import bundle, emulation
from tilewright.runtime.binaries import begin, binaries
from tilewright.runtime.bundle import Bundle
from tilewright.runtime.prebuilt import PrebuiltKernel, binary_of
from tilewright.targets import Chip, named_chip
from tilewright.targets.amd import driver as hip
from tilewright.targets.toolchains import source_of

# Starts launches, given the operands' addresses and a stream.
Start = Callable[[Sequence[int], int], None]


class Engine(Protocol):
    @property
    def chip(self) -> Chip: ...

    def load(self, kernels: Iterable[Kernel]) -> None: ...

    def starter(self, launches: Sequence[Launch], inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Start:
        """The addresses will be those of the inputs, then the outputs."""


def _buffer(tensor: Tensor, address: int, is_writable: bool) -> Buffer:
    strides_bytes = tuple(stride * tensor.itemsize for stride in tensor.strides)
    return Buffer(address, tensor.span_bytes, is_writable, tensor.shape, strides_bytes, tensor.itemsize)


class Emulator:
    def __init__(self, chip: Chip) -> None:
        self.chip = chip

    def load(self, kernels: Iterable[Kernel]) -> None:
        """It runs them as they were traced."""

    def starter(self, launches: Sequence[Launch], inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Start:
        def start(addresses: Sequence[int], stream: int) -> None:
            buffers = {
                tensor.name: _buffer(tensor, address, is_writable=tensor in outputs)
                for tensor, address in zip([*inputs, *outputs], addresses, strict=True)
            }
            for launch in launches:
                emulation.run_on(self.chip).launch(launch, buffers)

        return start


class GpuEngine:
    """`device` is a vendor's driver, which loads binaries and launches them."""

    # The major version of NVIDIA's driver.
    newest_cuda: int | None = None

    def __init__(self, device: Any, chip: Chip) -> None:
        self.device, self.chip = device, chip
        # By their binaries' names.
        self._functions: dict[str, Any] = {}

    @property
    def bundle(self) -> Bundle | None:
        """The process's, if it is for this chip."""
        if (found := bundle.current) and (reason := found.why_unusable(self.chip, self.newest_cuda)):
            found.complain(f"is passed over: {reason}")
            return None
        return found

    def _binary(self, kernel: Kernel) -> str:
        return binary_of(kernel, self.chip.target)

    def check_bundle(self, kernels: Iterable[Kernel], caller: object = "a call") -> None:
        """Complains if there is a bundle, and it lacks one of these."""
        for kernel in kernels:
            if self.bundle and self._binary(kernel) not in self.bundle.checksums:
                self.bundle.complain(f"lacks {kernel.name}, for {caller}")

    def _new(self, kernels: Iterable[Kernel]) -> dict[str, Kernel]:
        return {name: kernel for kernel in kernels if (name := self._binary(kernel)) not in self._functions}

    def begin_compiling(self, kernels: Iterable[Kernel]) -> None:
        for name, kernel in self._new(kernels).items():
            if not (self.bundle and (self.bundle.is_strict or name in self.bundle.checksums)):
                begin(source_of(kernel, self.chip.target), self.chip.target)

    def _bundled(self, name: str, kernel: Kernel) -> bytes | None:
        if isinstance(kernel, PrebuiltKernel):
            return kernel.code
        return self.bundle.read(name) if self.bundle else None

    def _compiled(self, sources: Iterable[str]) -> dict[str, bytes]:
        return binaries(sources, self.chip.target)

    def load(self, kernels: Iterable[Kernel]) -> None:
        """Those that are new come from the bundle, or else from the cache or the compiler, in parallel."""
        self.check_bundle(kernels := [*kernels])
        new = self._new(kernels)
        bundled = {name: self._bundled(name, kernel) for name, kernel in new.items()}
        sources = {name: source_of(new[name], self.chip.target) for name, code in bundled.items() if not code}
        compiled = self._compiled(sources.values()) if sources else {}
        for name, kernel in new.items():
            self._functions[name] = self.device.load(kernel, bundled[name] or compiled[sources[name]])

    def starter(self, launches: Sequence[Launch], inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Start:
        self.load(launch.kernel for launch in launches)
        loaded = [(self._functions[self._binary(launch.kernel)], launch) for launch in launches]
        return self.device.launcher(loaded, [tensor.name for tensor in (*inputs, *outputs)])


class CudaEngine(GpuEngine):
    """NVIDIA's, on which plans can be timed too."""

    def __init__(self, index: int) -> None:
        from tilewright.targets.nvidia import driver, stopwatch

        self.stopwatch, device = stopwatch, driver.Device(index)
        super().__init__(device, device.chip)
        self.newest_cuda = device.newest_cuda

    def _compiled(self, sources: Iterable[str]) -> dict[str, bytes]:
        self.device.check_compiler()
        return super()._compiled(sources)


def _amd_card(torch: Any, index: int) -> GpuEngine:
    """Through the HIP runtime that PyTorch has loaded."""
    facts = torch.cuda.get_device_properties(index)
    try:
        typical = named_chip(facts.gcnArchName.partition(":")[0])
    except ValueError:
        raise NotImplementedError(f"{facts.name} is {facts.gcnArchName}, and has no kernels here") from None
    # Symbols are looked up in a library's dependencies too.
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_hip.so"))
    return GpuEngine(hip.Device(library, index), replace(typical, name=facts.name, sms=facts.multi_processor_count))


@cache
def gpu(index: int) -> GpuEngine:
    torch = sys.modules.get("torch")
    card = _amd_card(torch, index) if torch and torch.version.hip else CudaEngine(index)
    if 0 < card.chip.generation < 75:
        raise NotImplementedError(f"{card.chip.name} is {card.chip.target}, and the kernels need sm75 or later")
    return card


def _trial_kernel() -> None:
    grid(lambda _: 1, threads=64)


def trial_kernel() -> Kernel:
    return trace(_trial_kernel)


@cache
def why_no_kernels(index: int) -> str | None:
    """None if a kernel can be compiled for this GPU and loaded. Trying one finds every cause, known to us or not."""
    try:
        gpu(index).load([trial_kernel()])
    except bundle.Miss:
        raise
    except (RuntimeError, ImportError, OSError) as error:
        return " ".join(str(error).split())
    return None


def engine_for(gpu_index: int | None, emulated: Chip | None) -> Engine | None:
    """None for host arrays outside `emulate`."""
    if gpu_index is not None:
        return gpu(gpu_index)
    return Emulator(emulated) if emulated else None

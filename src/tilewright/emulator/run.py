"""Runs launches, one cluster after another, switching between its warps whenever one waits."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilewright.emulator.events import ORDINARY
from tilewright.emulator.faults import KernelFault, located
from tilewright.emulator.interpreter import Interpreter
from tilewright.emulator.memory import Buffer, GlobalMemory
from tilewright.emulator.warp import Cluster, Counts, Warp
from tilewright.emulator.writes import Written, checked
from tilewright.lang import Launch
from tilewright.lang.machine import Blocked
from tilewright.lang.tree import Items, Operand, Symbol
from tilewright.targets import Chip


@dataclass(frozen=True)
class LaunchRecord:
    """What one launch did."""

    kernel: str
    blocks: int
    threads: int
    shared_bytes: int
    instructions: Counter[str] = field(repr=False)
    bytes: Counter[str]
    bank_conflicts: int
    _buffers: Mapping[str, Buffer] = field(repr=False, compare=False)
    _written: Written = field(repr=False, compare=False)

    def unwritten(self, name: str) -> list[tuple[int, ...]]:
        """The indices of the elements that this launch did not write, in the array of this name."""
        if name not in self._buffers:
            raise ValueError(f"name must be one of {', '.join(self._buffers)}, not {name!r}")
        buffer = self._buffers[name]
        missed = ~self._written.covers(buffer.element_addresses(), buffer.itemsize)
        return [*map(tuple, np.argwhere(missed).tolist())]


@dataclass(eq=False)
class Run:
    """An emulated chip, and what has been launched on it."""

    chip: Chip
    launches: list[LaunchRecord] = field(default_factory=list)
    instructions: Counter[str] = field(default_factory=Counter)

    def launch(self, launch: Launch, buffers: Mapping[str, Buffer]) -> None:
        kernel, grid = launch.kernel, launch.kernel.grid
        if kernel.shared_bytes > self.chip.shared_bytes:
            limit = f"{self.chip.target} has {self.chip.shared_bytes}"
            raise KernelFault("illegal", f"{kernel.name} needs {kernel.shared_bytes} bytes of shared memory; {limit}")
        if grid.threads > self.chip.threads:
            raise KernelFault(
                "illegal", f"{kernel.name} has {grid.threads} threads; {self.chip.target} holds {self.chip.threads}"
            )
        if grid.threads % self.chip.lanes or launch.blocks % grid.cluster:
            raise KernelFault("illegal", f"{kernel.name} must be launched in whole warps and whole clusters")
        arguments = {
            parameter.symbol: _argument(parameter.symbol, argument, buffers)
            for parameter, argument in zip(kernel.parameters, launch.arguments, strict=True)
        }
        previous = next((each._written for each in self.launches[-1:] if each._buffers is buffers), None)
        memory, counts = GlobalMemory(buffers.values(), previous), Counts()
        # Integers wrap and floats overflow on the chip too, and inactive lanes compute on anything.
        with np.errstate(all="ignore"):
            known = kernel.constants | arguments
            for first_block in range(0, launch.blocks, grid.cluster):
                _run_cluster(Cluster(launch, first_block, memory, counts), known, self.chip)
        sizes, written = (launch.blocks, grid.threads, kernel.shared_bytes), checked(memory.writes)
        self.instructions.update(counts.instructions)
        self.launches.append(LaunchRecord(kernel.name, *sizes, **vars(counts), _buffers=buffers, _written=written))


def _argument(symbol: Symbol, argument: Any, buffers: Mapping[str, Buffer]) -> Any:
    def resolved(value: Any) -> Any:
        return value.at(buffers[value.operand].address) if hasattr(value, "operand") else value

    if isinstance(argument, Items):
        return np.array([*map(resolved, argument.values)], argument.type.numpy)
    return resolved(argument) if symbol.type.numpy is object else symbol.type.numpy(resolved(argument))


def _advance(warp: Warp, program: Iterator[Blocked]) -> Blocked | None:
    """Runs a warp until it has to wait, or ends."""
    try:
        return next((wait for wait in program if not wait.until()), None)
    except KernelFault as fault:
        raise KernelFault(fault.kind, fault.message + located(f"in {warp.name}", warp.site)) from None


def _run_cluster(cluster: Cluster, known: dict[Operand, Any], chip: Chip) -> None:
    kernel, lanes, in_step = cluster.launch.kernel, chip.lanes, chip.vendor == "vortex"
    blocks = [
        [Warp(cluster, rank, index, lanes) for index in range(kernel.grid.threads // lanes)]
        for rank in range(kernel.grid.cluster)
    ]
    programs = {warp: Interpreter(warp, known, in_step).run(kernel.body) for block in blocks for warp in block}
    waiting = {warp: wait for warp, program in programs.items() if (wait := _advance(warp, program))}
    while waiting:
        ready = [warp for warp, wait in waiting.items() if wait.until()]
        if not ready:
            raise _deadlock(waiting)
        for warp in ready:
            del waiting[warp]
            if wait := _advance(warp, programs[warp]):
                waiting[warp] = wait

    for race in filter(None, (warp.lane_order.race for warp in programs)):
        raise race
    for block, shared in zip(blocks, cluster.shared, strict=True):
        clock = np.maximum.reduce([warp.clock[ORDINARY] for warp in block])
        if late := cluster.events.first_unknown(np.array([0, *shared.last_access.values()]), clock):
            raise KernelFault("race", f"block {block[0].block} may end before this access to its shared memory:{late}")


def _deadlock(waiting: dict[Warp, Blocked]) -> KernelFault:
    alike: dict[tuple[Any, ...], list[int]] = {}
    for warp, wait in waiting.items():
        alike.setdefault((warp.block, wait.reason(), warp.site), []).append(warp.warp)
    reports = (
        located(f"warps {sorted(warps)} of block {block} wait: {reason}", site)
        for (block, reason, site), warps in alike.items()
    )
    return KernelFault("deadlock", "no warp can go on:" + "".join(reports))

"""What an instruction's meaning may ask of the emulator.

A meaning runs once for a warp. Each operand is a NumPy scalar if all lanes agree, or else an array over the lanes.
A meaning that can wait is a generator, and yields `Blocked`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")

# A set of events that are known to have happened. `np.maximum` joins two of them, and NOTHING_KNOWN is the empty one.
Clock = NDArray[np.int32]
NOTHING_KNOWN: Clock = np.zeros((), np.int32)

Addresses = NDArray[np.integer[Any]]
Bytes = NDArray[np.uint8]

# A mask over a warp's lanes.
Lanes = NDArray[np.bool_]

# A shared address names its block: the block's rank in the cluster stands above this many bits.
RANK_SHIFT = 24

FaultKind = Literal["out of bounds", "misaligned", "unwritten", "race", "deadlock", "illegal"]


@dataclass(frozen=True)
class Blocked:
    until: Callable[[], bool]
    reason: Callable[[], str]


@dataclass
class RegisterFile:
    """An array of registers, by register and lane. `lent` is the last asynchronous operation that was given it."""

    values: NDArray[Any]
    lent: int = 0


class Machine(Protocol):
    """One warp, as its instructions see it.

    An access that names a `queue` is asynchronous. It owns its bytes until a warp acquires `issued(queue)`. One
    that names its `lanes` has an address for each, and any other is made by the warp as one.
    """

    @property
    def active(self) -> NDArray[np.bool_]:
        """The lanes that take part in the current statement."""

    @property
    def threads(self) -> NDArray[np.int32]:
        """Each lane's index in its block."""

    @property
    def warp(self) -> int:
        """This warp's index in its block."""

    @property
    def block(self) -> int: ...

    @property
    def blocks(self) -> int: ...

    @property
    def block_threads(self) -> int: ...

    @property
    def rank(self) -> int:
        """This block's index in its cluster."""

    @property
    def cluster_blocks(self) -> int: ...

    @property
    def shared_base(self) -> int: ...

    def each_lane(self, *operands: Any) -> Iterator[tuple[Any, ...]]:
        """The operands as Python values, once for each active lane."""

    def read_global(self, addresses: Addresses, width: int) -> Bytes: ...

    def write_global(self, addresses: Addresses, data: Bytes) -> None: ...

    def read_shared(
        self, addresses: Addresses, width: int, queue: Hashable = None, lanes: Lanes | None = None
    ) -> Bytes: ...

    def write_shared(
        self, addresses: Addresses, data: Bytes, queue: Hashable = None, lanes: Lanes | None = None
    ) -> None: ...

    def touch_shared(self, address: int, width: int, queue: Hashable = None) -> None:
        """An atomic access: it must follow the last write, but races with no other atomic access."""

    def lend(self, registers: RegisterFile, queue: Hashable) -> None:
        """Gives registers to an asynchronous operation."""

    def own(self, registers: RegisterFile) -> NDArray[Any]:
        """The registers' values, which no asynchronous operation may still hold."""

    def release(self) -> Clock:
        """All that happens before this point in the active lanes."""

    def acquire(self, clock: Clock) -> None: ...

    def issued(self, queue: Hashable) -> Clock:
        """All that has been put on a queue so far."""

    def fence_async(self) -> None:
        """Lets asynchronous operations see the ordinary writes that happen before this point."""

    def follow_previous_kernel(self) -> None:
        """A kernel that does this anywhere is launched early, and before this the previous one may still run."""

    def state(self, key: Hashable, create: Callable[[], T]) -> T:
        """An instruction's own state, such as a barrier's, kept for as long as the cluster runs."""

    def fault(self, kind: FaultKind, message: str) -> NoReturn: ...


def whole_warp(machine: Machine, instruction: str) -> None:
    if not machine.active.all():
        machine.fault("illegal", f"{instruction} needs every lane of the warp")


def per_lane(machine: Machine, operand: Any) -> NDArray[Any]:
    """An operand as an array over the lanes. `np.broadcast_to` would cost more than most meanings do."""
    return operand if operand.ndim else np.full(len(machine.active), operand)


def uniform(machine: Machine, operand: Any, what: str) -> int:
    """An operand on which the active lanes must agree."""
    if np.ndim(operand) == 0:
        return int(operand)
    values = np.unique(operand[machine.active])
    if len(values) > 1:
        machine.fault("illegal", f"{what} differs between lanes")
    return int(values[0])

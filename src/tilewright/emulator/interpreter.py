"""Runs a statement tree for one warp, as a generator that pauses wherever the warp waits."""

from __future__ import annotations

from collections.abc import Iterator
from types import GeneratorType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.emulator.warp import Warp
from tilewright.lang.machine import Blocked, RegisterFile
from tilewright.lang.tree import Assign, Declare, Do, Loop, Operand, Statement, When


class Interpreter:
    """`known` has the values of the kernel's arguments and constants."""

    def __init__(self, warp: Warp, known: dict[Operand, Any], loops_in_step: bool) -> None:
        self._warp, self._in_step = warp, loops_in_step
        self._values = dict(known)
        self._value = self._values.__getitem__

    def run(self, body: list[Statement]) -> Iterator[Blocked]:
        warp, values, counts = self._warp, self._values, self._warp.counts.instructions
        for statement in body:
            warp.site = statement.site
            if isinstance(statement, Do):
                counts[statement.operation.name] += 1
                result = statement.operation.meaning(warp, *map(self._value, statement.operands))
                if type(result) is GeneratorType:
                    yield from result
                elif statement.result is not None:
                    values[statement.result] = result
            elif isinstance(statement, Assign):
                value = self._value(statement.value)
                kept = values[statement.symbol]
                values[statement.symbol] = value if warp.active.all() else np.where(warp.active, value, kept)
            elif isinstance(statement, Declare):
                values[statement.symbol] = self._first_value(statement)
            elif isinstance(statement, When):
                condition = self._value(statement.condition)
                yield from self._run_in(warp.active & condition, statement.body)
                yield from self._run_in(warp.active & ~condition, statement.otherwise)
            else:
                yield from self._loop(statement)

    def _first_value(self, statement: Declare) -> Any:
        if statement.value is not None:
            return self._value(statement.value)
        # All bits set is a NaN in every float type, so a register that is read before it is written shows.
        symbol, lanes = statement.symbol, len(self._warp.threads)
        return RegisterFile(
            np.full((symbol.length or 0, lanes * symbol.type.bytes), 255, np.uint8).view(symbol.type.numpy)
        )

    def _run_in(self, lanes: NDArray[np.bool_], body: list[Statement]) -> Iterator[Blocked]:
        if body and lanes.any():
            outer, self._warp.active = self._warp.active, lanes
            yield from self.run(body)
            self._warp.active = outer

    def _loop(self, loop: Loop) -> Iterator[Blocked]:
        index, stop, step = (self._value(bound) for bound in (loop.start, loop.stop, loop.step))
        lanes, done = self._warp.active, None if self._in_step else loop.done
        while (lanes := lanes & (index < stop) & (not done or ~self._value(done))).any():
            if self._in_step and (lanes != self._warp.active).any():
                self._warp.site = loop.site
                self._warp.fault("illegal", "on this chip all of a warp's lanes must take a loop equally often")
            if (lanes & (index + step <= index)).any():
                self._warp.site = loop.site
                self._warp.fault("deadlock", "a loop never ends: its step is not positive, or its index overflows")
            self._values[loop.index] = index
            yield from self._run_in(lanes, loop.body)
            index = index + step

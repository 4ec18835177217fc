"""Works out a traced value on the host, where it is plain arithmetic on a kernel's arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from tilewright.lang.machine import FaultKind
from tilewright.lang.tracer import TraceError, tracer
from tilewright.lang.tree import Constant, Do, Operand, Pointer
from tilewright.lang.values import Value, operand


class _Host:
    """As much of a `Machine` as arithmetic needs."""

    active = np.True_

    def fault(self, kind: FaultKind, message: str) -> NoReturn:
        raise ValueError(f"the size of the launch cannot be worked out: {message}")


class OnHost:
    """A value as a function of a launch's operands, by name. It `reads` the kernel's parameters of these names."""

    def __init__(self, value: Value) -> None:
        self._parameters = {each.symbol: each.value for each in tracer().parameters}
        self._statements = {each.result: each for each in tracer().blocks[0] if isinstance(each, Do)}
        self.reads: set[str | None] = set()
        self._function = self._function_for(operand(value, value.type))

    def __call__(self, named: Any) -> int:
        return int(self._function(named))

    def _function_for(self, wanted: Operand) -> Callable[[Any], Any]:
        if isinstance(wanted, Constant):
            return lambda _: wanted.type.numpy(wanted.value)
        if given := self._parameters.get(wanted):
            self.reads.add(wanted.name)
            # A number that is passed by value is among the operands too.
            return lambda named: wanted.type.numpy(named[it.operand] if isinstance(it := given(named), Pointer) else it)
        if not ((statement := self._statements.get(wanted)) and statement.operation.pure and statement.operands):
            raise TraceError("the size of a launch may depend only on the kernel's arguments and on Python's numbers")
        parts = [*map(self._function_for, statement.operands)]
        return lambda named: statement.operation.meaning(_Host(), *(part(named) for part in parts))

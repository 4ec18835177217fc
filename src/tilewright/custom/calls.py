"""A `jit` function's calls with one set of shapes, strides and constants. Each only patches addresses and numbers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.custom.binding import Arrays, bound
from tilewright.custom.variant import Variant
from tilewright.kernels.core.signature import ArgumentType
from tilewright.lang import Launch, Type, f32
from tilewright.problem import Tensor
from tilewright.runtime.engines import Start
from tilewright.runtime.memo import remember

# A count of blocks may follow a number that is new in every call.
MOST_STARTERS = 256

# A call's arguments, in the order of the function's parameters.
Values = Sequence[Any]


class Call:
    """`types` has the types of the arguments that each call passes, in their order."""

    def __init__(self, variant: Variant, arrays: Arrays, types: Mapping[str, ArgumentType]) -> None:
        self.variant, self.arrays, self.engine = variant, arrays, arrays.engine()
        self._positions = {name: position for position, name in enumerate(types)}
        numbers = {name: type for name, type in types.items() if isinstance(type, Type)}
        by_value = [Tensor(name, np.dtype(type.numpy).name, (), ()) for name, type in numbers.items()]
        self.inputs = [*by_value, *(each for each in arrays.tensors.values() if each.name not in variant.written)]
        self.outputs = [each for each in arrays.tensors.values() if each.name in variant.written]

        def getter(name: str) -> Callable[[Any], Any]:
            return arrays.kind.address if name not in numbers else float if numbers[name] == f32 else int

        self._operands = [(self._positions[each.name], getter(each.name)) for each in (*self.inputs, *self.outputs)]
        self._sizing = [self._positions[name] for name in variant.sizing]
        self._written = [(self._positions[each.name], each.name) for each in self.outputs]
        self._stream = arrays.kind.stream_getter(arrays.device)
        self._starters: dict[tuple[Any, ...], Start] = {}

    def launch(self, values: Values) -> Launch | None:
        sizing = {name: values[self._positions[name]] for name in self.variant.sizing}
        operands = [each.name for each in (*self.inputs, *self.outputs)]
        return bound(self.variant.kernel, self.arrays.tensors | sizing, operands)

    def starter(self, values: Values) -> Start:
        key = tuple(map(values.__getitem__, self._sizing))
        if (start := self._starters.get(key)) is None:
            launch = self.launch(values)
            start = self.engine.starter([launch], self.inputs, self.outputs) if launch else lambda *_: None
            remember(self._starters, key, start, MOST_STARTERS)
        return start

    def operands(self, values: Values) -> list[Any]:
        """The numbers and addresses of the `inputs`, and then the addresses of the `outputs`."""
        return [get(values[position]) for position, get in self._operands]

    def __call__(self, values: Values) -> None:
        start = self.starter(values)
        for position, name in self._written:
            self.arrays.kind.announce_write(values[position], name)
        start(self.operands(values), self._stream())

"""An operation with its options: everything needed to repeat a call on other tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tilewright.ops.execute import call
from tilewright.ops.operation import Described, Operation
from tilewright.ops.request import FURTHER, Request, request
from tilewright.runtime import dlpack

# The two operands, and then the bias, the array alpha and the residual, each of which may be None or left off.
Tensors = Sequence[Any]


class OpCall(NamedTuple):
    """A request by name and without its tensors, for code that changes a call or makes it again."""

    operation: Operation
    options: dict[str, Any]
    activation: Any = None
    alpha: float = 1.0
    beta: float = 1.0
    precision: str | None = None
    # Those of `FURTHER` that it has, by name. Autograd knows nothing of them.
    further: Mapping[str, Any] = {}

    @classmethod
    def of(cls, request: Request) -> tuple[OpCall, Tensors, Any]:
        """A request's call, its five tensors and its `out`."""
        (operation, names, kinds, activation, *options), numbers, arrays, precision = request
        given = dict(zip(names, arrays, strict=True))
        scales = {kind[0]: each for kind, each in zip(kinds, numbers, strict=True)}
        named = dict(zip(operation.options, options, strict=True))
        further = {name: given[name] for name in FURTHER if name in given}
        op_call = cls(operation, named, activation, precision=precision, further=further, **scales)
        return op_call, [given.get(name) for name in (*operation.names, "bias", "alpha", "residual")], given.get("out")

    def request(self, tensors: Tensors, out: Any = None) -> Request:
        first, second, bias, alpha, residual = [*tensors, None, None, None][:5]
        epilogue = bias, self.alpha if alpha is None else alpha, residual, self.beta, self.activation, out
        options = tuple(map(self.options.__getitem__, self.operation.options))
        further = [(name, self.further[name]) for name in FURTHER if name in self.further] if self.further else ()
        return request(self.operation, [first, second], *epilogue, options, self.precision, further)

    def describe(self, tensors: Tensors) -> Described:
        """The tensors need no memory."""
        structure, _, arrays, precision = self.request(tensors)
        return call.describe(structure, [dlpack.with_kind("", each)[1].outline(each) for each in arrays], precision)

    def with_options(self, **options: Any) -> OpCall:
        """Those that the operation does not have are ignored."""
        return self._replace(options=self.options | options)

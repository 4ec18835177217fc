"""The function from sums to outputs: `activation(alpha * (sum + shift) + bias + beta * residual)`.

Every kernel applies it, once. It works in fp32, or for an int32 output in integers.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence

from tilewright.lang import (
    Type,
    Value,
    constant,
    f32,
    i32,
    i64,
    load,
    maths,
    maximum,
    minimum,
    multiply_add,
    number,
    parameter,
    pointer,
    select,
)
from tilewright.problem.activations import Activation
from tilewright.tiles.core.fragment import Fragment
from tilewright.tiles.core.schedule import Tile
from tilewright.tiles.core.spec import OutputSpec
from tilewright.tiles.core.strided import nested_row_bytes

# A thread's outputs, from their (pixel, filter) offsets in a fragment and their residuals.
Outputs = Callable[[int, int, Value | None], Value]

# What one filter's outputs need besides their sums, by name.
Terms = Mapping[str, Value]

# Those of an activation's steps that `lang.maths` does not have under the same name.
_OPERATORS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "invert": operator.invert,
    "where": select,
    "maximum": maximum,
    "minimum": minimum,
}


def activated(activation: Activation | None, value: Value, gradient: Value | None = None) -> Value:
    """A `gradient` is for an activation's derivative."""
    if activation is None:
        return value
    return activation.follow(
        value,
        lambda name: _OPERATORS.get(name) or getattr(maths, name),
        lambda figure: constant(int(figure) if value.type == i32 else figure, value.type),
        gradient,
    )


def through_prologue(
    activation: Activation | None,
    values: Sequence[Value],
    scales: Sequence[Value] | None,
    shifts: Sequence[Value] | None,
) -> list[Value]:
    # Adding -0.0 changes nothing, not even a zero's sign.
    return [
        activated(activation, multiply_add(value, scales[index] if scales else 1.0, shifts[index] if shifts else -0.0))
        for index, value in enumerate(values)
    ]


def term_names(spec: OutputSpec) -> list[str]:
    return [name for name, *_ in spec.filter_terms] + (["exists"] if spec.padded_filters else [])


def _term_loader(name: str, type: Type, row_axes: int) -> Callable[[Value, Value], Value]:
    start = pointer(name)
    if row_axes:
        return lambda filter, exists: load(type, start + nested_row_bytes(f"epilogue.{name}", row_axes, filter), exists)
    stride_bytes = parameter(f"{name}_stride_bytes", lambda p: getattr(p.epilogue, name).strides[0] * type.bytes, i64)
    return lambda filter, exists: load(type, start + filter.to(i64) * stride_bytes, exists)


class Epilogue:
    """The epilogue inside a kernel: declares its operands as arguments, and applies them to one sum at a time."""

    def __init__(self, spec: OutputSpec) -> None:
        self._spec, self.type = spec, i32 if spec.type == i32 else f32
        self._filters = parameter("filters", lambda problem: problem.filters)
        self._loaders = {term[0]: _term_loader(*term) for term in spec.filter_terms}
        self._alpha = number("alpha", self.type) if spec.scaled else None
        if spec.residual:
            self._beta = number("beta", self.type)

    @property
    def adds_residual(self) -> Value:
        """Where this is false the residual must not be read, and zeros stand for it."""
        return self._beta != 0

    def terms(self, filter: Value) -> Terms:
        """Only starts the loads: nothing waits for them before `apply`."""
        exists = filter < self._filters
        terms = {name: load_term(filter, exists) for name, load_term in self._loaders.items()}
        return terms | {"exists": exists.to(self.type)} if self._spec.padded_filters else terms

    def apply(self, total: Value, terms: Terms, residual: Value | None) -> Value:
        value, type = total.to(self.type), self.type
        if "shift" in terms:
            value += terms["shift"].to(type)
        if (alpha := terms.get("alpha", self._alpha)) is not None:
            value *= alpha.to(type)
        if "bias" in terms:
            value += terms["bias"].to(type)
        if residual is not None:
            value += self._beta * residual.to(type)
        value = activated(self._spec.activation, value)
        return select(terms["exists"] != 0, value, 0) if "exists" in terms else value

    def outputs(self, sums: Fragment, tile: Tile) -> Outputs:
        """Each thread loads the terms of all its filters now, so they had better be few."""
        first = tile.first_filter + sums.origin[1] + sums.lane[1]
        terms = {offset: self.terms(first + offset) for offset in sums.filter_offsets}
        return lambda pixel, filter, residual: self.apply(sums[pixel, filter], terms[filter], residual)

"""The function from sums to outputs: `activation(alpha * (sum + shift) + bias + beta * residual)`.

Every kernel applies it, once. It works in fp32, or for an int32 output in integers. A writer that stores the
activation's argument too, or that sums over the channels, takes it in two stages.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce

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
from tilewright.lang.reductions import lanes_sum
from tilewright.problem.activations import Activation
from tilewright.problem.channel_sums import in_stages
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


def activated(
    activation: Activation | None, value: Value, gradient: Value | None = None, terms: Mapping[str, Value] = {}
) -> Value:
    """A `gradient` is for an activation's derivative."""
    if activation is None:
        return value
    return activation.follow(
        value,
        lambda name: _OPERATORS.get(name) or getattr(maths, name),
        lambda figure: constant(int(figure) if value.type == i32 else figure, value.type),
        gradient,
        {name: terms[name].to(value.type) for name in activation.term_names},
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
        self.filters = parameter("filters", lambda problem: problem.filters)
        self._loaders = {term[0]: _term_loader(*term) for term in spec.filter_terms}
        self._sums, self._last_stage = in_stages(spec.activation or Activation((), 0))
        self._alpha = number("alpha", self.type) if spec.scaled else None
        if spec.residual:
            self._beta = number("beta", self.type)

    @property
    def adds_residual(self) -> Value:
        """Where this is false the residual must not be read, and zeros stand for it."""
        return self._beta != 0

    def terms(self, filter: Value) -> Terms:
        """Only starts the loads: nothing waits for them before `apply`."""
        exists = filter < self.filters
        terms = {name: load_term(filter, exists) for name, load_term in self._loaders.items()}
        return terms | {"exists": exists.to(self.type)} if self._spec.padded_filters else terms

    def preactivation(self, total: Value, terms: Terms, residual: Value | None) -> Value:
        value, type = total.to(self.type), self.type
        if "shift" in terms:
            value += terms["shift"].to(type)
        if (alpha := terms.get("alpha", self._alpha)) is not None:
            value *= alpha.to(type)
        if "bias" in terms:
            value += terms["bias"].to(type)
        if residual is not None:
            value += self._beta * residual.to(type)
        return value

    def masked(self, value: Value, terms: Terms) -> Value:
        """Zero in the channels that only pad the output."""
        return select(terms["exists"] != 0, value, 0) if "exists" in terms else value

    def channel_sums(self, summed: Callable[[Callable[[Value, Terms], Value]], Value]) -> Terms:
        """The activation's sums for one pixel. `summed` adds up a function of a preactivation and its terms."""
        found: dict[str, Value] = {}
        for name, summand, is_mean in self._sums:
            total = summed(lambda value, terms: activated(summand, value, terms={**terms, **found}))  # noqa: B023
            found[name] = total * maths.reciprocal(self.filters.to(f32)) if is_mean else total
        return found

    def activate(self, preactivation: Value, terms: Terms) -> Value:
        """The terms include any `channel_sums`."""
        return self.masked(activated(self._last_stage, preactivation, terms=terms), terms)

    def apply(self, total: Value, terms: Terms, residual: Value | None) -> Value:
        return self.activate(self.preactivation(total, terms, residual), terms)

    def outputs(self, sums: Fragment, tile: Tile) -> FragmentOutputs:
        """Each thread loads the terms of all its filters now, so they had better be few."""
        first = tile.first_filter + sums.origin[1] + sums.lane[1]
        terms = {offset: self.terms(first + offset) for offset in sums.filter_offsets}
        return FragmentOutputs(self, sums, terms.__getitem__)


class FragmentOutputs:
    """A thread's `Outputs`, in one stage or in two. `terms_at` takes a filter's offset in the fragment.

    Between the stages the preactivations wait in shared memory, rounded, where residuals would.
    """

    def __init__(self, epilogue: Epilogue, sums: Fragment, terms_at: Callable[[int], Terms]) -> None:
        self._epilogue, self._sums, self._terms_at = epilogue, sums, terms_at
        self._channel_sums: dict[int, Terms] = {}

    def __call__(self, pixel: int, filter: int, residual: Value | None) -> Value:
        terms = self._terms_at(filter)
        return self._epilogue.apply(self._sums[pixel, filter], terms, residual)

    def first_stage(self, pixel: int, filter: int, residual: Value | None) -> Value:
        terms = self._terms_at(filter)
        return self._epilogue.masked(self._epilogue.preactivation(self._sums[pixel, filter], terms, residual), terms)

    def sum_channels(self, pixel: int, staged: Callable[[int, int], Value]) -> None:
        """Comes between the stages. The fragment has all the filters, and four neighbouring lanes share each pixel."""

        def summed(summand: Callable[[Value, Terms], Value]) -> Value:
            left = self._epilogue.filters - self._sums.lane[1]
            own = (
                select(filter < left, summand(staged(pixel, filter).to(f32), self._terms_at(filter)), 0.0)
                for filter in self._sums.filter_offsets
            )
            return lanes_sum(reduce(operator.add, own), 4)

        self._channel_sums[pixel] = self._epilogue.channel_sums(summed)

    def second_stage(self, pixel: int, filter: int, preactivation: Value | None) -> Value:
        assert preactivation is not None
        terms = {**self._terms_at(filter), **self._channel_sums.get(pixel, {})}
        return self._epilogue.activate(preactivation.to(f32), terms)

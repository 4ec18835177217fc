"""A convolution's weight gradient (wgrad), and its view as an implicit GEMM."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

from tilewright.problem.convolution import Fallback, Problem
from tilewright.problem.tensor import Axis, Tensor, hashed_once


def _by_group(tensor: Tensor, groups: int, rows: Axis, columns: Axis) -> Tensor:
    """A matrix for each group, in which each group's rows follow those of the one before."""
    batch = ((groups, rows[0] * rows[1]),) if groups > 1 else ()
    return replace(tensor.with_axes(rows, columns), batch=batch, block=None)


def with_bias(weight: Tensor, layer: Problem) -> Tensor:
    """A flat array, with room for a dense weight and then the layer's bias."""
    return Tensor(weight.name, weight.dtype, (weight.size + layer.filters,), (1,), weight.alignment_bytes)


@hashed_once
@dataclass(frozen=True)
class WeightGradient:
    """The gradient of a `layer`'s weight, given its input and, in place of its output, that output's gradient.

    `output` is the dense weight as a matrix for each group, with a row for each filter and a column for each tap of
    each channel. `splits` and `fallback` are as in a `Problem`. If it `sums_bias`, the gradient of the layer's bias
    follows the weights in the same array.
    """

    layer: Problem
    output: Tensor
    splits: int = 1
    fallback: Fallback | None = None
    sums_bias: bool = False

    @classmethod
    def of(cls, layer: Problem, sums_bias: bool = False) -> WeightGradient:
        output = _by_group(layer.weight, layer.groups, (layer.group_filters, layer.terms), (layer.terms, 1))
        return cls(layer, output, sums_bias=sums_bias)

    @property
    def operands(self) -> tuple[Tensor, ...]:
        return (
            self.layer.output,
            self.layer.input,
            with_bias(self.output, self.layer) if self.sums_bias else self.output,
        )

    @property
    def bias(self) -> Tensor:
        return self.operands[-1].sliced(0, self.output.size, self.layer.filters)

    @property
    def terms(self) -> int:
        """The length of the sum behind each weight."""
        return self.layer.pixels

    @cached_property
    def bytes(self) -> int:
        return sum(operand.bytes for operand in self.operands)

    @cached_property
    def gemm(self) -> WgradGemm:
        layer, gradient, input = self.layer, self.layer.output, self.layer.input
        pixels = layer.pixels, (gradient.as_matrix() or gradient).strides[0]
        a = _by_group(gradient, layer.groups, (layer.group_filters, gradient.strides[1]), pixels)
        b = _by_group(input, layer.groups, (layer.terms, input.strides[1]), (layer.pixels, 0))
        return WgradGemm(
            a, b, self.output, allows_tf32=layer.allows_tf32, splits=self.splits, layer=layer, sums_bias=self.sums_bias
        )


@hashed_once
@dataclass(frozen=True)
class WgradGemm(Problem):
    """A weight gradient as the mainloops see it: a product for each group, whose M counts the group's filters, N its
    channels times taps, and K the layer's pixels.

    `input` is the output's gradient. `weight` only gives the shape of the other factor, which loaders gather from the
    `layer`'s input.
    """

    layer: Problem = field(kw_only=True)
    sums_bias: bool = field(kw_only=True)

    @cached_property
    def bytes(self) -> int:
        return self.layer.output.bytes + self.layer.input.bytes + self.output.bytes


AnyProblem = Problem | WeightGradient


def as_gemm(problem: AnyProblem) -> Problem:
    return problem.gemm if isinstance(problem, WeightGradient) else problem


def layer_of(problem: WeightGradient | WgradGemm) -> Problem:
    return problem.layer

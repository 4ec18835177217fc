"""A convolution or a matrix product as kernels take it: described tensors, a window, an epilogue.

Shapes use the usual letters: N samples, C input channels and K filters. A pixel is one output position of one sample.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from tilewright.problem.epilogue import NO_EPILOGUE, EpilogueSpec
from tilewright.problem.prologue import PrologueSpec
from tilewright.problem.tensor import Ints, Tensor, ceil_div, hashed_once


@dataclass(frozen=True)
class Interleaving:
    """Filters that come in runs of so many `phases`, and deal one row of taps out among themselves.

    The row is first padded with zeros: `lead` at its start, and at its end as many as give each phase the same count.
    """

    phases: int
    lead: int

    def taps(self, stored: Ints) -> Ints:
        return *stored[:-1], ceil_div(self.lead + stored[-1], self.phases)


@dataclass(frozen=True)
class Unsummed:
    """The `weight` of a layer on an input that is upsampled by these `factors`, before its taps were added up.

    Its tap t belongs to the problem's tap `(lead + phase + t) // factor`. The problem may have a filter for each of so
    many `phases` along each axis, the last axis fastest. They run faster than the layer's filters if `phases_first`.
    """

    weight: Tensor
    factors: Ints
    leads: Ints = ()
    phases: Ints = ()
    phases_first: bool = False


@dataclass(frozen=True)
class Fallback:
    """What a kernel needs to recompute a NaN from its own terms: the convolution as the caller's operands hold it.

    Unless the plan `adds_zero_terms` of its own, the only zeros that are no terms are the layer's structural padding.
    One that `doubts_infinities` recomputes those too.
    """

    layer: Problem
    adds_zero_terms: bool
    doubts_infinities: bool = False


@hashed_once
@dataclass(frozen=True)
class Problem:
    """A convolution of `input` (N, C, ...) with `weight` (K, C / groups, ...) into `output` (N, K, ...).

    A matrix product is the case with no spatial dimension: (M, C) times the transpose of (K, C). The three tensors have
    batch axes of the same sizes. With `splits`, each sum is left in that many parts, along a last batch axis that only
    the output has. With a `fold`, each tap of the weight stands for so many, whose channels lie side by side. If
    it is `flipped`, the weight's taps count from the last. `structural_padding` only lines up a phase of a transposed
    convolution, so its zeros are no terms of the sums. With an `upsampling`, the inputs lie so many places apart
    along each axis. The padding counts those places, and the empty ones between are no terms either. If the weight's
    taps are sums, the terms are those of the `unsummed` layer, with all its padding.

    The input first goes through any `prologue`.
    The output is what the `epilogue` makes of the sums, and zero in any channels that it has beyond K.
    """

    input: Tensor
    weight: Tensor
    output: Tensor
    stride: Ints = ()
    padding: tuple[tuple[int, int], ...] = ()
    dilation: Ints = ()
    padding_mode: str = "zeros"
    allows_tf32: bool = False
    splits: int = 1
    fold: Ints = ()
    epilogue: EpilogueSpec = NO_EPILOGUE
    groups: int = 1
    allows_fp16_sums: bool = False
    flipped: bool = False
    interleaving: Interleaving | None = None
    structural_padding: bool = False
    upsampling: Ints = ()
    fallback: Fallback | None = None
    prologue: PrologueSpec | None = None
    allows_winograd: bool = False
    unsummed: Unsummed | None = None

    @property
    def operands(self) -> tuple[Tensor, ...]:
        """In the order that a call passes them: the numbers come first, and the output last."""
        epilogue = self.epilogue
        further = [
            *(self.prologue.terms.values() if self.prologue else ()),
            *(epilogue.norm.terms if epilogue.norm else ()),
            *([self.unsummed.weight] if self.unsummed else ()),
        ]
        return *epilogue.numbers, self.input, self.weight, *epilogue.arrays, *further, *epilogue.results, self.output

    @property
    def residual(self) -> Tensor | None:
        return self.epilogue.residual

    @property
    def preactivation(self) -> Tensor | None:
        return self.epilogue.preactivation

    @property
    def output_images(self) -> list[Tensor]:
        """The output, and the epilogue's tensors of its shape."""
        return [self.output, *self.epilogue.images.values()]

    @property
    def filter_dtype(self) -> str:
        """The type in which the filters are multiplied. The two kinds of fp8 may meet as they are."""
        return self.weight.dtype if self.weight.itemsize == self.input.itemsize else self.input.dtype

    @property
    def rank(self) -> int:
        return len(self.stride)

    @property
    def samples(self) -> int:
        return self.input.shape[0]

    @property
    def channels(self) -> int:
        """The input channels of one group."""
        return self.input.shape[1] // self.groups

    @property
    def filters(self) -> int:
        return self.weight.shape[0]

    @property
    def group_filters(self) -> int:
        return self.filters // self.groups

    @property
    def taps(self) -> Ints:
        return self.interleaving.taps(self.weight.shape[2:]) if self.interleaving else self.weight.shape[2:]

    @property
    def input_size(self) -> Ints:
        return self.input.shape[2:]

    @property
    def output_size(self) -> Ints:
        return self.output.shape[2:]

    @property
    def padding_before(self) -> Ints:
        return tuple(before for before, _ in self.padding)

    @cached_property
    def reach(self) -> Ints:
        """The distance from the first tap to the last, in each dimension."""
        return tuple((taps - 1) * dilation for taps, dilation in zip(self.taps, self.dilation, strict=True))

    @cached_property
    def pixels(self) -> int:
        return self.samples * math.prod(self.output_size)

    @cached_property
    def batches(self) -> int:
        """How many independent problems there are: one for each place in the batch, and each split."""
        return math.prod(size for size, _ in self.output.batch)

    @cached_property
    def terms(self) -> int:
        """The length of the sum behind each output."""
        return self.channels * math.prod(self.taps)

    @cached_property
    def bytes(self) -> int:
        return sum(operand.bytes for operand in self.operands)

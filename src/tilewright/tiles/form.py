"""What a kernel is compiled for: a problem's structure without its sizes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from tilewright.activations import Activation
from tilewright.lang import FP8, VECTORS, Type, element_type, i32, i64
from tilewright.problem import VECTOR_BYTES, Ints, Problem, Tensor
from tilewright.targets.nvidia.mma import sum_type, tf32
from tilewright.tiles.tensor_maps import can_describe

# Tensor cores truncate as they add, and even IEEE sums drift. After so many terms, sums move into separate totals.
PROMOTION_TERMS, IEEE_PROMOTION_TERMS, FP8_PROMOTION_TERMS = 16384, 4096, 128

# Indices stay in an i32 below this, which leaves room for tiles that run past the end.
NARROW_LIMIT = 2**31 - 2**16

# Kernels may be compiled for a channel count up to this one.
THIN_CHANNELS = 16


@dataclass(frozen=True)
class Access:
    """How threads best reach an (N, C, ...) tensor: by 16-byte vectors of channels, or else by less, with neighbouring
    lanes along the channels or along the rows."""

    type: Type
    along: Literal["vectors", "channels", "rows"]
    suits_tma: bool
    # The channels come in aligned runs of so many adjacent bytes, and perhaps in blocks of so many.
    vector_bytes: int
    block: int | None

    @classmethod
    def of(cls, tensor: Tensor) -> Access:
        type, plain = element_type(tensor.dtype), tensor.unblocked()
        (channels, channel_stride), others = plain.axes[1], (plain.axes[0], *plain.axes[2:])
        offsets = [channels, tensor.shape[1], *(stride for size, stride in (*others, *plain.batch) if size > 1)]
        aligned = math.gcd(VECTOR_BYTES, tensor.alignment_bytes, *(offset * type.bytes for offset in offsets))
        vector_bytes = aligned if channel_stride == 1 else type.bytes
        nearest = channels > 1 and all(abs(channel_stride) <= abs(stride) for size, stride in others if size > 1)
        return cls(
            type,
            "vectors" if vector_bytes == VECTOR_BYTES else "channels" if nearest or tensor.block else "rows",
            can_describe(tensor),
            vector_bytes,
            tensor.block[0] if tensor.block else None,
        )

    def vector(self, most: int = VECTOR_BYTES) -> Type:
        """The widest type in which whole runs of `most` channels can move."""
        size_bytes = math.gcd(self.vector_bytes, most * self.type.bytes)
        return self.type if size_bytes == self.type.bytes else VECTORS[size_bytes]


@dataclass(frozen=True)
class Form:
    input: Access
    weight: Access
    output: Access
    residual: Access | None
    # The arrays that have a value for each filter, and whether alpha is a number instead.
    filter_terms: tuple[tuple[str, Type], ...]
    scaled: bool
    activation: Activation | None
    # Whether the output has more channels than there are filters.
    padded_filters: bool
    # What the tensor cores would multiply, of the input and of the weight: their types, or TF32. None for IEEE fp32.
    product_types: tuple[Type, Type] | None
    taps: Ints
    dilation: Ints
    padding_mode: str
    fold: Ints
    batch_axes: int
    split: bool
    thin_channels: int | None
    index_type: Type
    long_sum: bool
    long_ieee_sum: bool

    @property
    def rank(self) -> int:
        return len(self.taps)

    @property
    def itemsize(self) -> int:
        return self.input.type.bytes

    @property
    def sum_type(self) -> Type:
        return sum_type(self.input.type)

    @property
    def is_fp8(self) -> bool:
        return self.input.type in FP8

    @property
    def is_tf32(self) -> bool:
        return self.product_types == (tf32, tf32)

    @property
    def outward(self) -> list[Access]:
        """The tensors that the way out reaches."""
        return [self.output, *filter(None, [self.residual])]


@lru_cache(maxsize=256)
def form_of(problem: Problem) -> Form:
    types = element_type(problem.input.dtype), element_type(problem.filter_dtype)
    per_filter = (term for term in (problem.alpha, problem.bias) if term and term.shape)
    padded = (size + sum(pad) for size, pad in zip(problem.input_size, problem.padding, strict=True))
    terms = problem.terms / problem.splits
    return Form(
        input=Access.of(problem.input),
        weight=Access.of(problem.weight),
        output=Access.of(problem.output),
        residual=Access.of(problem.residual) if problem.residual else None,
        filter_terms=tuple((term.name, element_type(term.dtype)) for term in per_filter),
        scaled=problem.alpha is not None and not problem.alpha.shape,
        activation=problem.activation,
        padded_filters=problem.output.shape[1] > problem.filters,
        product_types=types if problem.input.itemsize < 4 else (tf32, tf32) if problem.allows_tf32 else None,
        taps=problem.taps,
        dilation=problem.dilation,
        padding_mode=problem.padding_mode,
        fold=problem.fold,
        batch_axes=len(problem.input.batch),
        split=problem.splits > 1,
        thin_channels=problem.channels if problem.channels <= THIN_CHANNELS else None,
        index_type=i32 if max(problem.pixels, problem.filters, problem.terms, *padded) < NARROW_LIMIT else i64,
        long_sum=terms > PROMOTION_TERMS and problem.input.itemsize > 1,
        long_ieee_sum=terms > IEEE_PROMOTION_TERMS,
    )

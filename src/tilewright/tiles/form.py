"""What a kernel is compiled for: a problem's structure without its sizes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from tilewright.lang import Type, element_type, i32, i64
from tilewright.problem import VECTOR_BYTES, Ints, Problem, Tensor
from tilewright.targets.nvidia.mma import tf32
from tilewright.tiles.tensor_maps import can_describe

# Tensor cores truncate as they add, and even IEEE sums drift. After so many terms, sums move into separate totals.
PROMOTION_TERMS, IEEE_PROMOTION_TERMS = 16384, 4096

# Indices stay in an i32 below this, which leaves room for tiles that run past the end.
NARROW_LIMIT = 2**31 - 2**16

# Kernels may be compiled for a channel count up to this one.
THIN_CHANNELS = 16


@dataclass(frozen=True)
class Access:
    """How threads best reach an (N, C, ...) tensor: by 16-byte vectors of channels, or else by single elements with
    neighbouring lanes along the channels or along the rows."""

    type: Type
    along: Literal["vectors", "channels", "rows"]
    suits_tma: bool

    @classmethod
    def of(cls, tensor: Tensor) -> Access:
        type, suits_tma = element_type(tensor.dtype), can_describe(tensor)
        (channels, channel_stride), others = tensor.axes[1], (tensor.axes[0], *tensor.axes[2:])
        offsets = [channels, *(stride for size, stride in (*others, *tensor.batch) if size > 1)]
        aligned = tensor.alignment_bytes >= VECTOR_BYTES and all(n * type.bytes % VECTOR_BYTES == 0 for n in offsets)
        if channel_stride == 1 and aligned:
            return cls(type, "vectors", suits_tma)
        nearest = channels > 1 and all(abs(channel_stride) <= abs(stride) for size, stride in others if size > 1)
        return cls(type, "channels" if nearest else "rows", suits_tma)


@dataclass(frozen=True)
class Form:
    input: Access
    weight: Access
    output: Access
    bias_type: Type | None
    # What the tensor cores would multiply: the input's type, or TF32. For IEEE fp32 it is None.
    product_type: Type | None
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


@lru_cache(maxsize=256)
def form_of(problem: Problem) -> Form:
    type = element_type(problem.input.dtype)
    padded = (size + sum(pad) for size, pad in zip(problem.input_size, problem.padding, strict=True))
    terms = problem.terms / problem.splits
    return Form(
        input=Access.of(problem.input),
        weight=Access.of(problem.weight),
        output=Access.of(problem.output),
        bias_type=element_type(problem.bias.dtype) if problem.bias else None,
        product_type=type if type.bytes == 2 else tf32 if problem.allows_tf32 else None,
        taps=problem.taps,
        dilation=problem.dilation,
        padding_mode=problem.padding_mode,
        fold=problem.fold,
        batch_axes=len(problem.input.batch),
        split=problem.splits > 1,
        thin_channels=problem.channels if problem.channels <= THIN_CHANNELS else None,
        index_type=i32 if max(problem.pixels, problem.filters, problem.terms, *padded) < NARROW_LIMIT else i64,
        long_sum=terms > PROMOTION_TERMS,
        long_ieee_sum=terms > IEEE_PROMOTION_TERMS,
    )

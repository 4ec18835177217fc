"""What a kernel is compiled for: a problem's structure without its sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from tilewright.lang import FP8, VECTORS, Int, Type, Value, element_type, i32, i64
from tilewright.problem import (
    VECTOR_BYTES,
    Fallback,
    Interleaving,
    Ints,
    Problem,
    Tensor,
    WgradGemm,
    hashed_once,
)
from tilewright.problem.activations import Activation
from tilewright.targets.nvidia import wgmma
from tilewright.targets.nvidia.mma import sum_type, tf32
from tilewright.tiles.core.tensor_maps import can_describe

# Tensor cores truncate as they add, and even IEEE sums drift. After so many terms, sums move into separate totals.
PROMOTION_TERMS, IEEE_PROMOTION_TERMS, FP8_PROMOTION_TERMS = 16384, 4096, 128

# Indices stay in an i32 below this, which leaves room for tiles that run past the end.
NARROW_LIMIT = 2**31 - 2**16

# Kernels may be compiled for a channel count up to this one.
THIN_CHANNELS = 16


def _run_bytes(tensor: Tensor, dimension: int) -> int:
    axes = [*tensor.axes, *tensor.batch]
    length, step = axes.pop(dimension)
    offsets = [length, *(stride for size, stride in axes if size > 1)] if step == 1 else [1]
    return math.gcd(VECTOR_BYTES, tensor.alignment_bytes, *(offset * tensor.itemsize for offset in offsets))


@dataclass(frozen=True)
class Access:
    """How threads best reach an (N, C, ...) tensor: by 16-byte vectors of channels, or else by less, with neighbouring
    lanes along the channels or along the rows."""

    type: Type
    along: Literal["vectors", "channels", "rows"]
    suits_tma: bool
    # Aligned runs of so many bytes are adjacent: along one group's channels, along all channels, and along the rows.
    vector_bytes: int
    channel_run_bytes: int
    row_run_bytes: int
    block: int | None
    # How many axes dimension 0 runs through, if it is not evenly spaced.
    row_axes: int

    @classmethod
    def of(cls, tensor: Tensor, group_channels: int = 0) -> Access:
        """If the channels are in groups, tiles start at multiples of `group_channels`."""
        type, plain, block = element_type(tensor.dtype), tensor.unblocked(), tensor.block[0] if tensor.block else None
        (channels, channel_stride), others = plain.axes[1], (plain.axes[0], *plain.axes[2:])
        channel_run_bytes = math.gcd(_run_bytes(plain, 1), tensor.shape[1] * type.bytes)
        vector_bytes = math.gcd(channel_run_bytes, group_channels * type.bytes)
        nearest = channels > 1 and all(abs(channel_stride) <= abs(stride) for size, stride in others if size > 1)
        return cls(
            type,
            "vectors" if vector_bytes == VECTOR_BYTES else "channels" if nearest or block else "rows",
            can_describe(tensor) and group_channels % (block or VECTOR_BYTES // type.bytes) == 0,
            vector_bytes,
            channel_run_bytes,
            _run_bytes(plain, len(plain.shape) - 1),
            block,
            len(tensor.rows),
        )

    def vector(self, most: int = VECTOR_BYTES) -> Type:
        """The widest type in which whole runs of `most` channels can move."""
        size_bytes = math.gcd(self.vector_bytes, most * self.type.bytes)
        return self.type if size_bytes == self.type.bytes else VECTORS[size_bytes]

    def map_coordinates(self, channel: Value, others: Sequence[Int]) -> list[Int]:
        """In a tensor map, where blocks of channels come last."""
        return [channel % self.block, *others, channel // self.block] if self.block else [channel, *others]


@dataclass(frozen=True)
class FallbackSpec:
    """The structure of a problem's `Fallback`, which the slow path for NaNs is compiled for."""

    layer: KernelSpec
    adds_zero_terms: bool
    stored_taps: Ints
    interleaving: Interleaving | None
    structural_padding: bool

    @classmethod
    def of(cls, fallback: Fallback) -> FallbackSpec:
        layer = fallback.layer
        stored = layer.weight.shape[2:], layer.interleaving, layer.structural_padding
        return cls(spec_of(layer), fallback.adds_zero_terms, *stored)


@hashed_once
@dataclass(frozen=True)
class KernelSpec:
    """All of a problem that is compiled into a kernel. Problems with equal specs share one binary for each config."""

    input: Access
    weight: Access
    output: Access
    residual: Access | None
    # The arrays that have a value for each filter, with their `row_axes`, and whether alpha is a number instead.
    filter_terms: tuple[tuple[str, Type, int], ...]
    scaled: bool
    activation: Activation | None
    # Whether the output has more channels than there are filters.
    padded_filters: bool
    # Whether the output and any residual are matrices with each filter's pixels adjacent, in whole aligned vectors.
    stores_planes: bool
    # What the tensor cores would multiply, of the input and of the weight: their types, or TF32. None for IEEE fp32.
    product_types: tuple[Type, Type] | None
    fp16_sums: bool
    # If there are groups: the channels and the filters in each.
    group: tuple[int, int] | None
    taps: Ints
    stride: Ints
    dilation: Ints
    padding_mode: str
    fold: Ints
    batch_axes: int
    split: bool
    thin_channels: int | None
    index_type: Type
    long_sum: bool
    long_ieee_sum: bool
    flipped: bool
    # For a weight gradient: its layer's spec, and the aligned runs of its columns that stay within one tap.
    layer: KernelSpec | None
    panel_rows: int | None
    fallback: FallbackSpec | None

    @property
    def rank(self) -> int:
        return len(self.taps)

    @property
    def itemsize(self) -> int:
        return self.input.type.bytes

    @property
    def multiplier(self) -> int:
        """Of a depthwise layer: the filters for each channel."""
        return self.group[1] if self.group else 1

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
    def channels_fastest(self) -> bool:
        """In each of the weight's filters, against the taps."""
        return self.weight.along != "rows"

    @property
    def epilogue_tensors(self) -> list[Access]:
        """The output, and any residual."""
        return [self.output, *filter(None, [self.residual])]


def _has_planes(tensor: Tensor) -> bool:
    is_matrix = len(tensor.shape) == 2 and not tensor.block
    return is_matrix and _run_bytes(tensor, 0) == VECTOR_BYTES and can_describe(tensor.transposed())


def _panel_rows(layer: Problem) -> int:
    return math.gcd(layer.channels, wgmma.ROWS) if any(layer.reach) else wgmma.ROWS


@lru_cache(maxsize=256)
def spec_of(problem: Problem) -> KernelSpec:
    types = element_type(problem.input.dtype), element_type(problem.filter_dtype)
    epilogue = problem.epilogue
    padded = (size + sum(pad) for size, pad in zip(problem.input_size, problem.padding, strict=True))
    terms = problem.terms / problem.splits
    group = (problem.channels, problem.group_filters) if problem.groups > 1 else None
    channels, filters = group or (0, 0)
    largest = max(problem.pixels, problem.filters, problem.input.shape[1], problem.terms, *padded)
    layer = problem.layer if isinstance(problem, WgradGemm) else None
    return KernelSpec(
        input=Access.of(problem.input, channels),
        weight=Access.of(problem.weight),
        output=Access.of(problem.output, filters),
        residual=Access.of(problem.residual, filters) if problem.residual else None,
        filter_terms=tuple((term.name, element_type(term.dtype), len(term.rows)) for term in epilogue.filter_terms),
        scaled=epilogue.alpha in epilogue.numbers,
        activation=epilogue.activation,
        padded_filters=problem.output.shape[1] > problem.filters,
        stores_planes=all(_has_planes(tensor) for tensor in (problem.output, problem.residual) if tensor),
        product_types=types if problem.input.itemsize < 4 else (tf32, tf32) if problem.allows_tf32 else None,
        fp16_sums=problem.allows_fp16_sums and problem.input.dtype == "float16",
        group=group,
        taps=problem.taps,
        stride=problem.stride,
        dilation=problem.dilation,
        padding_mode=problem.padding_mode,
        fold=problem.fold,
        batch_axes=len(problem.input.batch),
        split=problem.splits > 1,
        thin_channels=problem.channels if problem.channels <= THIN_CHANNELS and not group else None,
        index_type=i64 if largest >= NARROW_LIMIT or (layer and spec_of(layer).index_type == i64) else i32,
        long_sum=terms > PROMOTION_TERMS and problem.input.itemsize > 1,
        long_ieee_sum=terms > IEEE_PROMOTION_TERMS,
        flipped=problem.flipped,
        layer=spec_of(layer) if layer else None,
        panel_rows=_panel_rows(layer) if layer else None,
        fallback=FallbackSpec.of(problem.fallback) if problem.fallback else None,
    )

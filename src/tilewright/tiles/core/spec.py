"""What a kernel is compiled for: a problem's structure without its sizes."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache

from tilewright.lang import FP8, Type, element_type, i32, i64
from tilewright.problem import VECTOR_BYTES, Fallback, Interleaving, Ints, Problem, Tensor, WgradGemm, hashed_once
from tilewright.problem.activations import Activation
from tilewright.targets.nvidia import wgmma
from tilewright.targets.nvidia.mma import sum_type, tf32
from tilewright.tiles.core.access import Access, run_bytes
from tilewright.tiles.core.sample_terms import TermTypes, term_types
from tilewright.tiles.core.tensor_maps import can_describe

# Tensor cores truncate as they add, and even IEEE sums drift. After so many terms, sums move into separate totals.
PROMOTION_TERMS, IEEE_PROMOTION_TERMS, FP8_PROMOTION_TERMS = 16384, 4096, 128

# Indices stay in an i32 below this, which leaves room for tiles that run past the end.
NARROW_LIMIT = 2**31 - 2**16

# Kernels may be compiled for a channel count up to this one.
THIN_CHANNELS = 16


@hashed_once
@dataclass(frozen=True)
class WindowSpec:
    """How the filter slides over the input, and the type that holds a position.

    If the input is upsampled, each axis has the factor, and the remainder that it leaves of the padding before.
    """

    taps: Ints
    stride: Ints
    dilation: Ints
    padding_mode: str
    index_type: Type
    upsampling: tuple[tuple[int, int], ...] = ()

    @property
    def rank(self) -> int:
        return len(self.taps)

    @property
    def factors(self) -> Ints:
        """Those of the upsampling, the fastest axis first."""
        return tuple(factor for factor, _ in self.upsampling[::-1]) or (1,) * self.rank


@dataclass(frozen=True)
class TermsSpec:
    """The structure of a prologue, or of a norm's gradient: arrays for each sample and channel, and a function."""

    terms: TermTypes
    activation: Activation | None


@dataclass(frozen=True)
class InputSpec(Access):
    """A tensor that is read through a `window`. `fold` is as in a `Problem`, and `thin_channels` counts a few."""

    window: WindowSpec
    fold: Ints = ()
    thin_channels: int | None = None
    prologue: TermsSpec | None = None

    @classmethod
    def through(cls, access: Access, window: WindowSpec) -> InputSpec:
        return cls(**{each.name: getattr(access, each.name) for each in fields(Access)}, window=window)


@dataclass(frozen=True)
class WeightSpec(Access):
    """The filters as they are stored. `flipped` and `interleaving` are as in a `Problem`."""

    stored_taps: Ints
    flipped: bool
    interleaving: Interleaving | None
    # In a weight gradient's GEMM: the aligned runs of its columns that stay within one tap.
    panel_rows: int | None

    @property
    def channels_fastest(self) -> bool:
        """Whether a filter's channels run faster than its taps."""
        return self.along != "rows"


@dataclass(frozen=True)
class OutputSpec(Access):
    """The output, and the epilogue that turns sums into it."""

    residual: Access | None
    preactivation: Access | None
    # The arrays that have a value for each filter, with their `row_axes`, and whether alpha is a number instead.
    filter_terms: tuple[tuple[str, Type, int], ...]
    scaled: bool
    activation: Activation | None
    # Whether the output has more channels than there are filters.
    padded_filters: bool
    # Whether the output and any residual are matrices with each filter's pixels adjacent, in whole aligned vectors.
    has_planes: bool
    gives_moments: bool
    norm: TermsSpec | None

    @property
    def tensors(self) -> list[Access]:
        """The output, and any residual and preactivation."""
        return [self, *filter(None, [self.residual, self.preactivation])]

    @property
    def sums_channels(self) -> bool:
        return self.activation is not None and self.activation.sums_channels

    @property
    def has_two_stages(self) -> bool:
        return self.preactivation is not None or self.sums_channels


@dataclass(frozen=True)
class ProductSpec:
    """How products are made and added. `long_sum` and `long_ieee_sum` say whether a sum outlasts its promotion."""

    # What the tensor cores would multiply, of the input and of the weight: their types, or TF32. None for IEEE fp32.
    types: tuple[Type, Type] | None
    sum_type: Type
    fp16_sums: bool
    long_sum: bool
    long_ieee_sum: bool

    @cached_property
    def is_fp8(self) -> bool:
        return self.types is not None and self.types[0] in FP8

    @property
    def is_tf32(self) -> bool:
        return self.types == (tf32, tf32)


@dataclass(frozen=True)
class UnsummedSpec(Access):
    """The structure of a problem's `Unsummed`."""

    taps: Ints
    factors: Ints
    phases: Ints
    phases_first: bool


@dataclass(frozen=True)
class FallbackSpec:
    """The structure of a problem's `Fallback`, which the slow path for NaNs is compiled for."""

    layer: KernelSpec
    adds_zero_terms: bool
    doubts_infinities: bool
    structural_padding: bool
    unsummed: UnsummedSpec | None

    @classmethod
    def of(cls, fallback: Fallback | None) -> FallbackSpec | None:
        if fallback is None:
            return None
        layer, unsummed = fallback.layer, None
        if own := layer.unsummed:
            named = {"factors": own.factors, "phases": own.phases, "phases_first": own.phases_first}
            unsummed = UnsummedSpec.of(own.weight, 0, taps=own.weight.shape[2:], **named)
        reasons = fallback.adds_zero_terms, fallback.doubts_infinities, layer.structural_padding
        return cls(spec_of(layer), *reasons, unsummed)


@hashed_once
@dataclass(frozen=True)
class KernelSpec:
    """All of a problem that is compiled into a kernel. Problems with equal specs share one binary for each config.

    A kernel hands each of its parts the piece that it needs.
    """

    input: InputSpec
    weight: WeightSpec
    output: OutputSpec
    product: ProductSpec
    # If there are groups: the channels and the filters in each.
    group: tuple[int, int] | None
    split: bool
    # The layer whose weight gradient this is, if it is one, and whether the kernel sums the bias's gradient too.
    layer: KernelSpec | None
    sums_bias: bool
    fallback: FallbackSpec | None

    @property
    def window(self) -> WindowSpec:
        return self.input.window

    @property
    def rank(self) -> int:
        return self.input.rank

    @property
    def itemsize(self) -> int:
        return self.input.type.bytes

    @property
    def multiplier(self) -> int:
        """How many filters each channel of a depthwise layer has."""
        return self.group[1] if self.group else 1


def _has_planes(tensor: Tensor) -> bool:
    is_matrix = len(tensor.shape) == 2 and not tensor.block
    return is_matrix and run_bytes(tensor, 0) == VECTOR_BYTES and can_describe(tensor.transposed())


def _index_type(problem: Problem) -> Type:
    padded = (size + sum(pad) for size, pad in zip(problem.input_size, problem.padding, strict=True))
    largest = max(problem.pixels, problem.filters, problem.input.shape[1], problem.terms, *padded)
    return i64 if largest >= NARROW_LIMIT else _index_type(problem.layer) if isinstance(problem, WgradGemm) else i32


def _window_spec(problem: Problem) -> WindowSpec:
    factors = zip(problem.upsampling, problem.padding_before, strict=False)
    sliding = problem.taps, problem.stride, problem.dilation, problem.padding_mode
    return WindowSpec(*sliding, _index_type(problem), tuple((factor, pad % factor) for factor, pad in factors))


def _output_spec(problem: Problem, group_filters: int) -> OutputSpec:
    epilogue = problem.epilogue
    return OutputSpec.of(
        problem.output,
        group_filters,
        residual=Access.of(problem.residual, group_filters) if problem.residual else None,
        preactivation=Access.of(problem.preactivation, group_filters) if problem.preactivation else None,
        filter_terms=tuple((term.name, element_type(term.dtype), len(term.rows)) for term in epilogue.filter_terms),
        scaled=epilogue.alpha in epilogue.numbers,
        activation=epilogue.activation,
        padded_filters=problem.output.shape[1] > problem.filters,
        has_planes=all(_has_planes(tensor) for tensor in problem.output_images),
        gives_moments=epilogue.moments is not None,
        norm=TermsSpec(term_types(norm.terms), norm.derivative) if (norm := epilogue.norm) else None,
    )


def _product_spec(problem: Problem) -> ProductSpec:
    types = (element_type(problem.input.dtype), element_type(problem.filter_dtype))
    terms = problem.terms / problem.splits
    return ProductSpec(
        types=types if problem.input.itemsize < 4 else (tf32, tf32) if problem.allows_tf32 else None,
        sum_type=sum_type(types[0]),
        fp16_sums=problem.allows_fp16_sums and problem.input.dtype == "float16",
        long_sum=terms > PROMOTION_TERMS and problem.input.itemsize > 1,
        long_ieee_sum=terms > IEEE_PROMOTION_TERMS,
    )


@lru_cache(maxsize=256)
def spec_of(problem: Problem) -> KernelSpec:
    group = (problem.channels, problem.group_filters) if problem.groups > 1 else None
    (channels, filters), layer = group or (0, 0), problem.layer if isinstance(problem, WgradGemm) else None
    window = _window_spec(problem)
    thin_channels = problem.channels if problem.channels <= THIN_CHANNELS and not group else None
    stored = {"stored_taps": problem.weight.shape[2:], "flipped": problem.flipped, "interleaving": problem.interleaving}
    panel_rows = math.gcd(layer.channels if any(layer.reach) else 0, wgmma.ROWS) if layer else None
    prologue = TermsSpec(term_types(own.terms.values()), own.activation) if (own := problem.prologue) else None
    seen = {"window": window, "fold": problem.fold, "thin_channels": thin_channels, "prologue": prologue}
    return KernelSpec(
        input=InputSpec.of(problem.input, channels, **seen),
        weight=WeightSpec.of(problem.weight, 0, panel_rows=panel_rows, **stored),
        output=_output_spec(problem, filters),
        product=_product_spec(problem),
        group=group,
        split=problem.splits > 1,
        layer=spec_of(layer) if layer else None,
        sums_bias=isinstance(problem, WgradGemm) and problem.sums_bias,
        fallback=FallbackSpec.of(problem.fallback),
    )

"""What a kernel is compiled for: a problem's structure without its sizes, and a way to cut it into tiles."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tilewright.lang import Type, element_type
from tilewright.problem import Ints, Problem
from tilewright.tiles.tensor_maps import can_describe

# Tensor cores truncate as they add, so after this many terms their sums are moved into ordinary fp32 totals.
PROMOTION_TERMS = 16384


@dataclass(frozen=True)
class Form:
    type: Type
    bias_type: Type | None
    taps: Ints
    dilation: Ints
    input_transposed: bool
    weight_transposed: bool
    long_sum: bool

    @classmethod
    def of(cls, problem: Problem) -> Form:
        return cls(
            type=element_type(problem.input.dtype),
            bias_type=element_type(problem.bias.dtype) if problem.bias else None,
            taps=problem.taps,
            dilation=problem.dilation,
            input_transposed=not can_describe(problem.input),
            weight_transposed=not can_describe(problem.weight),
            long_sum=problem.terms > PROMOTION_TERMS,
        )

    @property
    def rank(self) -> int:
        return len(self.taps)


@dataclass(frozen=True)
class Tiling:
    """A block computes tiles of `filters` by `pixels` outputs, taking `depth` channels of one tap in each step."""

    filters: int
    pixels: int
    depth: int
    # The two consumer warpgroups take whole tiles in turns, instead of half of each tile's filters.
    pingpong: bool
    # The operand that a pair of blocks have in common. Each loads half of it into both.
    multicast: Literal["none", "filters", "pixels"]
    # The epilogue's buffer holds this fraction (one over) of a tile. A smaller one leaves room for more stages.
    store_passes: int

    @property
    def group_filters(self) -> int:
        """The filters that one warpgroup works on."""
        return self.filters if self.pingpong else self.filters // 2

    @property
    def blocks_sharing_filters(self) -> int:
        return 2 if self.multicast == "filters" else 1

    @property
    def blocks_sharing_pixels(self) -> int:
        return 2 if self.multicast == "pixels" else 1

    @property
    def cluster(self) -> int:
        return self.blocks_sharing_filters * self.blocks_sharing_pixels

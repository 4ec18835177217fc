"""What these kernels have in common: the problems that they take, and how their work is counted."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.kernels.core.algorithm import Unsuitable
from tilewright.kernels.direct import common as direct
from tilewright.kernels.direct.cost import BoxWork
from tilewright.kernels.proposers.wgrad import Wgrad
from tilewright.lang import Value, block_index, grid
from tilewright.problem import Problem, WeightGradient, ceil_div
from tilewright.targets import Chip
from tilewright.tiles.core.divide import Divisor
from tilewright.tiles.core.spec import NARROW_LIMIT, KernelSpec, spec_of
from tilewright.tiles.direct.box_sums import Factor, box_count
from tilewright.tiles.direct.boxes import BoxTiling

WGRAD = Wgrad(adds_zero_terms=True)


class WgradWork(BoxWork):
    family = "wgrad"


def check_supported(problem: WeightGradient) -> tuple[Problem, KernelSpec]:
    """The layer whose weight gradient this is, and that layer's spec."""
    layer = problem.layer
    direct.check_extents(layer)
    if max(layer.pixels, layer.weight.bytes * 2) >= NARROW_LIMIT:
        raise Unsuitable("it takes neither 2^31 pixels nor a GiB of weights")
    return layer, spec_of(layer)


def can_promote(problem: WeightGradient, period: int) -> bool:
    """A sum that is longer than its `period` of promotion is added up in its parts, so there must be some."""
    return problem.splits > 1 or problem.terms <= period


class Geometry:
    """What each of these kernels works out from its config. A subclass sets the fields, and then calls `fit`."""

    factors: Sequence[Factor]
    threads: int
    # The weights that each thread sums, and stores once for all its boxes.
    sums: int

    def fit(self, tiling: BoxTiling, registers: int, chip: Chip) -> None:
        self.tiling, size_bytes = tiling, sum(factor.memory.bytes for factor in self.factors)
        unrolls = all(factor.thread_map.runs <= direct.MAX_COPIES for factor in self.factors)
        self.blocks_per_sm = chip.blocks_per_sm(self.threads, registers, size_bytes) if unrolls else 0

    def weight_tiles(self, layer: Problem) -> int:
        return ceil_div(layer.filters, self.tiling.filters)

    def launch(self) -> None:
        """A block for each tile of weights in each part of the sums."""
        grid(lambda p: self.weight_tiles(p.layer) * p.splits, self.threads, blocks_per_sm=self.blocks_per_sm)

    def split_and_tile(self) -> tuple[Value, Value]:
        """This block's part of the sums, and its tile of weights."""
        return Divisor.declare("weight_tiles", lambda problem: self.weight_tiles(problem.layer)).divmod(block_index())

    def work(self, problem: WeightGradient, chip: Chip, arithmetic: float, reads: float, products: float) -> BoxWork:
        """Adds the patches' share to a kernel's own counts."""
        boxes = ceil_div(box_count(self.factors[0].view(problem), self.tiling), problem.splits)
        inputs = ((factor, factor.view(problem).input) for factor in self.factors)
        each = (direct.traffic(factor, input, input.shape[1], chip) for factor, input in inputs)
        return WgradWork(
            tiles=self.weight_tiles(problem.layer) * problem.splits,
            boxes_per_block=boxes,
            warps=self.threads // chip.lanes,
            blocks_per_sm=self.blocks_per_sm,
            arithmetic=arithmetic,
            shared_accesses=reads,
            stores=self.sums / boxes,
            products=products,
            scattered_stores=self.sums / boxes,
            **direct.Traffic(*map(sum, zip(*each, strict=True)))._asdict(),
        )

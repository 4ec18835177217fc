"""A norm's two backward sums, from the epilogue of the input gradient that feeds it (kernels/norms/backward.py).

The norm's input arrives as a residual would. A thread has two filters of each block of 64, and sums in its registers:

    lane       0     1     2     3       4     5   ...
    filters    0, 8                      1, 9
    pixels     0, 1  2, 3  4, 5  6, 7    0, 1  2, 3       and so on in every 8
"""

from __future__ import annotations

from tilewright.lang import Value, constant, f32, multiply_add, select
from tilewright.lang.reductions import lanes_sum
from tilewright.problem import Problem
from tilewright.tiles.core.divide import Divisor
from tilewright.tiles.core.fragment import Fragment
from tilewright.tiles.core.pixels import STRIP_WIDTH, BoxedPixels
from tilewright.tiles.core.sample_terms import SampleTerms
from tilewright.tiles.core.schedule import Tile
from tilewright.tiles.core.spec import OutputSpec
from tilewright.tiles.epilogue.epilogue import Outputs, activated
from tilewright.tiles.epilogue.moments import MomentParts

FILTER_LANES = 4


def _group_filters(problem: Problem) -> int:
    assert problem.epilogue.norm
    return problem.filters // problem.epilogue.norm.mean.shape[1]


class NormSums:
    """For one block of 64 filters of a tile. Making it starts the loads of its terms."""

    def __init__(self, spec: OutputSpec, parts: MomentParts, pixels: BoxedPixels, tile: Tile, sums: Fragment) -> None:
        assert spec.norm
        self._type, self._derivative = spec.type, spec.norm.activation
        self._parts, self._pixels, self._tile, self._column = parts, pixels, tile, sums.lane[0]
        self._first_filter = tile.first_filter + sums.origin[1] + sums.lane[1]
        arrays, own_set = {name: SampleTerms(name, type) for name, type in spec.norm.terms}, parts.set_of(tile)
        group_filters, self._loaded = Divisor.declare("norm_group_filters", _group_filters), {}
        for offset in sums.filter_offsets:
            filter = self._first_filter + offset
            columns = dict.fromkeys(("norm_mean", "norm_rstd"), group_filters.quotient(filter))
            exists = parts.exists(tile, filter)
            self._loaded[offset] = {
                name: each.load(own_set, columns.get(name, filter), exists) for name, each in arrays.items()
            }
        self._sums = {offset: [constant(0.0, f32)] * 2 for offset in self._loaded}

    def _terms(self, offset: int) -> tuple[Value, Value, Value]:
        """The mean, scale and shift, as the norm's own kernels work them out."""
        given = {name: each.to(f32) for name, each in self._loaded[offset].items()}
        mean, scale = given["norm_mean"], given["norm_rstd"] * given.get("norm_weight", 1.0)
        return mean, scale, multiply_add(-mean, scale, given.get("norm_bias", 0.0))

    def watching(self, outputs: Outputs) -> Outputs:
        """The same outputs, each of which is also added to the sums as it will be stored."""
        terms = {offset: self._terms(offset) for offset in self._loaded}
        lengths = [self._pixels.column_length(self._tile.pixels, self._column + each) for each in range(2)]

        def watched(pixel: int, filter: int, residual: Value | None) -> Value:
            assert residual is not None
            (mean, scale, shift), (plain, weighted), input = terms[filter], self._sums[filter], residual.to(f32)
            gradient = (output := outputs(pixel, filter, None)).to(self._type).to(f32)
            if self._derivative:
                gradient = activated(self._derivative, multiply_add(input, scale, shift), gradient)
            gradient = select(pixel // STRIP_WIDTH < lengths[pixel % STRIP_WIDTH], gradient, 0.0)
            self._sums[filter] = [plain + gradient, multiply_add(gradient, input - mean, weighted)]
            return output

        return watched

    def finish(self) -> None:
        """The four lanes that share two filters add up their sums, and the first two each take one filter."""
        (low, first), (high, second) = (
            (offset, [lanes_sum(plain, FILTER_LANES), lanes_sum(weighted, FILTER_LANES) * self._rstd(offset)])
            for offset, (plain, weighted) in self._sums.items()
        )
        is_first = self._column == 0
        part = self._parts.of(self._tile, self._first_filter + select(is_first, low, high), self._column <= 2)
        part.add([select(is_first, *pair) for pair in zip(first, second, strict=True)])

    def _rstd(self, offset: int) -> Value:
        return self._loaded[offset]["norm_rstd"].to(f32)

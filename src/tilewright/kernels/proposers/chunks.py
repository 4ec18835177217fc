"""Cuts a weight gradient into chunks whose two factors fit the workspace, once they are copied to channels-last.

Each value of a factor meets only as many weights as a block has registers for, which is too few to pay for threads to
transpose it again for every block. So it is transposed once, and the kernel reads the copy by TMA or in vectors.
"""

from __future__ import annotations

import bisect
import math
from dataclasses import dataclass, replace
from functools import cached_property

from tilewright.kernels.core.algorithm import Unsuitable
from tilewright.kernels.core.plan import WORKSPACE_BYTES
from tilewright.kernels.passes.sum_many_parts import Summing
from tilewright.kernels.passes.to_channels_last import Copy
from tilewright.lang import i32
from tilewright.problem import Ints, Problem, Tensor, WeightGradient, ceil_div, channels_last, round_up
from tilewright.problem.rewrites import PARTS
from tilewright.tiles.core.spec import spec_of

PARTS_BYTES = 24 << 20

# A chunk has no more weights than this, which is a little over one wave of the largest tiles.
MOST_WEIGHTS = 5_000_000


def _evenly(total: int, most: int) -> int:
    """The size of the fewest equal parts that are no larger."""
    return ceil_div(total, ceil_div(total, most))


def _padded_channels(layer: Problem) -> int:
    """TMA takes a weight gradient's channels in sixteens, and `patch_gradient` in eights."""
    return round_up(layer.channels, 16 if layer.channels > 8 else 8)


@dataclass(frozen=True)
class Chunks:
    """Each has so many of the layer's filters, its samples, and its output's positions along one spatial axis."""

    layer: Problem
    filters: int
    samples: int
    axis: int
    positions: int

    @classmethod
    def of(cls, layer: Problem) -> Chunks:
        """The largest that fit. Only a single sample is cut further, along its longest axis."""
        spec, terms = spec_of(layer), _padded_channels(layer) * math.prod(layer.taps)
        suits = spec.itemsize == 2 and layer.groups == 1 and layer.padding_mode == "zeros"
        suits &= spec.window.index_type == i32
        if not suits or "rows" not in (spec.input.along, spec.output.along) or not layer.input.size:
            raise Unsuitable("only 16-bit channels-first layers with one group and zero padding are copied in chunks")
        filters = round_up(_evenly(layer.filters, max(MOST_WEIGHTS // terms // 8 * 8, 8)), 8)
        room_bytes = WORKSPACE_BYTES + layer.weight.bytes - max(PARTS_BYTES, 4 * filters * terms) - 4 * filters * terms
        length = max(layer.output_size)
        sample = cls(layer, filters, 1, layer.output_size.index(length), length)
        if sample.copied_bytes <= room_bytes:
            return replace(sample, samples=_evenly(layer.samples, room_bytes // sample.copied_bytes))
        most = bisect.bisect(range(1, length), room_bytes, key=lambda n: replace(sample, positions=n).copied_bytes)
        if not most:
            raise Unsuitable("not even one row of its factors fits the workspace")
        return replace(sample, positions=_evenly(length, most))

    @property
    def _is_cut(self) -> bool:
        """Then the copies hold the padding of that axis."""
        return self.positions < self.layer.output_size[self.axis]

    @property
    def is_ragged(self) -> bool:
        """Whether a sample's last chunk runs past its output, where real inputs meet a gradient of zeros."""
        return self.layer.output_size[self.axis] % self.positions != 0

    @cached_property
    def problem(self) -> WeightGradient:
        """What a kernel computes for each chunk, into fp32 parts."""
        layer, axis, order = self.layer, self.axis, channels_last(self.layer.rank + 2)
        inputs, outputs, padding = list(layer.input_size), list(layer.output_size), list(layer.padding)
        if self._is_cut:
            outputs[axis], padding[axis] = self.positions, (0, 0)
            inputs[axis] = (self.positions - 1) * layer.stride[axis] + layer.reach[axis] + 1
        channels, dtype = _padded_channels(layer), layer.input.dtype
        input = Tensor.dense("copied_input", dtype, (self.samples, channels, *inputs), order)
        gradient = Tensor.dense("copied_gradient", dtype, (self.samples, self.filters, *outputs), order)
        weight = Tensor.dense(PARTS, "float32", (self.filters, channels, *layer.taps), order)
        return WeightGradient.of(replace(layer, input=input, weight=weight, output=gradient, padding=tuple(padding)))

    @property
    def copied_bytes(self) -> int:
        return self.problem.layer.input.bytes + self.problem.layer.output.bytes

    @cached_property
    def _counts(self) -> Ints:
        """Of the chunks along the filters, the samples and the positions. Chunks are numbered in that order."""
        extents = self.layer.filters, self.layer.samples, self.layer.output_size[self.axis]
        return tuple(map(ceil_div, extents, (self.filters, self.samples, self.positions)))

    @property
    def count(self) -> int:
        return math.prod(self._counts)

    @property
    def turns(self) -> int:
        """How many chunks add to each weight."""
        return math.prod(self._counts[1:])

    def _origin(self, chunk: int, channel: int, stride: int = 1, padding: int = 0) -> Ints:
        """Where a chunk starts in a factor, whose positions are the output's times `stride`, less `padding`."""
        sample, position = divmod(chunk % self.turns, self._counts[2])
        start = position * self.positions * stride - padding if self._is_cut else 0
        return sample * self.samples, channel, *(start if each == self.axis else 0 for each in range(self.layer.rank))

    def input_copy(self, chunk: int) -> Copy:
        origin = self._origin(chunk, 0, self.layer.stride[self.axis], self.layer.padding_before[self.axis])
        return Copy(self.layer.input, self.problem.layer.input, origin)

    def gradient_copy(self, chunk: int) -> Copy:
        origin = self._origin(chunk, chunk // self.turns * self.filters)
        return Copy(self.layer.output, self.problem.layer.output, origin)

    def summing(self, splits: int, chunk: int) -> Summing:
        """The total so far is one more part, after a chunk's own. The last turn gives the weights, in their order."""
        first_filter, turn = chunk // self.turns * self.filters, chunk % self.turns
        layer, part, count = self.layer, self.problem.output, splits + (turn > 0)
        if turn < self.turns - 1:
            return Summing.of(count, replace(part, offset=splits * part.size))
        filters, pitch = min(self.filters, layer.filters - first_filter), _padded_channels(layer)
        taps, channels = (math.prod(layer.taps), pitch), (layer.channels, 1)
        within = (taps, channels) if layer.weight.strides[1] == 1 else (channels, taps)
        first = part.with_axes((filters, part.shape[1]), *within)
        return Summing(count, part.size, first, layer.weight.sliced(0, first_filter, filters))

"""Copies between channels-first and channels-last, as a batch of transposed matrices. It needs no shared memory.

Tiles:    a thread loads a square of 16-byte vectors, and stores its columns. A warp takes 4 squares along the channels
          by the rest along the pixels, so that each of its accesses is whole sectors on either side.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from tilewright import lang
from tilewright.kernels.core.signature import launch_of
from tilewright.lang import Array, Launch
from tilewright.problem import VECTOR_BYTES, Tensor
from tilewright.targets import Chip
from tilewright.targets.capabilities import follow_previous_kernel

THREADS, CHANNEL_LANES = 256, 4


def transpose(chip: Chip, planes: Array, pixel_rows: Array, to_planes: bool) -> None:
    """`planes` is (samples, slices, channels, pixels), and `pixel_rows` (samples, slices, pixels, channels)."""
    (samples, slices, channels, pixels), side = planes.shape, VECTOR_BYTES // planes.dtype.bytes
    threads, warp_size = min(THREADS, chip.threads), (CHANNEL_LANES * side, chip.lanes // CHANNEL_LANES * side)
    across, along = (lang.cdiv(size, each) for size, each in zip((channels, pixels), warp_size, strict=True))
    warps = samples * slices * along * across
    lang.grid(lang.cdiv(warps, threads // chip.lanes), threads)
    warp, lane = lang.block_index() * (threads // chip.lanes) + lang.warp_index(), lang.thread_index() % chip.lanes
    channel = warp % across * warp_size[0] + lane % CHANNEL_LANES * side
    pixel = warp // across % along * warp_size[1] + lane // CHANNEL_LANES * side
    matrix = warp // across // along
    batch, exists = (matrix // slices, matrix % slices), warp < warps
    source, destination = (pixel_rows, planes) if to_planes else (planes, pixel_rows)
    row, column = (pixel, channel) if to_planes else (channel, pixel)
    follow_previous_kernel(chip)

    rows = [
        source.load_vector((*batch, row + at, column), side, exists & (row + at < source.shape[2]))
        for at in range(side)
    ]
    for at, values in enumerate(zip(*rows, strict=True)):
        destination.store_vector((*batch, column + at, row), values, exists & (column + at < destination.shape[2]))


@dataclass(frozen=True)
class TransposePlan:
    """Both tensors are (samples, slices, channels, pixels). One has adjacent channels, and one adjacent pixels."""

    source: Tensor
    destination: Tensor
    chip: Chip

    @property
    def arrays(self) -> tuple[list[Tensor], list[Tensor]]:
        return [self.source], [self.destination]

    @cached_property
    def launches(self) -> list[Launch]:
        to_planes = self.source.strides[2] == 1
        last, first = (self.source, self.destination) if to_planes else (self.destination, self.source)
        return [
            launch_of(transpose, self.chip, planes=first, pixel_rows=last.permuted((0, 1, 3, 2)), to_planes=to_planes)
        ]

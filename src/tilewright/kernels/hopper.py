"""What the Hopper kernels have in common on the host: the problems that TMA can take, and the tilings on offer."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Literal

from tilewright.problem import Problem, Tensor, round_up
from tilewright.targets import Chip
from tilewright.targets.nvidia import wgmma
from tilewright.targets.nvidia.dialect import SHARED_ALIGNMENT_BYTES
from tilewright.tiles.epilogue import SQUARE, piece_pixels, staging_bytes
from tilewright.tiles.form import Form, Tiling
from tilewright.tiles.tensor_maps import can_describe
from tilewright.tiles.warpgroup_gemm import MAX_SUM_REGISTERS, sum_registers

Multicast = Literal["none", "filters", "pixels"]

MAX_STAGES = 16

_TILE_PIXELS = (32, 64, 96, 112, 128, 144, 160, 176, 192, 208, 224, 256)
_FILTERS_AND_PINGPONG = ((64, True), (128, True), (128, False))

# Pixels are numbered in an i32, and the last cluster's tiles may run past the end.
_MAX_PIXELS = 2**31 - 4 * wgmma.MAX_COLUMNS


def tma_reads(tensor: Tensor) -> bool:
    """Whether TMA can load a tensor as it lies. A matrix may also be transposed."""
    return can_describe(tensor) or (len(tensor.shape) == 2 and can_describe(tensor.permuted((1, 0))))


def check_supported(problem: Problem, chip: Chip) -> None:
    input, output = problem.input, problem.output
    if chip.target != "sm90":
        raise NotImplementedError(f"only Hopper GPUs (sm90) have kernels yet, and {chip.name} is {chip.target}")
    if input.dtype not in ("float16", "bfloat16"):
        raise NotImplementedError(f"{input.dtype} operands have no GPU kernel yet: use float16 or bfloat16")
    if problem.terms == 0 or input.size == 0:
        raise NotImplementedError(f"an empty {input.name} with an output that is not empty has no GPU kernel yet")
    if problem.filters % 8 or (problem.rank and problem.channels % 8):
        raise NotImplementedError(
            "channel counts and matrix widths that are not multiples of 8 have no GPU kernel yet: "
            f"there are {problem.channels} going in and {problem.filters} coming out"
        )
    if not tma_reads(input) or not can_describe(output):
        culprit = output if tma_reads(input) else input
        raise NotImplementedError(
            "channels-first, oddly strided and unaligned arrays have no GPU kernel yet: images must be channels-last, "
            f"and every row must start on a 16-byte boundary, but {culprit.name} has shape {culprit.shape}, "
            f"strides {culprit.strides} and an address aligned to {culprit.alignment_bytes} bytes"
        )
    if problem.pixels > _MAX_PIXELS:
        raise NotImplementedError(
            f"an output of {problem.pixels} pixels has no GPU kernel yet: the most is {_MAX_PIXELS}"
        )


def tilings(problem: Problem, form: Form, multicasts: tuple[Multicast, ...]) -> Iterator[Tiling]:
    """Every tiling that fits the registers and is not far larger than the problem, stored in one pass."""
    depth = next((depth for depth in (16, 32) if problem.channels <= depth), 64)
    for (filters, pingpong), pixels, multicast in itertools.product(_FILTERS_AND_PINGPONG, _TILE_PIXELS, multicasts):
        tiling = Tiling(filters, pixels, depth, pingpong, multicast, store_passes=1)
        oversized = filters * tiling.blocks_sharing_pixels >= 2 * round_up(problem.filters, wgmma.ROWS)
        if not oversized and sum_registers(form, tiling) <= MAX_SUM_REGISTERS:
            yield tiling


def ring_room_bytes(form: Form, tiling: Tiling, chip: Chip) -> int:
    """The shared memory left for stages; none if the epilogue cannot take this many passes."""
    if piece_pixels(tiling) % SQUARE:
        return 0
    # Each of up to three sets of barriers lies between two aligned buffers.
    return chip.shared_bytes - 3 * SHARED_ALIGNMENT_BYTES - staging_bytes(form, tiling)

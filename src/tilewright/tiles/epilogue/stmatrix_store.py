"""Moving 16-bit values to and from shared memory, where a warp holds 16 filters of many pixels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tilewright.lang import Type, Value, unpack
from tilewright.targets.nvidia import mma, stmatrix
from tilewright.targets.nvidia.ptx import Instruction
from tilewright.tiles.core.spec import OutputSpec
from tilewright.tiles.epilogue.epilogue import Outputs

SIDE = 16

# A thread's (pixel, filter) offsets in a square, in the order of the instruction's registers.
OFFSETS = [(across + pixel, filter) for across in (0, 8) for filter in (0, 8) for pixel in (0, 1)]


def fits(spec: OutputSpec) -> bool:
    return all(access.type.bytes == 2 for access in spec.tensors)


def lane_row(lane: Value) -> tuple[Value, Value]:
    """The pixel and first filter that a lane addresses. The four matrices go along the filters, then the pixels."""
    return lane // 16 * 8 + lane % 8, lane // 8 % 2 * 8


def lane_plane(lane: Value) -> tuple[Value, Value]:
    """The first pixel and the filter that a lane addresses, where each filter's pixels are adjacent."""
    return lane // 16 * 8, lane % 16


def _store(store: Instruction, address: Value, type: Type, values: Sequence[Value]) -> None:
    """Rounds and stores a thread's values of a square, which are in the order of `OFFSETS`."""
    pairs = zip(values[::2], values[1::2], strict=True)
    store(address, *(stmatrix.pack(type, *pair) for pair in pairs))


def _stage(
    load: Instruction,
    store: Instruction,
    address: Value,
    type: Type,
    waiting: Type | None,
    outputs: Outputs,
    first_pixel: int,
) -> None:
    """Puts a square of outputs in the place of any values that are `waiting` there for them, such as residuals."""
    staged: Sequence[Value | None] = unpack(load(address), waiting) if waiting else [None] * len(OFFSETS)
    _store(
        store, address, type, [outputs(first_pixel + p, k, each) for (p, k), each in zip(OFFSETS, staged, strict=True)]
    )


stage = partial(_stage, stmatrix.load_transposed, stmatrix.store_transposed)
stage_planes = partial(_stage, mma.load_matrices, stmatrix.store_matrices)
store_planes = partial(_store, stmatrix.store_matrices)

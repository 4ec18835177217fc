"""Transposing 16-bit outputs into shared memory with stmatrix, where a warp holds 16 filters of many pixels."""

from __future__ import annotations

from tilewright.lang import Type, Value
from tilewright.targets.nvidia import stmatrix
from tilewright.tiles.epilogue import Outputs

SIDE = 16


def lane_row(lane: Value) -> tuple[Value, Value]:
    """The pixel and first filter that a lane addresses. The four matrices go along the filters, then the pixels."""
    return lane // 16 * 8 + lane % 8, lane // 8 % 2 * 8


def store(address: Value, type: Type, outputs: Outputs, first_pixel: int) -> None:
    corners = [(first_pixel + across, filter) for across in (0, 8) for filter in (0, 8)]
    stmatrix.store_transposed(address, *(stmatrix.pack(type, outputs(p, k), outputs(p + 1, k)) for p, k in corners))

"""Elementwise inner products: many sums at once, each of one filter row's taps with its own inputs."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.lang import Value, constant, f16, f32, multiply_add, pack, unpack
from tilewright.targets.nvidia import halves

# For each sum, its inputs or its taps.
Factors = Sequence[Sequence[Value]]


def in_fp32(totals: Sequence[Value], inputs: Factors, taps: Factors) -> list[Value]:
    """The factors are f32. The sums advance together, so that no instruction waits for the one before."""
    sums = list(totals)
    for tap in range(len(taps[0])):
        sums = [multiply_add(x[tap], w[tap], total) for x, w, total in zip(inputs, taps, sums, strict=True)]
    return sums


def in_fp16(totals: Sequence[Value], inputs: Factors, taps: Factors) -> list[Value]:
    """The factors are f16. Neighbouring sums share a register, and an odd one out goes alone. The totals are f32."""
    partial_sums = []
    for first in range(0, len(totals), 2):
        pair = slice(first, first + 2)
        partial = pack([constant(0, f16)] * len(totals[pair]))
        for x, w in zip(zip(*inputs[pair], strict=True), zip(*taps[pair], strict=True), strict=True):
            partial = halves.multiply_add(pack(x), pack(w), partial)
        partial_sums += unpack(partial, f16)
    return [total + partial.to(f32) for total, partial in zip(totals, partial_sums, strict=True)]

"""A norm as `scale * x + shift`, with the terms of each element of a thread's vector."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright import lang
from tilewright.kernels.norms.walks import Walk
from tilewright.lang import Array, Value


class Operands(NamedTuple):
    """Each array is (samples or 1, groups or channels). There is an `rstd`, or else a `variance` with its `eps`."""

    mean: Array
    rstd: Array | None = None
    variance: Array | None = None
    eps: Value | None = None
    weight: Array | None = None
    bias: Array | None = None


class Terms:
    """The mean, rstd, scale and shift of a thread's elements, loaded once before its loop over the image."""

    def __init__(self, walk: Walk, operands: Operands) -> None:
        mean, rstd, variance, eps, weight, bias = operands
        self.mean = walk.terms(mean)
        if variance and eps is not None:
            self.rstd = [lang.rsqrt(each + eps) for each in walk.terms(variance)]
        elif rstd:
            self.rstd = walk.terms(rstd)
        self.scale = [r * w for r, w in zip(self.rstd, walk.terms(weight), strict=True)] if weight else self.rstd
        biases: Sequence[Value | float] = walk.terms(bias) if bias else [0.0] * walk.vector
        self._shift = [lang.multiply_add(-m, s, b) for m, s, b in zip(self.mean, self.scale, biases, strict=True)]

    def applied(self, values: Sequence[Value], residuals: Sequence[Value]) -> list[Value]:
        """The activation's arguments. Both passes work them out alike, so they agree on which side of 0 each lies."""
        normed = [lang.multiply_add(*each) for each in zip(values, self.scale, self._shift, strict=True)]
        return [value + added for value, added in zip(normed, residuals, strict=True)] if residuals else normed

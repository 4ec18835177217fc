"""Functions of an f32, with NumPy's names and no libm: a few that chips have, and the rest built from those.

The chips' own are approximate, to about 1e-6, and may flush subnormal numbers to zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewright.lang.primitives import maximum, minimum, select
from tilewright.lang.tree import Operation
from tilewright.lang.types import f32
from tilewright.lang.values import Value, compute, constant, operand, type_of

# Below this, exp(x) - 1 and log(1 + x) would lose their leading digits, so a series takes over.
_SMALL = 0.125


def _primitive(function: Callable[[Any], Any]) -> Callable[[Value], Value]:
    operation = Operation(function.__name__, f32, lambda _, value: function(value), pure=True)
    return lambda value: compute(operation, operand(value, f32))


exp2, log2, sqrt, reciprocal = map(_primitive, (np.exp2, np.log2, np.sqrt, np.reciprocal))
sin, cos, floor, rint, _fabs = map(_primitive, (np.sin, np.cos, np.floor, np.rint, np.fabs))


def absolute(x: Value) -> Value:
    x = x if isinstance(x, Value) else constant(x, type_of(x))
    return _fabs(x) if x.type == f32 else maximum(x, -x)


def divide(dividend: Value, divisor: Value) -> Value:
    return dividend * reciprocal(divisor)


def rsqrt(x: Value) -> Value:
    return reciprocal(sqrt(x))


def exp(x: Value) -> Value:
    return exp2(x * math.log2(math.e))


def log(x: Value) -> Value:
    return log2(x) * math.log(2)


def expm1(x: Value) -> Value:
    series = x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120)))))
    return select(absolute(x) < _SMALL, series, exp(x) - 1)


def log1p(x: Value) -> Value:
    ratio = divide(x, x + 2)
    square = ratio * ratio
    return select(absolute(x) < _SMALL, ratio * (2 + square * (2 / 3 + square * (2 / 5))), log(1 + x))


def tanh(x: Value) -> Value:
    grown = expm1(2 * minimum(x, 10))
    return divide(grown, grown + 2)

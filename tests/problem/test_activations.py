"""The user's own functions: the maths that they may use, and the errors when they use more."""

import math

import numpy as np
import pytest
import torch
from fusion import ACTIVATIONS

import tilewright as tw
from tilewright.problem import activations

SIZES = [1e-20, 1e-6, 1e-3, 0.06, 0.124, 0.126, 0.5, 0.99, 1, 1.5, 2.5, 3, 7, 20]
VALUES = np.array([0, *SIZES, *np.negative(SIZES)], np.float32)

MATHS = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "tanh")},
    **{name: getattr(np, name) for name in ("sin", "cos", "floor", "rint")},
    "arithmetic": lambda x: (2 - x) * -x / (3 + abs(x)) + np.float32(2) / 3,
    "powers": lambda x: x**3 + (x + 30) ** -2 + abs(x) ** 1.5 + 2**x + x**0,
    "limits": lambda x: np.clip(x, -1, 2) + np.maximum(x, 0.5) - np.minimum(3, x) + np.clip(x, None, 0),
    "conditions": lambda x: np.where((x >= 1) & ~(x == 3) | (x < -2), 1, 0) + (x != 0) * 2 + (x <= 0.5),
    "constant": lambda x: 3,
}


def applied(place, activation, values):
    row = torch.tensor(values, dtype=torch.float32, device=place.device)[None]
    return tw.matmul(row.new_ones(1, 1), row, activation=activation)[0].cpu().numpy()


@pytest.mark.parametrize("name", MATHS)
def test_the_maths_is_numpy_s(anywhere, name):
    with np.errstate(all="ignore"):
        exact = MATHS[name](VALUES.astype(np.float64))
    # Near their roots, the chips' logarithm and sine are good to an absolute error only.
    floor = 2e-6 if name in ("log", "log2", "sin", "cos") else 1e-30
    np.testing.assert_allclose(applied(anywhere, MATHS[name], VALUES), exact, rtol=4e-6, atol=floor)


@pytest.mark.parametrize("name", activations.NAMED)
def test_named_activations_follow_pytorch_to_the_extremes(anywhere, name):
    values = [*VALUES, 100, -100, 1e12, -1e12, math.inf, math.nan]
    exact = ACTIVATIONS[name](torch.tensor(values, dtype=torch.float64))
    np.testing.assert_allclose(applied(anywhere, name, values), exact, rtol=4e-6, atol=1e-6)


def test_a_changed_closure_is_seen(anywhere):
    def shifted(x):
        return x + shift

    for shift in (1, 2):
        assert applied(anywhere, shifted, [10.0]) == 10 + shift


def test_a_new_activation_is_one_line(anywhere, monkeypatch):
    monkeypatch.setitem(activations.NAMED, "cap", lambda x, top=1.0: np.minimum(x, top))
    assert applied(anywhere, ("cap", 2), [1.5, 4]).tolist() == [1.5, 2]


def branches(x):
    doubled = 2 * x
    return doubled if x > 0 else x


def calls_math(x):
    return math.erf(x)


def calls_a_helper(x):
    return 1 + calls_math(x)


def returns_nothing(x):
    x * 2


@pytest.mark.parametrize(
    ("function", "culprit", "line", "reason"),
    [
        (branches, branches, 2, '"return doubled if x > 0 else x": if, and, or'),
        (calls_a_helper, calls_math, 1, "the math module"),
        (returns_nothing, returns_nothing, 0, "not with NoneType"),
        (lambda x: np.cbrt(x), None, 0, "kernels have no cbrt"),
        (lambda x: torch.sigmoid(x), None, 0, "must be Tensor"),
        (lambda x: x * np.ones(2), None, 0, "not with ndarray"),
    ],
)
def test_what_cannot_be_traced_is_pointed_at(function, culprit, line, reason):
    line += (culprit or function).__code__.co_firstlineno
    with pytest.raises(TypeError, match=f"test_activations.py, line {line}.*{reason}.*It may use"):
        tw.matmul(np.ones((1, 1), np.float32), np.ones((1, 1), np.float32), activation=function)

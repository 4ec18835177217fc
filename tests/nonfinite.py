"""Plants Infs and NaNs in operands, and checks where they arrive.

The exact results come from PyTorch on the CPU in float64, which multiplies just the terms of each sum.
"""

import contextlib
import math

import torch
from support import TOLERANCES, convolution, exact_conv, exact_transposed

import tilewright as tw


def plant(tensor, random, count=3):
    """At least one of them lies on an edge, since that is where kernels pad."""
    for number in range(count):
        index = [random.choice([0, size - 1]) if number == 0 else random.randrange(size) for size in tensor.shape]
        tensor[tuple(index)] = random.choice([math.nan, math.inf, -math.inf])
    return tensor


def assert_same_values(actual, exact, tolerance, note=None):
    """Each Inf and NaN is where it should be, and the rest is within the bound."""
    actual, finite = actual.double().to(exact.device), exact.isfinite()
    assert actual.shape == exact.shape
    assert torch.equal(actual.isnan(), exact.isnan()), note
    assert torch.equal(actual[exact.isinf()], exact[exact.isinf()]), note
    error, exact = (actual - exact).where(finite, 0), exact.where(finite, 0)
    assert error.norm() <= tolerance * exact.norm(), note
    assert error.abs().max() <= 4 * tolerance * exact.abs().max(), note


def unforced(plans):
    return contextlib.nullcontext()


def _check(function, arguments, exact, force, precision, window):
    with force(tw.explain(function, *arguments, precision=precision, **window)):
        actual = function(*arguments, precision=precision, **window)
    assert_same_values(actual, exact, TOLERANCES["tf32" if precision == "tf32" else actual.dtype])


def check_forward(x, w, force=unforced, precision="ieee", **window):
    _check(convolution(w), (x, w), exact_conv(x.cpu(), w.cpu(), **window), force, precision, window)


def check_transposed(x, w, force=unforced, precision="ieee", **window):
    _check(convolution(w, True), (x, w), exact_transposed(x.cpu(), w.cpu(), **window), force, precision, window)


def _exact_gradients(x, w, gradient, window):
    wide = [each.cpu().double().requires_grad_() for each in (x, w)]
    return torch.autograd.grad(exact_conv(*wide, **window), wide, gradient.cpu().double())


def check_input_gradient(x, w, gradient, force=unforced, precision="ieee", **window):
    function, (exact, _) = getattr(tw.grad, f"conv{w.dim() - 2}d_input"), _exact_gradients(x, w, gradient, window)
    _check(function, (x.shape, w, gradient), exact, force, precision, window)


def check_weight_gradient(x, w, gradient, force=unforced, precision="ieee", **window):
    function, (_, exact) = getattr(tw.grad, f"conv{w.dim() - 2}d_weight"), _exact_gradients(x, w, gradient, window)
    _check(function, (x, w.shape, gradient), exact, force, precision, window)

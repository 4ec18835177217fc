"""The norm kernels, and `tw.group_norm`."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from nonfinite import assert_same_values, plant
from norms import check_norm, norm_operands
from support import Place, among_nans, assert_close

import tilewright as tw
from tilewright.autograd.activation import activate
from tilewright.kernels.norms import plan
from tilewright.problem import activations
from tilewright.problem.derivative import derivative

HALF, BRAIN, SINGLE = torch.float16, torch.bfloat16, torch.float32

# The groups, or None for a batch norm; the shape; whether the channels come last; and the type.
SHAPES = {
    "planes": (2, (2, 4, 8, 17), False, HALF),
    "long planes": (1, (1, 2, 2200), False, SINGLE),
    "odd planes": (3, (2, 3, 3, 3, 3), False, BRAIN),
    "columns": (4, (2, 24, 9, 41), True, HALF),
    "several tiles of columns": (3, (1, 264, 3, 3), True, BRAIN),
    "odd columns": (5, (1, 5, 7, 9), True, SINGLE),
    "batch, planes": (None, (3, 3, 4, 4), False, SINGLE),
    "batch, short planes": (None, (17, 8, 7, 1), False, HALF),
    "batch, columns": (None, (3, 16, 13, 15), True, BRAIN),
    "no pixels": (2, (3, 12), False, SINGLE),
}


@pytest.mark.parametrize("name", SHAPES)
def test_each_walk(anywhere, name):
    groups, *layout = SHAPES[name]
    x, *others = norm_operands(anywhere, *layout)
    assert check_norm(groups, x, *others, activation="silu").stride() == x.stride()


@pytest.mark.parametrize(("last", "activation"), [(False, "relu"), (True, "hardswish"), (True, None)])
def test_a_residual_and_no_terms(anywhere, last, activation):
    operands = norm_operands(anywhere, (2, 8, 4, 6), last, SINGLE, has_terms=False, has_residual=True)
    check_norm(None if last else 4, *operands, activation=activation)


@pytest.mark.parametrize(
    ("target", "last"), [("gfx942", True), ("gfx90a", False), ("vortex8", True), ("vortex8", False)]
)
def test_other_targets(target, last, monkeypatch):
    if target == "vortex8" and last:
        from vortex_model import as_binaries

        as_binaries(monkeypatch)
    with Place(target) as place:
        check_norm(2, *norm_operands(place, (1, 4, 6, 6), last, SINGLE), activation="relu")


def test_many_parts_are_merged_by_a_whole_block(kernels, monkeypatch):
    monkeypatch.setattr(plan, "MOST_WARP_PARTS", 0)
    check_norm(None, *norm_operands(kernels, (16, 1, 20, 15), False, SINGLE))


@pytest.mark.parametrize("last", [False, True])
def test_a_mean_far_above_the_spread_and_an_outlier(kernels, last):
    x = (kernels.image if last else kernels.randn)(1, 4, 50, 48, dtype=SINGLE)
    x[:, :2] += 3000
    x[:, 2:, 0, 0] = 3000
    _, mean, rstd = torch.ops.tilewright.norm(
        x, *[None] * 5, 0.0, None, '{"groups": 2, "across_samples": false, "activation": null}'
    )
    variance, exact = torch.var_mean(x.double().reshape(1, 2, -1), 2, correction=0)
    torch.testing.assert_close(mean.double(), exact, rtol=1e-6, atol=0)
    torch.testing.assert_close(rstd.double(), variance.rsqrt(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("last", [False, True])
def test_an_inf_or_nan_spoils_only_its_own_group(anywhere, last):
    x = (anywhere.image if last else anywhere.randn)(2, 16, 5, 8)
    plant(x, random.Random(0), count=3)
    exact = F.group_norm(x.double().cpu().contiguous(), 8).relu()
    assert 0 < exact.isnan().sum() < exact.numel()
    assert_same_values(tw.group_norm(x, 8, activation="relu").cpu(), exact, 1e-3)


@pytest.mark.parametrize(
    ("order", "margins"), [((0, 2, 3, 1), (1, 4, 0, 0)), ((0, 1, 2, 3), (0, 1, 1, 0)), ((3, 1, 0, 2), (1, 1, 1, 1))]
)
def test_views(anywhere, order, margins):
    x, weight, bias, residual, gradient = norm_operands(anywhere, (2, 8, 3, 4), True, HALF, has_residual=True)
    weight = weight.repeat_interleave(2)[::2]
    check_norm(2, among_nans(x, order, margins), weight, bias, residual, gradient[:1].expand_as(x), activation="tanh")


@pytest.mark.parametrize("name", activations.NAMED)
def test_derivatives_are_pytorchs(name):
    x = torch.tensor(
        [-200, -50, -7, -2.5, -0.3, 0, 0.01, 1, 2.9, 6, 6.5, 50, 200], dtype=torch.float64, requires_grad=True
    )
    (exact,) = torch.autograd.grad(activate(name, x).sum(), x)
    with np.errstate(all="ignore"):
        given = x.detach().float().numpy()
        found = derivative(activations.named(name)).follow(
            given, lambda step: getattr(np, step), np.float32, np.float32(1)
        )
    np.testing.assert_allclose(found, exact, atol=2e-5)


def test_numpy_arrays_and_a_function_of_ones_own():
    x = np.random.default_rng(0).standard_normal((2, 6, 5)).astype(np.float32)
    exact = F.group_norm(torch.tensor(x).double(), 3, eps=0.5).sin()
    assert_close(torch.tensor(tw.group_norm(x, 3, eps=0.5, activation=lambda x: np.sin(x))), exact)


def penalty(norm, x, weight):
    x, weight = (each.clone().requires_grad_() for each in (x, weight))
    (gradient,) = torch.autograd.grad(norm(x, weight).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), weight)[0]


USES = {
    "second derivatives": penalty,
    "jvp": lambda norm, x, weight: torch.func.jvp(norm, (x, weight), (x.cos(), weight))[1],
    "vmap of grad": lambda norm, x, weight: torch.func.vmap(torch.func.grad(lambda x: norm(x, weight).sin().sum()))(
        x[:, None]
    ),
    "torch.compile": lambda norm, x, weight: torch.compile(norm, backend="aot_eager", fullgraph=True)(x, weight),
    "empty": lambda norm, x, weight: torch.autograd.grad(norm(x[:0], weight.requires_grad_()).sum(), weight)[0],
}


@pytest.mark.parametrize("use", USES)
def test_with_the_rest_of_pytorch(use):
    x, weight = Place("host").randn(2, 4, 5, dtype=SINGLE), torch.randn(4)
    ours = USES[use](lambda x, weight: tw.group_norm(x, 2, weight, activation="silu"), x, weight)
    torch.testing.assert_close(ours, USES[use](lambda x, weight: F.silu(F.group_norm(x, 2, weight)), x, weight))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_groups": 3}, "num_groups=3 does not divide"),
        ({"num_groups": 2.0}, "num_groups takes integers"),
        ({"input": torch.ones(4)}, r"input must have shape \(N, C, ...\)"),
        ({"input": torch.ones(1, 4, 2).double()}, "input must be .* not float64"),
        ({"input": None}, "input must be a PyTorch"),
        ({"weight": torch.ones(3)}, r"weight must have shape \(4,\)"),
        ({"bias": np.ones(4, np.float32)}, "bias is a NumPy array"),
        ({"residual": torch.ones(1, 4, 3)}, "residual must have shape"),
        ({"eps": "small"}, "eps must be a number"),
        ({"activation": "mish"}, "activation must be"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tw.group_norm(**{"input": torch.ones(1, 4, 2), "num_groups": 2} | changes)

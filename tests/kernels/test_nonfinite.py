"""An Inf or NaN reaches just the outputs whose terms hold it, whatever zeros a kernel multiplies by or leaves out."""

import math
import random

import pytest
import torch
from nonfinite import (
    assert_same_values,
    check_forward,
    check_input_gradient,
    check_transposed,
    check_weight_gradient,
    plant,
    unforced,
)
from support import Place, channels_first, exact_conv

import tilewright as tw
from tilewright.kernels.proposers import chunks
from tilewright.tiles.sm90 import taps


def forcing(place, kernel, **config):
    if place.name == "host":
        return unforced
    return lambda plans: tw.force(kernel, **config)


def operands(place, first, *shapes):
    tensors = [place.image(*shape) for shape in shapes]
    return channels_first(*tensors) if first else tensors


# The kernel and its settings, whether the layout is channels-first, the two shapes, and the window.
FORWARD = {
    "folded taps": ("gather", {"fold": "stride"}, False, (2, 3, 10, 12), (8, 3, 5, 5), {"stride": 2, "padding": 2}),
    "folded taps, reflected": (
        "gather",
        {"fold": "stride"},
        True,
        (1, 2, 9, 9),
        (8, 2, 3, 3),
        {"stride": 2, "padding": 1, "padding_mode": "reflect"},
    ),
    "paired": ("paired", {}, False, (1, 16, 6, 12), (16, 1, 5, 5), {"padding": 2, "groups": 16}),
    "paired, dilated": ("paired", {}, False, (1, 8, 7, 9), (8, 1, 4, 4), {"padding": 3, "dilation": 2, "groups": 8}),
    "banded": ("banded", {}, True, (1, 4, 6, 40), (4, 1, 5, 5), {"padding": 2, "groups": 4}),
    "banded with no padding in its patch": (
        "banded",
        {},
        True,
        (2, 4, 7, 14),
        (4, 1, 5, 7),
        {"padding": (2, 3), "groups": 4},
    ),
    "merged groups": ("narrow", {"packed_groups": 1}, False, (1, 32, 4, 6), (32, 4, 3, 3), {"padding": 1, "groups": 8}),
    "half a square": ("narrow", {"packed_groups": 1}, True, (1, 48, 3, 5), (32, 24, 1, 3), {"padding": 1, "groups": 2}),
    "packed groups": (
        "portable",
        {"packed_groups": 4},
        True,
        (1, 16, 4, 5),
        (16, 4, 2, 2),
        {"padding": 1, "groups": 4},
    ),
    "packed 1x1 groups": ("im2col", {"packed_groups": 4}, False, (2, 16, 3, 5), (16, 4, 1, 1), {"groups": 4}),
    "packed planes": ("im2col", {"packed_groups": 4}, True, (2, 16, 4, 6), (16, 4, 1, 1), {"groups": 4}),
    "the next group's channels": ("halo", {"packed_groups": 1}, False, (1, 48, 3, 5), (16, 24, 1, 2), {"groups": 2}),
    "split-K": (
        "portable",
        {"packed_groups": 2, "splits": 2},
        False,
        (1, 64, 3, 3),
        (8, 32, 3, 3),
        {"padding": 1, "groups": 2},
    ),
    "rows that see only padding": ("im2col", {}, False, (1, 8, 1, 9), (8, 8, 3, 3), {"padding": 1}),
}


@pytest.mark.parametrize("operand", [0, 1], ids=["input", "weight"])
@pytest.mark.parametrize("name", FORWARD)
def test_forward(anywhere, name, operand):
    kernel, config, first, *shapes, window = FORWARD[name]
    tensors = operands(anywhere, first, *shapes)
    plant(tensors[operand], random.Random(name))
    check_forward(*tensors, forcing(anywhere, kernel, **config), **window)


def test_one_nan_under_a_7x7_filter_spoils_49_outputs(anywhere):
    x, w = anywhere.image(1, 16, 8, 32), anywhere.image(16, 1, 7, 7)
    x[0, 1, 4, 16] = math.nan
    assert tw.conv2d(x, w, padding=3, groups=16).isnan().sum() == 49


@pytest.mark.parametrize("operand", [0, 1], ids=["input", "weight"])
@pytest.mark.parametrize("first", [False, True], ids=["channels-last", "channels-first"])
def test_transposed(anywhere, first, operand):
    """Channels-first phases are interleaved with zero weights. In either layout they are lined up by zero inputs."""
    tensors = operands(anywhere, first, (1, 8, 3, 4), (8, 8, 4, 4))
    plant(tensors[operand], random.Random(operand))
    check_transposed(*tensors, stride=2, padding=1)


@pytest.mark.parametrize(
    ("kernel", "groups"), [("im2col", 1), ("halo", 1), ("gather", 1), ("portable", 1), ("depthwise", 8)]
)
def test_a_weight_reaches_no_input_gradient_through_padding(anywhere, kernel, groups):
    x, w, gradient = operands(anywhere, False, (2, 8, 4, 5), (8, 8 // groups, 3, 3), (2, 8, 4, 5))
    w[0, 0, 0, 0], w[7, -1, 2, 1] = math.inf, math.nan
    check_input_gradient(x, w, gradient, forcing(anywhere, kernel), padding=1, groups=groups)


@pytest.mark.parametrize("operand", [0, 2], ids=["input", "gradient"])
@pytest.mark.parametrize("split", [False, True], ids=["whole", "split-K"])
@pytest.mark.parametrize(
    ("kernel", "groups", "side", "first"),
    [
        ("patch_gradient", 1, 3, False),
        ("patch_gradient", 4, 2, True),
        ("banded_gradient", 8, 5, True),
        ("depthwise_gradient", 8, 3, False),
    ],
)
def test_weight_gradient(anywhere, kernel, groups, side, first, split, operand):
    samples, window = 9 if split else 1, {"padding": (side - 1) // 2, "groups": groups}
    x, w = operands(anywhere, first, (samples, 8, 7, 11), (8, 8 // groups, side, side))
    tensors = x, w, *operands(anywhere, first, exact_conv(x, w, **window).shape)
    tensors[operand][0, 1, -1, -1], tensors[operand][-1, 6, 3, 0] = math.nan, math.inf

    def force(plans):
        plan = next(
            each
            for each in plans
            if each.kernel == kernel and (each.config["splits"] > 1) == split and not each.config["chunks"]
        )
        return tw.force(kernel, **plan.config)

    check_weight_gradient(*tensors, unforced if anywhere.name == "host" else force, **window)


def test_a_weight_gradient_in_ragged_chunks(kernels, monkeypatch):
    monkeypatch.setattr(chunks, "WORKSPACE_BYTES", chunks.PARTS_BYTES + 6_000)
    x, w, gradient = operands(kernels, True, (1, 16, 23, 6), (8, 16, 3, 3), (1, 8, 23, 6))
    x[0, 3, -1, 2] = math.nan

    def force(plans):
        plan = next(each for each in plans if each.kernel == "im2col" and each.config["chunks"] > 1)
        assert chunks.Chunks.of(plan.problem.layer).is_ragged
        return tw.force("im2col", **plan.config)

    check_weight_gradient(x, w, gradient, force, padding=1)


@pytest.mark.parametrize(
    ("kernel", "config"), [("im2col", {}), ("gather", {"multicast": "filters", "shared_dimensions": 1})]
)
def test_skipped_rows_still_give_their_nans(kernels, monkeypatch, kernel, config):
    monkeypatch.setattr(taps, "LEAST_SKIPPED_PRODUCTS", 1)
    x, w = operands(kernels, False, (1, 16, 2, 19), (8, 16, 3, 2))
    w[1, 5, 0, 1], w[4, 0, 2, 0], w[7, 3, 1, 1] = math.inf, math.nan, math.inf

    def force(plans):
        plan = next(each for each in plans if each.kernel == kernel and config.items() <= each.config.items())
        assert plan.launches[-1].kernel.name == "tw_skipped_rows"
        return tw.force(kernel, **plan.config)

    check_forward(x, w, force, padding=(3, 1), dilation=(3, 1))


def test_a_recomputed_sum_gets_the_epilogue_once(kernels):
    x, w, residual = operands(kernels, False, (1, 16, 5, 9), (16, 1, 5, 5), (1, 16, 5, 9))
    x[0, 3, 2, 4], bias = math.nan, kernels.randn(16)
    exact = (
        0.5 * exact_conv(x.cpu(), w.cpu(), padding=2, groups=16) + bias.cpu().view(-1, 1, 1) + residual.cpu()
    ).relu()
    with tw.force("paired"):
        tw.conv2d(x, w, bias, padding=2, groups=16, alpha=0.5, residual=residual, activation="relu", out=residual)
    assert_same_values(residual, exact, 1e-3)


def test_a_tensor_full_of_nan_costs_one_term_for_each_output():
    def bytes_read(value):
        with Place("emulator") as place, tw.force("paired"):
            tw.conv2d(place.image(1, 16, 8, 16).fill_(value), place.image(16, 1, 7, 7), padding=3, groups=16)
            return place.run.launches[-1].bytes["global read"]

    assert bytes_read(math.nan) - bytes_read(1.0) == 16 * 8 * 16 * 2 * torch.float16.itemsize

"""The portable loop on a channels-last copy of a channels-first input."""

import random

import pytest
import torch
import torch.nn.functional as F
from fusion import assert_statistics_of
from nonfinite import assert_same_values, plant
from support import (
    assert_close,
    channels_first,
    convolution,
    exact_conv,
    exact_transposed,
    guarded_allocations,
)

import tilewright as tw
from tilewright.cli import problems
from tilewright.kernels.proposers import copied
from tilewright.targets import named_chip

FILTERS = 168

# The layer's sizes, its window, and the plan's settings.
LAYERS = {
    "planes of an odd size": ((3, 8, 3, 5, FILTERS - 1, 3, 3), {"padding": 1}, {"chunks": 3}),
    "a split sum": ((2, 176, 9, FILTERS, 3), {"padding": 1, "padding_mode": "circular"}, {"chunks": 2, "splits": 2}),
    "a volume": ((1, 8, 3, 4, 5, FILTERS, 2, 1, 3), {"stride": (1, 2, 1)}, {"chunks": 1}),
}


@pytest.fixture
def in_chunks(monkeypatch):
    """Forces so many chunks on a layer that would fit the workspace whole."""

    def force(chunks, splits=1):
        monkeypatch.setattr(copied, "_chunk_count", lambda _: chunks)
        return tw.force("portable", chunks=chunks, splits=splits)

    return force


def launched(plan):
    return [launch.kernel.name.removeprefix("tw_") for launch in plan.launches]


@pytest.mark.parametrize("name", LAYERS)
def test_values(kernels, name, in_chunks):
    sizes, window, settings = LAYERS[name]
    x, w, bias = channels_first(*kernels.layer(*sizes))
    x = plant(x, random.Random(0))
    with in_chunks(**settings), guarded_allocations():
        y = convolution(w)(x, w, bias, **window)
    assert_same_values(y, exact_conv(x.cpu(), w.cpu(), bias.cpu(), **window), 1e-3, name)


def test_each_chunk_has_its_own_residual_and_preactivation(kernels, in_chunks):
    x, w, _ = channels_first(*kernels.layer(4, 8, 3, 5, FILTERS, 1, 3))
    residual = kernels.image(4, FILTERS, 3, 3)
    with in_chunks(2), guarded_allocations():
        y, before = tw.conv2d(x, w, residual=residual, activation="relu", preactivation=True)
    assert_close(before, exact_conv(x, w) + residual)
    assert torch.equal(y, F.relu(before))


def test_the_phases_of_a_transposed_layer(kernels, in_chunks):
    x, w = kernels.randn(2, 8, 3, 3), kernels.randn(8, FILTERS, 3, 2)
    with in_chunks(2), guarded_allocations():
        assert_close(tw.conv_transpose2d(x, w, stride=2), exact_transposed(x, w, stride=2))


def test_statistics(kernels):
    x, w, _ = channels_first(*kernels.layer(2, 8, 4, 5, FILTERS, 1, 3))
    with tw.force("portable", chunks=1):
        y, *moments = tw.conv2d(x, w, statistics="channel")
    assert_statistics_of(y, "channel", *moments)


@pytest.mark.parametrize(("samples", "counts"), [(2, {0, 1}), (8, {0, 4}), (7, {0, 7}), (17, {0})])
def test_equal_chunks_keep_to_the_workspace_and_pack_the_filters_once(samples, counts):
    (case,) = problems.read([f"conv2d n={samples} c=2048 k=256 size=65 taps=3 padding=1 layout=channels-first"])
    (plans,) = case.plans(named_chip("a100"))
    assert {plan.config.get("chunks", 0) for plan in plans} == counts
    assert all(sum(each.bytes for each in plan.workspace) <= (64 << 20) + case.problem.weight.bytes for plan in plans)
    most = max(plans, key=lambda plan: (plan.config.get("chunks", 0), -plan.config["splits"]))
    assert launched(most) == ["repack", *(["to_channels_last", "portable"] * max(counts) or ["portable"])]

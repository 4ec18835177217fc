"""A convolution's statistics: from its epilogue, or from a pass after it."""

import pytest
import torch
import torch.nn.functional as F
from fusion import assert_statistics_of, check_fused
from norms import norm_sums_call
from support import Place, by_kind, channels_first

import tilewright as tw
from tilewright.planning.reuse import sum_order


def launched(plan):
    return [each.kernel.name.removeprefix("tw_") for each in plan.launches]


@pytest.mark.parametrize(
    ("kernel", "statistics", "size", "filters"),
    [
        ("halo", "sample", (19, 21), 72),
        ("halo", "channel", (11, 20), 24),
        ("im2col", "channel", (13, 23), 136),
        ("im2col", "sample", (16, 16), 64),
        ("portable", "channel", (9, 10), 40),
    ],
)
def test_from_the_epilogue(kernels, kernel, statistics, size, filters, sample):
    """The emulator's chip is so small that its blocks take several tiles. A GPU needs more samples for that."""
    x, w, _ = kernels.layer(2 if kernels.run else 150, 8, *size, filters, 1, 3)
    with tw.force(kernel):
        plans = tw.explain(tw.conv2d, x, w, padding=(0, 1), statistics=statistics)
    kinds = by_kind(plan for plan in plans if plan.main.problem.epilogue.moments)
    for index, (plan, *_) in enumerate(sample(kinds[:: len(kinds) // 6 + 1], 1)):
        assert launched(plan) == [kernel, "merge_moments"]
        with tw.force(kernel, **plan.config):
            residual = "whole" if (index + len(statistics)) % 2 else None
            check_fused(kernels, x, w, padding=(0, 1), bias=True, residual=residual, statistics=statistics)


@pytest.mark.parametrize(
    ("sizes", "keywords", "force"),
    [
        ((2, 8, 5, 6, 16, 3, 3), {"first": True}, {"kernel": "gather"}),
        ((3, 16, 3, 5, 8, 1, 1), {}, {"kernel": "im2col"}),
        ((2, 128, 4, 4, 8, 2, 2), {}, {"kernel": "halo", "splits": 2}),
        ((2, 8, 6, 6, 8, 3, 3), {"groups": 8}, {"kernel": "depthwise"}),
    ],
)
def test_from_a_pass(kernels, sizes, keywords, force):
    x, w, _ = kernels.layer(*sizes)
    x, w = channels_first(x, w) if "first" in keywords else (x, w[:, : 1 if keywords else None])
    window = {"groups": keywords.get("groups", 1), "statistics": "sample"}
    with tw.force(**force):
        assert launched(tw.explain(tw.conv2d, x, w, **window)[0])[-2:] == ["norm_moments", "merge_moments"]
        check_fused(kernels, x, w, activation="silu", **window)


@pytest.mark.parametrize(("dtype", "kernel"), [(torch.float32, "portable"), (torch.float16, "halo")])
def test_a_mean_far_above_the_spread(kernels, dtype, kernel):
    x, w, bias = kernels.layer(1, 8, 20, 18, 64, 3, 3, dtype=dtype)
    with tw.force(kernel):
        y, mean, variance = tw.conv2d(x, w, bias + 3000, statistics="channel", precision="ieee")
    assert_statistics_of(y, "channel", mean, variance)
    assert (mean / variance.sqrt()).median() > 2000


@pytest.mark.parametrize("statistics", ["channel", "sample"])
def test_with_out(kernels, statistics):
    x, w, bias = kernels.layer(2, 8, 5, 6, 8, 1, 1)
    expected = tw.conv2d(x, w, bias, residual=x, statistics=statistics)[0]
    out = x.clone()
    y, mean, variance = tw.conv2d(x, w, bias, residual=out, out=out, statistics=statistics)
    assert y is out
    assert torch.equal(out, expected)
    assert_statistics_of(out, statistics, mean, variance)
    with pytest.raises(ValueError, match="out overlaps input"):
        tw.conv2d(x, w, bias, out=x, statistics=statistics)


def test_no_other_tiles_stand_in_for_a_plan_with_statistics():
    """They would give the same output, but cut up the statistics' sums otherwise."""
    x, w, _ = Place("host").layer(2, 64, 20, 20, 64, 3, 3)
    for statistics, are_distinct in ((None, False), ("channel", True)):
        plans = tw.explain(tw.conv2d, x, w, statistics=statistics)
        assert (len({sum_order(plan) for plan in plans}) == len(plans)) == are_distinct


@pytest.mark.parametrize(
    ("kernel", "size", "taps", "groups", "across_samples"),
    [
        ("halo", (11, 13), 3, 9, False),
        ("im2col", (9, 11), 1, 72, True),
        ("im2col", (8, 8), 3, 8, False),
        ("portable", (5, 6), 1, 72, True),
    ],
)
def test_a_norms_backward_sums_from_an_input_gradient(anywhere, kernel, size, taps, groups, across_samples, sample):
    x, w, _ = anywhere.layer(150 if anywhere.name == "gpu" else 2, 72, *size, 16, taps, taps)
    plans, check = norm_sums_call(x + 3, w, anywhere.image(len(x), 16, *size), groups, across_samples)
    kinds = by_kind(each for each in plans if each.kernel == kernel and each.main.problem.epilogue.norm)
    assert bool(kinds) == (kernel != "portable")
    for config in [plan.config for plan, *_ in sample(kinds[:: len(kinds) // 6 + 1], 1)] or [{}]:
        with tw.force(kernel, **config):
            check()


def loss(results):
    return sum((each.float() + index).sin().sum() for index, each in enumerate(results))


def with_pytorch(x, w, statistics):
    y = F.conv2d(x, w).relu()
    return y, *torch.var_mean(y, (0, 2, 3) if statistics == "channel" else (2, 3), correction=0)[::-1]


def gradient(function, x, w):
    return torch.autograd.grad(loss(function(x, w := w.clone().requires_grad_())), w, create_graph=True)[0], w


USES = {
    "gradient": lambda function, x, w: gradient(function, x, w)[0],
    "second derivatives": lambda function, x, w: torch.autograd.grad(
        (pair := gradient(function, x, w))[0].sum(), pair[1]
    )[0],
    "jvp": lambda function, x, w: torch.func.jvp(function, (x, w), (x.cos(), w))[1],
    "torch.compile": lambda function, x, w: torch.compile(function, backend="aot_eager", fullgraph=True)(x, w),
}


@pytest.mark.parametrize("statistics", ["channel", "sample"])
@pytest.mark.parametrize("use", USES)
def test_with_the_rest_of_pytorch(use, statistics):
    x, w, _ = Place("host").layer(2, 3, 5, 4, 4, 2, 2, dtype=torch.float32)
    ours = USES[use](lambda x, w: tw.conv2d(x, w, activation="relu", statistics=statistics), x, w)
    torch.testing.assert_close(ours, USES[use](lambda x, w: with_pytorch(x, w, statistics), x, w), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"statistics": True}, "statistics must be one of"),
        ({"out_dtype": torch.int8}, "an output with statistics must be"),
        ({"out_layout": "NC4HW4"}, "no blocks of channels"),
        ({"out": torch.empty(1, 4, 4, 9)[..., :4]}, "evenly spaced pixels"),
        ({"input": torch.ones(0, 4, 4, 4)}, "has no statistics"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tw.conv2d(
            **{"input": torch.ones(1, 4, 4, 4), "weight": torch.ones(4, 4, 1, 1), "statistics": "sample"} | changes
        )

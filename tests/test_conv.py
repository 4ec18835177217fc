"""Convolution's values, on the host path, in the emulator and on the GPU. The emulator also finds no fault."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import among_nans, check_conv, one_of_each_kind

import tilewright as tw

CHANNELS_LAST = [0, 2, 3, 1]

# (N, C, H, W, K, R, S), window
LAYERS = {
    "3x3": ((2, 128, 19, 21, 72, 3, 3), {"padding": 1}),
    "1x1": ((3, 72, 5, 7, 136, 1, 1), {}),
    "1x1 strided": ((2, 64, 9, 9, 16, 1, 1), {"stride": 2}),
    "1x1 padded": ((2, 16, 4, 5, 8, 1, 1), {"padding": (2, 1)}),
    "1x1 whose stride and padding cancel": ((2, 16, 3, 3, 8, 1, 1), {"padding": 1, "stride": 2}),
    "7x7 stem": ((1, 8, 30, 30, 64, 7, 7), {"stride": 2, "padding": 3}),
    "uneven": ((2, 24, 17, 12, 40, 2, 5), {"stride": (3, 1), "padding": (0, 4), "dilation": (4, 2)}),
    "widest stride": ((1, 8, 33, 26, 8, 3, 2), {"stride": 8}),
    "one pixel": ((5, 32, 3, 3, 24, 3, 3), {}),
    "one column": ((2, 16, 40, 1, 16, 5, 1), {"padding": (2, 0)}),
    "atrous": ((2, 16, 29, 29, 16, 3, 3), {"padding": 12, "dilation": 12}),
    "tiles of only padding": ((1, 8, 2, 40, 8, 3, 3), {"padding": (14, 0)}),
    "farthest corners": ((1, 8, 3, 260, 8, 1, 3), {"padding": (0, 126), "dilation": 127, "stride": 2}),
    "padding beyond im2col": ((1, 8, 2, 3, 8, 1, 2), {"padding": (0, 130)}),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_layers(anywhere, name, dtype):
    shape, window = LAYERS[name]
    y = check_conv(*anywhere.layer(*shape, dtype), **window)
    assert y.is_contiguous(memory_format=torch.channels_last)


# Ragged everywhere, with odd tile counts and more tiles than the emulated chip has blocks.
@pytest.mark.parametrize(
    ("kernel", "shape"),
    [
        ("im2col", (2, 72, 13, 11, 264, 2, 1)),
        ("halo", (1, 72, 15, 17, 136, 1, 2)),
        ("halo", (3, 24, 11, 9, 56, 3, 3)),
    ],
    ids=str,
)
def test_every_kind_of_config(kernels, kernel, shape):
    x, w, bias = kernels.layer(*shape)
    with tw.force(kernel):
        plans = one_of_each_kind(tw.explain(tw.conv2d, x, w, bias, padding=1))
    assert len(plans) > 2
    for plan in plans:
        with tw.force(plan.kernel, **plan.config):
            check_conv(x, w, bias, padding=1)


@st.composite
def problems(draw):
    def pair(least, most):
        return draw(st.tuples(st.integers(least, most), st.integers(least, most)))

    size, taps, padding, dilation = pair(1, 14), pair(1, 4), pair(0, 4), pair(1, 3)
    assume(all((t - 1) * d < s + 2 * p for s, t, p, d in zip(size, taps, padding, dilation, strict=True)))
    window = {"stride": pair(1, 3) if draw(st.booleans()) else 1, "padding": padding, "dilation": dilation}
    c, k = (8 * draw(st.integers(1, 18)) for _ in range(2))
    return (draw(st.integers(1, 3)), c, *size, k, *taps), window


@settings(max_examples=30)
@given(problems(), st.sampled_from([torch.float16, torch.bfloat16]), st.integers(0, 1000), st.booleans())
def test_views_inside_nans(anywhere, problem, dtype, choice, packed):
    shape, window = problem
    x, w, bias = anywhere.layer(*shape, dtype)
    x = among_nans(x, CHANNELS_LAST, (1, 8, 2, 1))
    w = among_nans(w, CHANNELS_LAST, (1, 8, 1, 1)) if packed else among_nans(w, [1, 0, 2, 3], (1, 1, 0, 1))
    bias = among_nans(bias[:, None], [0, 1], (1, 1))[:, 0]
    plans = tw.explain(tw.conv2d, x, w, bias, **window)
    plan = plans[choice % len(plans)]
    with tw.force(plan.kernel, **plan.config):
        check_conv(x, w, bias, **window)


def test_filters_in_the_default_layout_are_repacked(kernels):
    x, w, _ = kernels.layer(1, 136, 6, 6, 16, 5, 3)
    check_conv(x, w.contiguous())
    if kernels.run:
        assert kernels.run.launches[0].kernel == "tw_repack"


def test_broadcast_operands(anywhere):
    x, w, bias = anywhere.layer(3, 16, 6, 5, 8, 3, 3)
    check_conv(x[:1, :, :, :1].expand_as(x), w, bias[:1].expand_as(bias), padding=1)
    check_conv(x, w[:1].expand_as(w), padding=1)


def test_size_one_dimensions_may_have_any_stride(anywhere):
    x, w, _ = anywhere.layer(1, 16, 1, 9, 8, 1, 3)
    check_conv(x.as_strided(x.shape, (3, 1, 5, 16)), w)


def test_bias_may_be_fp32(anywhere):
    x, w, bias = anywhere.layer(1, 8, 4, 4, 8, 1, 1)
    check_conv(x, w, bias.float() + 1e-4)


@pytest.mark.parametrize(("n", "k"), [(0, 8), (2, 0)])
def test_empty_output(anywhere, n, k):
    assert tw.conv2d(*anywhere.layer(n, 8, 5, 5, k, 3, 3)).shape == (n, k, 3, 3)
    assert not anywhere.run or not anywhere.run.launches


@pytest.mark.parametrize("kernel", ["im2col", "halo"])
def test_a_nan_reaches_only_the_outputs_that_read_it(kernels, kernel):
    x, w, _ = kernels.layer(2, 8, 9, 9, 8, 3, 3)
    x[1, 3, 0, 8] = math.nan
    with tw.force(kernel):
        y = tw.conv2d(x, w, padding=1)
    expected = torch.zeros_like(y, dtype=torch.bool)
    expected[1, :, :2, 7:] = True
    assert torch.equal(y.isnan(), expected)


@pytest.mark.parametrize("kernel", ["im2col", "halo"])
def test_sums_are_promoted_past_16384_terms(kernels, kernel):
    x, w, bias = kernels.layer(1, 1864, 4, 4, 8, 3, 3)
    with tw.force(kernel):
        assert "totals" in tw.explain(tw.conv2d, x, w)[0].source
        check_conv(x.abs(), w.abs(), bias)


def test_taps_that_see_only_padding_are_skipped():
    x, w = torch.ones(1, 24, 32, 8).half().permute(0, 3, 1, 2), torch.ones(8, 8, 3, 1).half()
    with tw.emulate("sm90") as run, tw.force("im2col", pixels=64, multicast="none"):
        y = tw.conv2d(x, w, padding=(12, 0), dilation=12)
    assert (y == 2 * 8).all()
    warps, tiles, live_taps = 4, 12, 2
    assert run.instructions["wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16"] == warps * tiles * live_taps


def test_the_same_call_gives_the_same_bits(anywhere):
    operands = anywhere.layer(1, 72, 9, 9, 24, 3, 3)
    assert torch.equal(tw.conv2d(*operands), tw.conv2d(*operands))


def test_no_call_remembers_values(anywhere):
    x, w, bias = anywhere.layer(1, 16, 5, 5, 8, 3, 3)
    w = w.contiguous()
    check_conv(x, w, bias)
    w *= -2
    check_conv(x, w, bias)
    check_conv(*anywhere.layer(1, 16, 5, 5, 8, 3, 3))


@given(st.data())
def test_the_output_has_the_memory_format_that_pytorch_gives(data):
    def draw_tensor(*shape):
        return among_nans(torch.ones(shape), data.draw(st.permutations(range(4))), (0, 0, 0, 0))

    n, c, k, h, w = (data.draw(st.integers(1, 3)) for _ in range(5))
    x, weight = draw_tensor(n, c, h, w), draw_tensor(k, c, data.draw(st.integers(1, 2)), 1)
    formats = [torch._prims_common.suggest_memory_format(tensor) for tensor in (x, weight)]
    expected = torch.channels_last if torch.channels_last in formats else torch.contiguous_format
    y = tw.conv2d(x, weight, padding=1)
    assert y.stride() == torch.empty_like(F.conv2d(x, weight, padding=1), memory_format=expected).stride()

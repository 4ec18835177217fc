"""Upsampling and `pixel_unshuffle` before a layer, and `pixel_shuffle` after it."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from nonfinite import assert_same_values, plant
from support import Place, assert_close, channels_first, convolution, exact_conv, guarded_allocations, one_plan

import tilewright as tw


def enlarged(x, factors):
    return F.interpolate(x.double(), scale_factor=factors)


@pytest.mark.parametrize(
    ("sizes", "factors", "window"),
    [
        ((2, 8, 4, 5, 16, 3, 3), 2, {"padding": 1}),
        ((1, 4, 9, 6, 5), 3, {"padding": ((4, 0),), "groups": 2}),
        ((1, 8, 2, 3, 3, 8, 3, 3, 1), (1, 2, 2), {"padding": (1, 1, 0)}),
    ],
)
def test_upsample(anywhere, sizes, factors, window):
    x, w, bias = anywhere.layer(*sizes)
    w = w[:, : x.shape[1] // window.get("groups", 1)]
    y = convolution(w)(x, w, bias, upsample=factors, activation="relu", **window)
    assert_close(y, exact_conv(enlarged(x, factors), w, bias, **window).relu())


# The layer's sizes, the factors, the window, and whether it is channels-first.
UPSAMPLED = {
    "four phases": ((1, 8, 3, 4, 8, 3, 3), 2, {"padding": 1}, False),
    "interleaved": ((1, 8, 3, 4, 8, 3, 3), 2, {"padding": 1}, True),
    "stacked": ((1, 8, 2, 3, 8, 3, 3), (4, 2), {"padding": (1, 2)}, False),
    "stacked, channels-first": ((1, 3, 3, 2, 4, 2, 3), (3, 1), {"padding": 1}, True),
    "products": ((2, 8, 5, 8, 2), 4, {}, False),
    "depthwise": ((1, 8, 3, 4, 8, 3, 3), 2, {"padding": 1, "groups": 8}, False),
    "groups": ((1, 16, 3, 4, 16, 3, 2), (2, 3), {"padding": ((2, 0), (0, 1)), "groups": 2}, True),
    "wide": ((1, 136, 2, 2, 8, 3, 3), 2, {"padding": 1}, False),
    "a volume": ((1, 8, 2, 2, 2, 8, 3, 1, 3), (2, 1, 2), {"padding": (1, 0, 1)}, False),
}


@pytest.mark.parametrize("case", UPSAMPLED)
def test_upsampling_keeps_each_inf_and_nan(anywhere, sample, case):
    sizes, factors, window, first = UPSAMPLED[case]
    for seed in sample(range(8), 1):
        x, w, _ = anywhere.layer(*sizes)
        x, w = (channels_first if first else lambda *both: both)(x, w[:, : x.shape[1] // window.get("groups", 1)])
        plant((x, w)[seed % 2], random.Random(seed), count=2)
        plan = one_plan(tw.explain(convolution(w), x, w, upsample=factors, **window), seed)
        with tw.force(plan.kernel):
            y = convolution(w)(x, w, upsample=factors, **window)
        assert_same_values(y, exact_conv(enlarged(x.cpu(), factors), w.cpu(), **window), 1e-3, (seed, plan.kernel))


def test_summed_taps_may_overflow(anywhere):
    x, w = anywhere.image(1, 8, 3, 3, scale=1e-3), anywhere.randn(8, 8, 3, 3).sign() * 4e4
    assert_close(tw.conv2d(x, w, padding=1, upsample=2), exact_conv(enlarged(x, 2), w, padding=1))


def test_upsamplings_gradients_keep_each_inf_and_nan():
    x, w, _ = Place("host").layer(1, 4, 3, 3, 4, 3, 3, dtype=torch.float32)
    tensors, gradient = [x.requires_grad_(), w.requires_grad_()], torch.ones(1, 4, 6, 6)
    gradient[0, 0, 2, 2] = torch.inf
    results = tw.conv2d(x, w, padding=1, upsample=2), PEERS["upsample"](x.double(), w.double()).float()
    found, exact = (torch.autograd.grad(each, tensors, gradient) for each in results)
    torch.testing.assert_close(found, exact, equal_nan=True)


@pytest.mark.parametrize(("factor", "channels", "first"), [(2, 32, False), (3, 1, True), (2, 3, False)])
def test_shuffle(anywhere, factor, channels, first):
    x, w, bias = anywhere.layer(2, 8, 4, 5, channels * factor**2, 3, 3)
    residual = anywhere.image(2, channels, 4 * factor, 5 * factor)
    with guarded_allocations():
        y = tw.conv2d(*(channels_first(x, w) if first else (x, w)), bias, padding=1, shuffle=factor, residual=residual)
    assert_close(y, F.pixel_shuffle(exact_conv(x, w, bias, padding=1), factor) + residual)
    assert y.is_contiguous(memory_format=torch.channels_last)


def test_unshuffle(anywhere):
    x, (_, w, bias) = anywhere.randn(2, 3, 8, 12), anywhere.layer(1, 12, 1, 1, 8, 3, 2)
    y = tw.conv2d(x, w, bias, (1, 2), 1, unshuffle=2)
    assert_close(y, exact_conv(F.pixel_unshuffle(x, 2), w, bias, padding=1, stride=(1, 2)))


def test_numpy_arrays():
    x, w = np.arange(2, dtype=np.float16).reshape(1, 2), np.ones((1, 1, 3), np.float16)
    assert tw.conv1d(x, w, padding="same", upsample=2).tolist() == [[0, 1, 2, 2]]


PEERS = {
    "upsample": lambda x, w: F.conv2d(F.interpolate(x, scale_factor=2), w, padding=1),
    "unshuffle": lambda x, w: F.conv2d(F.pixel_unshuffle(x, 2), w, padding=1),
    "shuffle": lambda x, w: F.pixel_shuffle(F.conv2d(x, w, padding=1), 2),
}


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("keyword", PEERS)
def test_gradients(keyword, is_compiled):
    x, w, _ = Place("host").layer(2, 4, 4, 6, 8, 3, 3, dtype=torch.float32)
    tensors = [each.detach().requires_grad_() for each in (x[:, : 1 if keyword == "unshuffle" else 4], w)]

    def ours(x, w):
        return tw.conv2d(x, w, padding=1, **{keyword: 2})

    ours = torch.compile(ours, backend="aot_eager", fullgraph=True) if is_compiled else ours
    found, exact = (torch.autograd.grad(each(*tensors).sin().sum(), tensors) for each in (ours, PEERS[keyword]))
    torch.testing.assert_close(found, exact, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"upsample": 0}, "upsample must be"),
        ({"upsample": 2, "stride": 2}, "upsample needs a stride of 1"),
        ({"upsample": 2, "padding": 1}, "narrower than the filter"),
        ({"upsample": 2, "statistics": "sample"}, "upsample takes no prologue, statistics"),
        ({"upsample": 2, "padding_mode": "reflect"}, "only zeros"),
        ({"upsample": 2, "unshuffle": 2}, "not both"),
        ({"unshuffle": 3}, "must divide the image's sides"),
        ({"shuffle": 3}, "a multiple of 9 filters"),
        ({"shuffle": 2, "out": torch.empty(2, 2, 8, 8)}, "with shuffle must be channels-last"),
        ({"shuffle": 2, "activation": "rms_norm"}, "shuffle takes neither"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tw.conv2d(torch.ones(2, 4, 4, 4), torch.ones(8, 4, 1, 1), **changes)

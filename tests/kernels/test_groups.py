"""Grouped and depthwise convolution, through each kernel that takes it."""

import math

import pytest
import torch
from fusion import check_fused, pitched
from support import Place, assert_close, by_kind, channels_first, convolution, exact_conv

import tilewright as tw
from tilewright.kernels.direct.banded import Geometry
from tilewright.tiles.core.spec import spec_of

FUSED = {"bias": True, "alpha": "array", "residual": "whole", "activation": "silu"}


def grouped(place, n, groups, channels, filters, size, taps, first=False, dtype=torch.float16):
    x = place.image(n, groups * channels, *size, dtype=dtype)
    w = place.image(groups * filters, channels, *taps, dtype=dtype, scale=(channels * math.prod(taps)) ** -0.5)
    return channels_first(x, w) if first else (x, w)


def best(kernel, **settings):
    return lambda plans: tw.force(kernel, **settings)


@pytest.mark.parametrize("first", [False, True], ids=["channels-last", "channels-first"])
@pytest.mark.parametrize(
    ("kernel", "sizes", "window"),
    [
        ("depthwise", (2, 24, 1, 1, (9, 16), (3, 3)), {"padding": 1}),
        ("depthwise", (1, 10, 1, 1, (11, 12), (5, 5)), {"padding": 2, "stride": 2}),
        (
            "depthwise",
            (1, 5, 1, 3, (9, 11), (2, 3)),
            {"padding": ((2, 0), (1, 3)), "dilation": (2, 3), "stride": (1, 2)},
        ),
        ("depthwise", (1, 8, 1, 1, (9, 17), (1, 2)), {"stride": (2, 5)}),
        ("depthwise", (1, 8, 1, 1, (6, 7), (11, 9)), {"padding": 5, "padding_mode": "reflect"}),
        ("depthwise", (2, 6, 1, 1, (72,), (4,)), {"padding": ((3, 0),)}),
        ("depthwise", (1, 8, 1, 2, (3, 4, 5), (3, 2, 3)), {"padding": 1, "padding_mode": "circular"}),
        ("banded", (3, 5, 1, 1, (14, 14), (13, 13)), {"padding": 6}),
        ("banded", (1, 4, 1, 1, (5, 72), (5, 51)), {"padding": (2, 25)}),
        ("banded", (1, 2, 1, 2, (20, 6), (51, 5)), {"padding": (25, 2), "padding_mode": "replicate"}),
        ("banded", (1, 4, 1, 1, (9, 12), (5, 5)), {"padding": 4, "dilation": 2}),
        ("paired", (2, 24, 1, 1, (9, 14), (7, 7)), {"padding": 3}),
        ("paired", (1, 5, 1, 2, (11, 60), (4, 5)), {"padding": 2, "stride": (2, 1), "padding_mode": "reflect"}),
        ("paired", (1, 16, 1, 1, (12, 21), (5, 6)), {"padding": 4, "stride": (1, 2), "dilation": (2, 1)}),
        ("narrow", (1, 12, 4, 4, (5, 18), (3, 3)), {"padding": 1}),
        ("narrow", (2, 5, 24, 24, (7, 8), (3, 3)), {"padding": 1, "stride": 2}),
        ("narrow", (1, 16, 2, 1, (5, 6), (2, 3)), {"dilation": 2, "padding": 1, "padding_mode": "reflect"}),
        ("portable", (2, 3, 5, 7, (5, 6), (3, 2)), {"padding": 1}),
        ("portable", (1, 2, 40, 24, (3, 4, 5), (2, 2, 2)), {}),
        ("gather", (2, 32, 4, 4, (5, 6), (3, 3)), {"padding": 1}),
        ("gather", (1, 3, 20, 70, (19,), (3,)), {"stride": 2}),
        ("im2col", (2, 3, 24, 40, (4, 8), (1, 1)), {}),
    ],
)
def test_each_kernel(anywhere, kernel, sizes, window, first):
    x, w = grouped(anywhere, *sizes, first)
    x = x.contiguous(memory_format=torch.channels_last) if kernel == "paired" else x
    check_fused(anywhere, x, w, groups=sizes[1], force=best(kernel), **FUSED, **window)


@pytest.mark.parametrize(
    ("kernel", "sizes", "settings"),
    [
        ("halo", (3, 32, 4, 4, (9, 9), (3, 3)), {"packed_groups": 16, "on_rows": "filters", "resident": True}),
        ("halo", (1, 3, 24, 24, (9, 9), (3, 3)), {"packed_groups": 1}),
        ("im2col", (1, 2, 72, 128, (5, 5), (2, 2)), {"on_rows": "filters", "multicast": "filters"}),
        ("im2col", (1, 2, 128, 24, (3, 3), (2, 2)), {"splits": 2}),
    ],
)
def test_groups_by_tma(kernels, kernel, sizes, settings):
    check_fused(kernels, *grouped(kernels, *sizes), groups=sizes[1], force=best(kernel, **settings), **FUSED)


@pytest.mark.parametrize(("groups", "channels", "filters"), [(7, 4, 4), (5, 8, 2), (11, 2, 2), (3, 4, 8)])
def test_narrow_groups_merge_with_no_repacking(kernels, groups, channels, filters):
    x, w = grouped(kernels, 1, groups, channels, filters, (4, 5), (2, 3))
    check_fused(kernels, x, pitched(w), groups=groups, force=best("narrow", packed_groups=1), **FUSED)
    assert not kernels.run or len(kernels.run.launches) == 1


@pytest.mark.parametrize("first", [False, True], ids=["channels-last", "channels-first"])
def test_every_kind_of_depthwise_tile(kernels, first):
    x, w = grouped(kernels, 1, 16, 1, 1, (7, 12), (3, 3), first)
    with tw.force("depthwise"):
        kinds = by_kind(tw.explain(tw.conv2d, x, w, padding=1, groups=16))
    assert len(kinds) > 7
    for plan, *_ in kinds:
        check_fused(kernels, x, w, groups=16, padding=1, force=best("depthwise", **plan.config))


@pytest.mark.parametrize(
    ("kernel", "channels", "taps"),
    [("depthwise", 1, 3), ("banded", 1, 5), ("paired", 1, 5), ("narrow", 8, 3), ("portable", 3, 2), ("gather", 3, 2)],
)
@pytest.mark.parametrize(
    "changes",
    [
        {"in_layout": "NC4HW4", "out_layout": "NC8HW8"},
        {"out": True, "arrange": lambda tensor: pitched(*channels_first(tensor)), "out_dtype": torch.int8},
        {"residual": "in place", "arrange": pitched},
    ],
    ids=["blocks", "crosswise", "in place"],
)
def test_layouts_and_ways_out(kernels, kernel, channels, taps, changes):
    x, w = grouped(kernels, 1, 6, channels, channels, (5, 7), (taps, taps))
    check_fused(kernels, x, w, groups=6, padding=1, force=best(kernel), **FUSED | changes)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int8, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("first", [False, True], ids=["channels-last", "channels-first"])
def test_depthwise_in_every_type(anywhere, dtype, first):
    x, w = grouped(anywhere, 1, 16, 1, 1, (5, 16), (3, 3), first, dtype)
    check_fused(anywhere, x, w, groups=16, padding=1, bias=True, force=best("depthwise"))


@pytest.mark.parametrize(("kernel", "channels", "taps"), [("depthwise", 1, 3), ("paired", 1, 5), ("narrow", 8, 3)])
@pytest.mark.parametrize("arrange", [pitched, lambda tensor: channels_first(tensor)[0]], ids=["along", "crosswise"])
def test_blocks_that_take_several_samples(kernels, kernel, channels, taps, arrange):
    x, w = grouped(kernels, 7, 16 // channels, channels, channels, (4, 7), (taps, taps))
    changes = {"out": True, "arrange": arrange, "force": best(kernel, samples=4)}
    check_fused(kernels, x, w, groups=16 // channels, padding=1, **FUSED | changes)


@pytest.mark.parametrize(("taps", "held"), [((5, 5), True), ((31, 31), False)])
@pytest.mark.parametrize("first", [False, True], ids=["channels-last", "channels-first"])
def test_banded_matrices_are_held_through_the_samples_if_they_fit(kernels, taps, held, first):
    x, w = grouped(kernels, 7, 4, 1, 1, (6, 30), taps, first)

    def force(plans):
        plan = next(each for each in plans if (each.kernel, each.config.get("samples")) == ("banded", 4))
        assert bool(Geometry(spec_of(plan.main.problem), plan.main.settings, plan.chip).held_words) == held
        return tw.force("banded", **plan.config)

    check_fused(kernels, x, w, groups=4, padding=taps[0] // 2, force=force, **FUSED)


@pytest.mark.parametrize("target", ["sm75", "sm86"])
@pytest.mark.parametrize(
    ("kernel", "channels", "taps"), [("depthwise", 1, 3), ("banded", 1, 7), ("paired", 1, 7), ("narrow", 4, 3)]
)
def test_older_chips(target, kernel, channels, taps):
    with Place(target) as place:
        x, w = grouped(place, 1, 8, channels, channels, (6, 9), (taps, taps))
        check_fused(place, x, w, groups=8, padding=taps // 2, force=best(kernel))


@pytest.mark.parametrize(("first", "columns"), [(False, 7), (True, 8), (True, 3)])
def test_fp16_sums(kernels, first, columns):
    x, w = (each.abs() for each in grouped(kernels, 1, 8, 1, 1, (9, 16), (7, 7), first))
    with tw.force("depthwise", thread_columns=columns):
        y, exact = tw.conv2d(x, w, groups=8, accumulate="fp16"), exact_conv(x, w, groups=8)
        assert not torch.equal(y, tw.conv2d(x, w, groups=8))
    assert (y - exact).norm() < 2e-3 * exact.norm()
    if kernels.run:
        assert kernels.run.instructions["fma.rn.f16x2"]
        assert bool(kernels.run.instructions["fma.rn.f16"]) == (first and columns == 3)


@pytest.mark.parametrize(
    ("kernel", "channels", "taps"),
    [("depthwise", 1, 5), ("banded", 1, 5), ("paired", 1, 5), ("narrow", 4, 3), ("halo", 4, 3), ("gather", 4, 3)],
)
def test_a_nan_stays_in_its_sample(kernels, kernel, channels, taps):
    x, w = grouped(kernels, 3, 8, channels, channels, (5, 6), (taps, taps))
    x[1] = math.nan
    with tw.force(kernel):
        y = tw.conv2d(x, w, padding=2, groups=8)
    assert_close(y[::2], exact_conv(x[::2], w, padding=2, groups=8))


def test_a_small_layer_with_large_filters_keeps_its_own_kernels():
    x, w = grouped(Place("host"), 1, 8, 1, 1, (14, 14), (31, 31))
    assert {plan.kernel for plan in tw.explain(tw.conv2d, x, w, padding=15, groups=8)} == {"banded", "depthwise"}


def test_packed_groups_padded_past_a_step_s_chunks():
    with Place("sm75") as place:
        x, w = grouped(place, 1, 3, 9, 1, (20,), (3,), dtype=torch.bfloat16)
        check_fused(place, x, w, groups=3, force=best("portable", packed_groups=3))


def test_what_no_direct_kernel_takes_still_runs(anywhere):
    for size, taps, window in (((300,), (200,), {}), ((9,), (2,), {"dilation": 2**20, "padding": ((2**20, 0),)})):
        x, w = grouped(anywhere, 1, 2, 1, 1, size, taps)
        assert_close(convolution(w)(x, w, groups=2, **window), exact_conv(x, w, groups=2, **window))
    x, w = anywhere.randn(0, 6, 4), anywhere.randn(6, 2, 1)
    assert tw.conv1d(x, w, groups=3).shape == (0, 6, 4)

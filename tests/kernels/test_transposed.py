"""Transposed convolution, and the phases that it is cut into."""

import random

import pytest
import torch
import torch.nn.functional as F
from fusion import check_fused, pitched
from nonfinite import check_transposed, plant
from support import Place, by_kind, channels_first, check_conv, convolution

import tilewright as tw
from tilewright.cli import problems
from tilewright.problem import phases


def operands(place, n, c, size, k, taps, first=False, dtype=torch.float16):
    x, w = place.image(n, c, *size, dtype=dtype), place.image(c, k, *taps, dtype=dtype, scale=c**-0.5)
    return channels_first(x, w) if first else (x, w)


FUSED = {"transposed": True, "bias": True, "alpha": "array", "residual": "whole", "activation": "relu"}


@pytest.mark.parametrize("first", [False, True], ids=["channels-last", "channels-first"])
@pytest.mark.parametrize(
    ("sizes", "window"),
    [
        ((2, 16, (5, 6), 64, (3, 3)), {"padding": 1}),
        ((1, 16, (4, 5), 24, (2, 2)), {"stride": 2}),
        ((1, 8, (4, 5), 64, (4, 4)), {"stride": 2, "padding": 1}),
        ((2, 5, (3, 4), 3, (3, 2)), {"stride": (2, 3), "padding": ((2, 0), (1, 1)), "output_padding": (1, 2)}),
        ((1, 8, (3, 4), 8, (1, 1)), {"stride": (2, 4), "output_padding": 1}),
        ((1, 6, (4, 4), 5, (2, 3)), {"stride": (2, 1), "dilation": (4, 3), "output_padding": 2, "groups": 2}),
        ((1, 8, (5, 4), 1, (3, 3)), {"stride": 2, "padding": 1, "groups": 8}),
        ((1, 16, (6, 6), 4, (3, 3)), {"padding": 3, "groups": 4}),
        ((2, 16, (11,), 6, (16,)), {"stride": 8, "padding": 4}),
        ((1, 8, (3, 7), 5, (3, 3)), {"stride": 2, "padding": 1, "output_padding": 1}),
        ((2, 4, (9,), 1, (7,)), {"stride": 3, "padding": 5}),
        ((2, 8, (3, 1), 2, (2, 3)), {"stride": 2, "padding": ((0, 0), (1, 0))}),
        ((1, 8, (3, 3), 64, (2, 2)), {"stride": 2}),
        ((1, 8, (2, 3, 2), 8, (2, 2, 2)), {"stride": 2}),
    ],
)
def test_windows(anywhere, sizes, window, first):
    check_fused(anywhere, *operands(anywhere, *sizes, first), **FUSED, **window)


@pytest.mark.parametrize(
    ("kernel", "channels", "filters", "groups"),
    [
        *((kernel, 24, filters, 1) for kernel in ("portable", "im2col", "halo", "gather") for filters in (24, 64)),
        *((kernel, 8, 1, 8) for kernel in ("depthwise", "banded", "paired")),
        ("narrow", 32, 8, 4),
    ],
)
def test_each_kernel_takes_the_taps_in_reverse(kernels, kernel, channels, filters, groups):
    x, w = operands(kernels, 1, channels, (4, 5), filters, (5, 5) if filters == 1 else (3, 2))
    check_fused(kernels, x, w, transposed=True, groups=groups, force=lambda plans: tw.force(kernel))


@pytest.mark.parametrize(
    "changes",
    [
        {"in_layout": "NC4HW4", "out_layout": "NC8HW8"},
        {"residual": "in place", "arrange": pitched},
        {"residual": "broadcast", "out": True, "out_dtype": torch.int8},
    ],
    ids=["blocks", "in place", "broadcast"],
)
def test_layouts_and_ways_out(anywhere, changes):
    check_fused(anywhere, *operands(anywhere, 2, 6, (3, 4), 10, (2, 2)), stride=(3, 2), **FUSED | changes)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int8, torch.float8_e4m3fn], ids=str)
def test_types(anywhere, dtype):
    x, w = operands(anywhere, 1, 16, (3, 4), 16, (3, 3), dtype=dtype)
    check_fused(anywhere, x, w, transposed=True, bias=True, stride=2)


def test_no_inserted_zero_is_multiplied():
    def products(function, *arguments, **window):
        with Place("sm80") as place, tw.force("portable", filters=16, pixels=128, depth=32, splits=1):
            function(*arguments, **window)
            return sum(count for name, count in place.run.instructions.items() if name.startswith("mma"))

    x, w = operands(Place("host"), 1, 32, (8, 16), 16, (4, 4))
    y = tw.conv_transpose2d(x, w, stride=2, padding=1)
    forward = products(check_conv, y, w, stride=2, padding=1)
    assert forward <= products(tw.conv_transpose2d, x, w, stride=2, padding=1) < 1.1 * forward


def test_a_filter_as_long_as_its_stride_is_one_product_with_no_repacking():
    with Place("emulator") as place:
        tw.conv_transpose2d(*operands(place, 1, 16, (3, 3), 8, (4, 4)), stride=4)
    assert len(place.run.launches) == 1


@pytest.mark.parametrize(("channels", "launches"), [(16, 2), (2048, 4)])
def test_a_channels_first_row_is_written_whole_unless_that_takes_too_many_zeros(channels, launches):
    with Place("emulator") as place, tw.force("gather", splits=1):
        check_fused(place, *operands(place, 1, channels, (6,), 2, (8,), True), transposed=True, stride=4, padding=2)
    assert len(place.run.launches) == launches


@pytest.mark.parametrize("taps", range(1, 8))
@pytest.mark.parametrize("stride", [2, 3, 4])
def test_every_way_to_deal_out_a_row_of_taps(anywhere, taps, stride):
    x, w = operands(anywhere, 1, 3, (7,), 2, (taps,), True)
    for padding in range(stride + 1) if anywhere.name == "host" else [taps // 2]:
        extra = (2 * padding - taps) % stride
        check_fused(anywhere, x, w, transposed=True, stride=stride, padding=padding, output_padding=extra)


def test_tma_stores_phases_that_lie_in_blocks(kernels):
    x, w = operands(kernels, 2, 16, (5, 9), 64, (2, 2))
    check_fused(kernels, x, w, stride=2, force=lambda plans: tw.force("halo", store_passes=1), **FUSED)


def test_one_pixel_spreads_over_a_channels_first_volume_in_one_product():
    with Place("emulator") as place:
        check_fused(place, *operands(place, 5, 16, (1, 1, 1), 3, (2, 4, 4), True), transposed=True, stride=(2, 4, 4))
    assert len(place.run.launches) == 1


def test_a_vast_stride_costs_only_its_outputs():
    x, w = operands(Place("host"), 1, 1, (3,), 1, (2,), dtype=torch.float32)
    assert torch.allclose(tw.conv_transpose1d(x, w, stride=10**6), F.conv_transpose1d(x, w, stride=10**6))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"output_padding": 2, "stride": 2}, "output_padding=2 must be smaller"),
        ({"padding": 3}, "leave no output"),
        ({"groups": 3}, "groups=3 does not divide"),
        ({"weight": torch.ones(3, 4, 3, 3)}, "needs 3 channels"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(ValueError, match=message):
        tw.conv_transpose2d(**{"input": torch.ones(1, 4, 4, 4), "weight": torch.ones(4, 2, 3, 3)} | changes)


# Channels, filters in each group, groups, the input's size, the taps and the window.
UPSAMPLED = {
    "depthwise 3x3": (8, 1, 8, (5, 8), (3, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
    "depthwise 5x5": (6, 1, 6, (4, 9), (5, 5), {"stride": 2, "padding": 2}),
    "depthwise, one axis": (8, 2, 8, (3, 8), (3, 4), {"stride": (1, 2), "padding": ((0, 2), (3, 0))}),
    "depthwise 1-D": (3, 1, 3, (24,), (7,), {"stride": 4, "padding": 1, "output_padding": 3}),
    "depthwise 3-D": (8, 1, 8, (2, 3, 4), (2, 2, 3), {"stride": (1, 2, 2)}),
    "narrow 3x3": (48, 24, 2, (3, 8), (3, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
    "narrow, merged": (16, 4, 4, (4, 17), (4, 3), {"stride": 2, "padding": (1, 0)}),
    "narrow, one axis": (32, 16, 2, (3, 5), (2, 3), {"stride": (2, 1), "padding": (0, 1)}),
}


@pytest.mark.parametrize("first", [False, True], ids=["channels-last", "channels-first"])
@pytest.mark.parametrize("name", UPSAMPLED)
def test_the_phases_of_groups_share_one_launch(kernels, name, first, sample):
    channels, filters, groups, size, taps, window = UPSAMPLED[name]
    x, w = operands(kernels, 2, channels, size, filters, taps, first)
    plans = tw.explain(convolution(w, transposed=True), x, w, groups=groups, **window)
    assert all(plan.problem.upsampling and plan.kernel in name for plan in plans)
    check_fused(kernels, x, w, groups=groups, **FUSED, **window)
    for operand, (plan, *_) in enumerate(sample(by_kind(plans)[:4], 2)):
        spoiled = [x.clone(), w.clone()]
        plant(spoiled[operand % 2], random.Random(name))
        check_transposed(*spoiled, lambda _, plan=plan: tw.force(plan.kernel, **plan.config), groups=groups, **window)


@pytest.mark.parametrize(
    ("sizes", "window", "splits"),
    [
        ((2, 136, (3, 4), 24, (4, 4)), {"stride": 2, "padding": 1}, 2),
        ((1, 232, (3, 2), 10, (3, 3)), {"stride": 2, "padding": 1, "output_padding": (1, 0)}, 1),
        ((2, 344, (9,), 8, (3,)), {"stride": 2, "padding": 1}, 1),
        ((1, 88, (2, 3, 2), 8, (1, 4, 3)), {"stride": (1, 2, 1), "padding": (0, 1, 1)}, 1),
    ],
)
@pytest.mark.parametrize("input_first", [True, False])
def test_the_phases_of_a_wide_layer_share_copies_of_its_operands(kernels, sizes, window, splits, input_first):
    x, w = operands(kernels, *sizes)
    x, w = channels_first(x)[0] if input_first else x, *channels_first(w)
    with tw.force("im2col", splits=splits):
        plan = tw.explain(convolution(w, transposed=True), x, w, **window)[0]
        assert [each.kernel.name for each in plan.launches].count("tw_to_channels_last") == 1 + input_first
        check_fused(kernels, x, w, **FUSED, **window)
        plant(x if input_first else w, random.Random(0))
        check_transposed(x, w, **window)


def test_a_forced_kernel_that_cannot_join_phases_takes_them_apart(kernels):
    x, w = operands(kernels, 1, 32, (4, 5), 8, (3, 3))
    with tw.force("portable"):
        assert not tw.explain(tw.conv_transpose2d, x, w, stride=2, groups=4)[0].problem.upsampling
        check_fused(kernels, x, w, transposed=True, stride=2, groups=4)


def test_short_channels_first_rows_are_written_a_few_samples_at_a_time(anywhere, monkeypatch):
    monkeypatch.setattr(phases, "L2_OUTPUT_BYTES", 2000)
    x, w = operands(anywhere, 5, 16, (3, 7), 4, (2, 2), first=True)
    (case,) = problems.read(["conv_transpose2d n=5 c=16 k=4 size=3x7 taps=2 stride=2 layout=channels-first"])
    assert [piece.samples for piece in case.pieces] == [3, 3, 2, 2]
    check_fused(anywhere, x, w, stride=2, **FUSED)

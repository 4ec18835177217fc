"""Convolution's values, on the host path, in the emulator and on the GPU. The emulator also finds no fault."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import (
    Place,
    among_nans,
    assert_close,
    by_kind,
    channels_first,
    check_conv,
    convolution,
    exact_conv,
    one_of_each_kind,
)

import tilewright as tw
from tilewright.tiles.sm90 import taps

# (N, C, *size, K, *taps), window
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
    "widest stride and more": ((1, 8, 40, 21, 8, 2, 2), {"stride": (11, 9)}),
    "more than 32 taps": ((1, 5, 3, 50, 9, 2, 41), {"padding": (1, 20)}),
    "stem": ((2, 3, 21, 19, 32, 7, 7), {"stride": 2, "padding": 3}),
    "head": ((1, 64, 12, 20, 3, 3, 3), {"padding": 1}),
    "patch embedding": ((2, 3, 32, 48, 40, 16, 16), {"stride": 16}),
    "odd channels": ((2, 17, 7, 9, 65, 3, 3), {"padding": 1}),
    "1-D": ((2, 40, 150, 24, 7), {"padding": 9, "dilation": 3}),
    "causal 1-D": ((2, 16, 33, 16, 4), {"padding": [(3, 0)], "stride": 2}),
    "3-D": ((1, 32, 4, 7, 9, 32, 3, 3, 3), {"padding": ((2, 0), 1, 1)}),
    "strided 3-D": ((2, 8, 5, 6, 7, 16, 2, 3, 3), {"stride": (2, 1, 2), "padding": (17, 0, 1)}),
    "video patches": ((9, 3, 2, 4, 4, 24, 2, 4, 4), {"stride": (2, 4, 4)}),
    "padding beyond im2col": ((1, 8, 2, 3, 8, 1, 2), {"padding": (0, 130)}),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_in_both_layouts(anywhere, name):
    shape, window = LAYERS[name]
    x, w, bias = anywhere.layer(*shape)
    check_conv(x, w, bias, **window)
    assert check_conv(*channels_first(x.bfloat16(), w.bfloat16()), **window).is_contiguous()


# Ragged everywhere, with odd tile counts and more tiles than the emulated chip has blocks.
@pytest.mark.parametrize(
    ("kernel", "shape"),
    [
        ("im2col", (2, 72, 11, 9, 136, 2, 1)),
        ("halo", (1, 72, 9, 13, 136, 1, 2)),
        ("halo", (2, 24, 3, 7, 9, 56, 2, 2, 2)),
        ("gather", (2, 20, 4, 6, 69, 2, 2)),
        ("gather", (1, 3, 3, 55, 24, 2, 2)),
        ("portable", (2, 24, 11, 9, 136, 2, 2)),
        ("portable", (2, 13, 11, 9, 133, 2, 2)),
    ],
    ids=str,
)
def test_every_kind_of_config(kernels, kernel, shape, sample):
    x, w, bias = kernels.layer(*shape)
    x, w = channels_first(x, w) if shape[1] % 8 else (x, w)
    with tw.force(kernel):
        plans = one_of_each_kind(tw.explain(convolution(w), x, w, bias, padding=1))
    assert len(plans) > 2
    for plan in sample(plans, 4):
        with tw.force(plan.kernel, **plan.config):
            check_conv(x, w, bias, padding=1)


@pytest.mark.parametrize("target", ["sm75", "sm80", "sm86", "sm89"])
@pytest.mark.parametrize(
    ("dtype", "precision", "instruction", "on_sm75"),
    [
        (torch.float16, "ieee", "m16n8k16.row.col.f32.f16", "m16n8k8.row.col.f32.f16"),
        (torch.bfloat16, "ieee", "m16n8k16.row.col.f32.bf16", "fma"),
        (torch.float32, "tf32", "m16n8k8.row.col.f32.tf32", "fma"),
        (torch.float32, "ieee", "fma", "fma"),
    ],
    ids=str,
)
def test_each_target_uses_its_own_instruction(target, dtype, precision, instruction, on_sm75):
    with Place(target) as place:
        check_conv(*place.layer(1, 16, 6, 6, 16, 2, 2, dtype=dtype), precision)
    assert any((on_sm75 if target == "sm75" else instruction) in name for name in place.run.instructions)
    assert not any(name.startswith(("wgmma", "griddepcontrol", "cp.async.bulk")) for name in place.run.instructions)


def test_the_portable_main_loop_has_no_bank_conflicts():
    conflicts = []
    for channels in (64, 128):
        with Place("sm80") as place, tw.force("portable", filters=128, pixels=128, warp_pixels=64):
            check_conv(*place.layer(1, channels, 8, 8, 128, 2, 1))
        conflicts.append(place.run.launches[0].bank_conflicts)
    assert conflicts[0] == conflicts[1]


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize("kernel", ["portable", "gather"])
def test_padding_modes_make_no_copy(kernels, kernel, mode):
    x, w, bias = kernels.layer(2, 16, 4, 7, 8, 3, 4)
    with tw.force(kernel):
        check_conv(x, w, bias, padding=((3, 1), (0, 6)), padding_mode=mode, dilation=(1, 2))
    assert not kernels.run or len(kernels.run.launches) == 1


@pytest.mark.parametrize(
    ("padding", "stride", "pairs"),
    [
        ("valid", 2, [(0, 0), (0, 0)]),
        ("same", 1, [(1, 2), (2, 2)]),
        ("same", (2, 7), [(1, 2), (1, 1)]),
        ("same", 9, [(0, 0), (2, 2)]),
    ],
)
def test_named_padding(anywhere, padding, stride, pairs):
    x, w, _ = anywhere.layer(1, 8, 7, 10, 8, 4, 3)
    y = tw.conv2d(x, w, None, stride, padding, (1, 2))
    assert_close(y, exact_conv(x, w, stride=stride, padding=pairs, dilation=(1, 2)))


@pytest.mark.parametrize("shape", [(1, 5, 9, 6, 3), (1, 8, 5, 6, 8, 2, 2), (1, 3, 3, 4, 5, 8, 2, 2, 2)])
def test_unbatched_input(anywhere, shape):
    x, w, bias = anywhere.layer(*shape)
    assert check_conv(x[0], w, bias, padding=1).dim() == x.dim() - 1


def test_no_channels_or_no_pixels_leave_the_bias(anywhere):
    for shape in ((2, 0, 3, 3, 4, 3, 3), (2, 8, 0, 3, 4, 1, 3)):
        x, w, bias = anywhere.layer(*shape)
        y = tw.conv2d(x, w, bias, padding=1)
        assert y.numel()
        assert torch.equal(y, bias[:, None, None].expand_as(y))


def test_positions_near_two_to_the_31(anywhere):
    x, w, _ = anywhere.layer(1, 8, 1, 8, 3)
    far = 2**31 - 1
    y = tw.conv1d(x, w, stride=far, padding=far, dilation=far // 2)
    exact = torch.stack([torch.zeros(1, 8, device=x.device), x[:, :, 0].double() @ w[:, :, 0].double().T], dim=2)
    assert_close(y, exact)


@pytest.mark.parametrize("channels", [136, 133])
def test_filters_in_the_default_layout_are_repacked(kernels, channels):
    x, w, _ = kernels.layer(1, channels, 6, 6, 16, 5, 3)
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


@pytest.mark.parametrize("kernel", ["portable", "im2col", "halo", "gather"])
def test_a_nan_reaches_only_the_outputs_that_read_it(kernels, kernel):
    x, w, _ = kernels.layer(2, 8, 9, 9, 8, 3, 3)
    x[1, 3, 0, 8] = math.nan
    with tw.force(kernel):
        y = tw.conv2d(x, w, padding=1)
    expected = torch.zeros_like(y, dtype=torch.bool)
    expected[1, :, :2, 7:] = True
    assert torch.equal(y.isnan(), expected)


def test_taps_that_see_only_padding_are_skipped(monkeypatch):
    monkeypatch.setattr(taps, "LEAST_SKIPPED_PRODUCTS", 1)
    x, w = torch.ones(1, 24, 32, 8).half().permute(0, 3, 1, 2), torch.ones(8, 8, 3, 1).half()
    with tw.emulate("sm90") as run, tw.force("im2col", on_rows="filters", pixels=64, multicast="none"):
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


@pytest.mark.parametrize(
    "shape", [(2, 4, 9, 6, 3), (2, 4, 9, 6, 1), (2, 4, 5, 5, 6, 3, 3), (2, 4, 3, 4, 5, 6, 2, 2, 2)]
)
@pytest.mark.parametrize("first", [(), (0,), (1,), (0, 1)], ids=str)
def test_the_output_has_pytorchs_strides(shape, first):
    x, w, _ = Place("host").layer(*shape, dtype=torch.float64)
    x, w = (channels_first(each)[0] if index in first else each for index, each in enumerate((x, w)))
    expected = getattr(F, convolution(w).__name__)(x.float(), w.float())
    # On the CPU, PyTorch keeps 3-D channels-last only for some of its back ends. On the GPU it always does.
    if w.dim() == 5 and first != (0, 1):
        expected = expected.contiguous(memory_format=torch.channels_last_3d)
    assert convolution(w)(x.float(), w.float()).stride() == expected.stride()


@pytest.mark.parametrize(("width", "padding"), [(6, (1, 1)), (8, (2, 3)), (4, (3, 0)), (98, (0, 1)), (102, (1, 1))])
def test_gathering_pairs_of_pixels(kernels, width, padding):
    x, w, _ = kernels.layer(2, 19, 2, width, 8, 2, 3)
    x, window = among_nans(x, [0, 1, 2, 3], (0, 1, 1, 2)), {"padding": (1, padding)}
    with tw.force("gather", run=2, splits=1):
        plans = tw.explain(tw.conv2d, x, w, **window)
    for dimensions, bands in {(plan.config["shared_dimensions"], plan.config["bands"]) for plan in plans}:
        with tw.force("gather", run=2, shared_dimensions=dimensions, bands=bands):
            check_conv(x, w, **window)


def test_folded_taps_spread_a_nan_no_further_than_its_sample(kernels):
    x, w, _ = kernels.layer(3, 3, 9, 9, 8, 3, 3)
    x[1] = math.nan
    with tw.force("gather", fold="stride"):
        y = tw.conv2d(x, w, stride=2, padding=1)
    assert_close(y[::2], exact_conv(x[::2], w, stride=2, padding=1))


def test_every_plan_binds_with_a_dilation_past_two_to_the_30():
    x, w, _ = Place("host").layer(1, 3, 1, 8, 2)
    far = 2**30 + 8
    plans = tw.explain(tw.conv1d, x, w, padding=((0, far),), dilation=far)
    for alike in by_kind(plans):
        for launch in alike[0].launches:
            for parameter, argument in zip(launch.kernel.parameters, launch.arguments, strict=True):
                assert not isinstance(argument, int) or parameter.symbol.type.numpy(argument) == argument

"""Scales, residuals, `out`, named layouts and 8-bit types, through every store variant, at ragged sizes."""

import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fusion import ACTIVATIONS, check_fused, pitched
from support import Place, among_nans, assert_close, channels_first, exact_conv

import tilewright as tw

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
EVERYTHING = {"bias": True, "alpha": "array", "residual": "whole", "activation": "relu", "padding": 1}


def smallest(kernel, **settings):
    def force(plans):
        wanted = {"splits": 1, "multicast": "none"} | settings
        alike = [p for p in plans if p.kernel == kernel and all(p.config.get(k, v) == v for k, v in wanted.items())]
        plan = min(alike, key=lambda plan: (plan.config["pixels"] * plan.config["filters"], str(plan.config)))
        return tw.force(kernel, **plan.config)

    return force


STORE_VARIANTS = {
    "TMA, runs": smallest("im2col", on_rows="filters", pingpong=True),
    "TMA, strips": smallest("halo", on_rows="filters", pingpong=False),
    "pixel rows": smallest("halo", on_rows="pixels"),
    "filter rows": smallest("gather", on_rows="filters"),
    "portable": smallest("portable"),
    "split": smallest("portable", splits=2),
}
MAINLOOPS = {"Hopper": smallest("gather"), "portable": smallest("portable")}


def on_every_place(forces):
    """Each of these in the emulator and on the GPU, and the host path once."""
    cases = [pytest.param("host", next(iter(forces.values())), id="host")]
    for where, marks in (("emulator", ()), ("gpu", pytest.mark.gpu)):
        cases += [pytest.param(where, force, marks=marks, id=f"{where}-{name}") for name, force in forces.items()]
    return pytest.mark.parametrize(("where", "force"), cases)


def check_layer(where, sizes=(2, 64, 3, 5, 72, 3, 3), dtype=torch.float16, **keywords):
    with Place(where) as place:
        check_fused(place, *place.layer(*sizes, dtype=dtype)[:2], **keywords)


@on_every_place(STORE_VARIANTS)
@pytest.mark.parametrize(
    "changes",
    [
        {"residual": "in place", "alpha": "number"},
        {"residual": "broadcast", "activation": "silu"},
        {"out": True, "arrange": pitched},
        {"out": True, "arrange": lambda tensor: pitched(*channels_first(tensor))},
        {"out_dtype": torch.float32},
        {"out_dtype": torch.int8, "activation": None},
    ],
    ids=["in place", "broadcast", "pitched", "channels-first", "wider", "narrower"],
)
def test_every_store_variant(where, force, changes):
    check_layer(where, force=force, **EVERYTHING | changes)


@pytest.mark.parametrize("passes", [1, 2, 4])
@pytest.mark.parametrize("pingpong", [False, True])
def test_tma_brings_the_residual_of_each_pass_of_each_tile(kernels, passes, pingpong):
    force = smallest("im2col", store_passes=passes, pingpong=pingpong)
    a, b = kernels.randn(650, 64), kernels.randn(120, 64, scale=0.1).T
    check_fused(kernels, a, b, product=True, residual="in place", bias=True, force=force)


@pytest.mark.parametrize(
    ("pixels", "passes", "pingpong"), [(128, 1, False), (128, 2, True), (96, 1, True), (112, 1, False)]
)
def test_tma_stores_channels_first_planes(kernels, pixels, passes, pingpong):
    def arrange(tensor):
        return among_nans(tensor, [0, 1, 2, 3], (1, 1, 1, 0))

    force = smallest("im2col", filters=128, pixels=pixels, store_passes=passes, pingpong=pingpong)
    x, w, _ = kernels.layer(2, 64, 17, 8, 72, 1, 1)
    check_fused(kernels, x, w, force=force, out=True, arrange=arrange, **EVERYTHING | {"padding": 0})


@pytest.mark.parametrize("residual", ["whole", "in place"])
def test_tma_stores_the_planes_of_groups_and_of_transposed_products(kernels, residual):
    def by_columns(tensor):
        return among_nans(tensor, [0, 2, 1], (1, 8, 1))

    keywords = {"force": smallest("im2col", filters=64, store_passes=1), "residual": residual, "bias": True}
    x, w = channels_first(kernels.image(2, 32, 9, 8), kernels.image(128, 16, 1, 1))
    check_fused(kernels, x, w, groups=2, arrange=torch.Tensor.contiguous, **keywords)
    a, b = kernels.randn(2, 72, 32), kernels.randn(2, 32, 64)
    check_fused(kernels, a, b, product=True, out=True, arrange=by_columns, **keywords)


@pytest.mark.parametrize(("filters", "on_rows"), [(256, "filters"), (160, "pixels")])
def test_channels_first_planes_in_wide_tiles(kernels, filters, on_rows):
    force = smallest("im2col", filters=filters, pixels=128, on_rows=on_rows)
    x, w, _ = kernels.layer(2, 64, 17, 8, 296, 1, 1)
    check_fused(kernels, x.contiguous(), w, force=force, **EVERYTHING | {"padding": 0})


def test_planes_that_end_inside_a_vector_are_not_overrun(kernels):
    def arrange(tensor):
        return among_nans(F.pad(tensor, (0, 4)), [0, 1, 2], (0, 0, 0))[..., :-4]

    x, w, _ = kernels.layer(2, 64, 20, 64, 1)
    check_fused(kernels, x, w, out=True, arrange=arrange, force=smallest("im2col", on_rows="filters"))


@pytest.mark.parametrize("filters", [1, 3, 6, 12])
def test_few_channels_of_an_aligned_buffer(kernels, filters):
    def arrange(tensor):
        return pitched(tensor.repeat(1, 16, 1, 1)[:, :16].contiguous(memory_format=torch.channels_last))[
            :, :filters
        ].copy_(tensor)

    x, w = map(arrange, kernels.layer(1, filters, 3, 5, filters, 3, 3)[:2])
    for force in (smallest("halo", on_rows="filters"), smallest("portable")):
        check_fused(kernels, x, w, force=force, out=True, arrange=arrange, **EVERYTHING)


def test_a_single_short_row_is_not_overrun(kernels):
    a, b = kernels.randn(1, 64), kernels.randn(3, 64).T
    check_fused(kernels, a, b, product=True, force=smallest("im2col", on_rows="filters"))


@pytest.mark.parametrize(("filters", "stores"), [(16, 1), (12, 2), (14, 4), (15, 8)])
def test_stores_are_as_wide_as_alignment_allows(filters, stores):
    with Place("sm80") as place, tw.force("portable", filters=16, depth=32):
        tw.matmul(place.randn(128, 32), place.randn(filters, 32).T)
    # Four warps, each with 32 rows of two chunks.
    assert place.run.instructions["store_global"] == 4 * 2 * stores


@on_every_place(STORE_VARIANTS)
def test_a_residual_is_not_read_when_beta_is_zero(where, force):
    with Place(where) as place:
        x, w, _ = place.layer(1, 64, 5, 7, 72, 3, 3)
        nans = torch.full_like(place.image(1, 72, 3, 5), math.nan)
        with force(tw.explain(tw.conv2d, x, w, residual=nans)):
            assert_close(tw.conv2d(x, w, residual=nans, beta=0), exact_conv(x, w))
            assert tw.conv2d(x, w, residual=nans, beta=1e-3).isnan().all()
    if place.run:
        read = [launch.bytes["global read"] for launch in place.run.launches]
        assert sum(read[len(read) // 2 :]) - sum(read[: len(read) // 2]) == nans.nbytes


@on_every_place(MAINLOOPS)
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda each: getattr(each, "__name__", str(each)))
def test_every_activation(where, force, activation):
    check_layer(where, (1, 8, 3, 5, 11, 2, 2), bias=True, activation=activation, force=force, out_dtype=torch.float32)


@on_every_place(MAINLOOPS)
@pytest.mark.parametrize(
    ("layout", "dtype", "channels"),
    [
        ("NHWC", torch.float16, 13),
        ("NC4HW4", torch.int8, 20),
        ("NC4HW4", torch.float16, 18),
        ("NC8HW8", torch.bfloat16, 24),
        ("NC16HW16", E4M3, 19),
        ("NC32HW32", torch.int8, 48),
        ("NC64HW64", torch.float16, 72),
    ],
)
def test_every_layout(where, force, layout, dtype, channels):
    layouts = {"in_layout": layout, "out_layout": layout, "out_dtype": dtype, "out": channels % 8 == 0}
    keywords = EVERYTHING | layouts | {"activation": "sigmoid" if dtype.itemsize > 1 else None, "arrange": pitched}
    check_layer(where, (2, channels, 3, 5, 7 if "64" in layout else 21, 2, 2), dtype, force=force, **keywords)


@pytest.mark.parametrize(
    ("layout", "kernel", "taps"), [("NC16HW16", "halo", 3), ("NC64HW64", "halo", 3), ("NC32HW32", "im2col", 1)]
)
def test_tma_reads_blocks_of_channels(kernels, layout, kernel, taps):
    x, w, _ = kernels.layer(2, 128 if "64" in layout else 64, 4, 5, 9, taps, taps)
    check_fused(kernels, x, w, in_layout=layout, force=smallest(kernel))


@on_every_place({"Hopper": smallest("im2col"), "portable": smallest("portable")})
@pytest.mark.parametrize(("layout", "dtype"), [("COL32", torch.int8), ("COL64", torch.float16)])
def test_interleaved_matrices(where, force, layout, dtype):
    with Place(where) as place:
        a, b = place.randn(2, 19, 128, dtype=dtype), place.randn(37, 128, dtype=dtype).T
        check_fused(place, a, b, product=True, in_layout=layout, out_layout=layout, residual="whole", force=force)


@on_every_place({"im2col": smallest("im2col"), "halo": smallest("halo")} | MAINLOOPS)
@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [(torch.int8, None), (torch.int8, torch.float16), (E4M3, torch.float16), (E5M2, E5M2)],
    ids=str,
)
def test_8_bit_operands(where, force, dtype, out_dtype):
    check_layer(where, (1, 144, 3, 5, 24, 2, 2), dtype, out_dtype=out_dtype, force=force, **EVERYTHING)


@pytest.mark.parametrize(("kernel", "pixels"), [("im2col", 256), ("halo", 128), ("halo", 256), ("gather", 128)])
def test_two_warpgroups_share_a_tile_s_pixels(kernels, kernel, pixels):
    x, w, _ = kernels.layer(1, 32, 29, 9, 40, 2, 2, dtype=E4M3)
    check_fused(kernels, x, w, force=smallest(kernel, on_rows="pixels", pingpong=False, pixels=pixels))


@pytest.mark.parametrize(
    ("target", "dtype", "instruction"),
    [
        ("sm90", torch.int8, "wgmma.*s32.s8.s8"),
        ("sm90", E4M3, "wgmma.*f32.e4m3.e4m3"),
        ("sm89", E5M2, "mma.sync.*m16n8k32.*e5m2"),
        ("sm80", torch.int8, "mma.sync.*m16n8k32.*s8"),
        ("sm75", torch.int8, "mma.sync.*m8n8k16.*s8"),
        ("sm80", E4M3, "fma"),
    ],
)
def test_8_bit_products_take_the_tensor_cores_where_they_can(target, dtype, instruction):
    with Place(target) as place:
        check_fused(place, place.randn(40, 272, dtype=dtype), place.randn(24, 272, dtype=dtype).T, product=True)
    assert any(re.match(instruction, name) for name in place.run.instructions)


def test_int32_is_exact_beyond_what_fp32_holds(anywhere):
    a = torch.full((3, 2064), -127, dtype=torch.int8, device=anywhere.device)
    bias = torch.tensor([1, 2, 3], dtype=torch.int32, device=anywhere.device)
    assert tw.matmul(a, a.T, bias, alpha=3)[0].tolist() == [3 * 2064 * 127**2 + each for each in (1, 2, 3)]


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (torch.int8, [0, 2, 2, -2, 17, 127, -128, 0]),
        (E4M3, [0.5, 1.5, 2.5, -2.5, 16, 448, -448, math.nan]),
        (E5M2, [0.5, 1.5, 2.5, -2.5, 16, 57344, -57344, math.nan]),
    ],
)
def test_8_bit_outputs_round_to_even_and_saturate(anywhere, dtype, expected):
    values = torch.tensor([[0.5, 1.5, 2.5, -2.5, 17, 1e6, -math.inf, math.nan]], device=anywhere.device)
    y = tw.matmul(values.new_ones(1, 1), values, out_dtype=dtype)
    np.testing.assert_array_equal(y[0].float().cpu(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["im2col", "halo", "gather", "portable"])
def test_long_positive_fp8_sums_keep_the_contract(kernel):
    with Place("gpu") as place, tw.force(kernel, splits=1):
        x, w = (place.image(*shape).abs().to(E4M3) for shape in ((1, 8192, 9, 9), (128, 8192, 3, 3)))
        y, exact = tw.conv2d(x, w), exact_conv(x, w)
    assert (y - exact).norm() < 1e-3 * exact.norm()


def test_a_dense_block_reads_one_part_of_a_concatenation_and_writes_the_next(anywhere):
    features, w = anywhere.image(2, 40, 4, 5), anywhere.image(16, 24, 3, 3, scale=0.1)
    before = features.clone()
    tw.conv2d(features[:, :24], w, padding=1, residual=features[:, :16], out=features[:, 24:])
    assert torch.equal(features[:, :24], before[:, :24])
    assert_close(features[:, 24:], exact_conv(before[:, :24], w, padding=1) + before[:, :16])


def test_any_other_overlap_with_out_raises():
    buffer, w = torch.ones(2, 24, 4, 5).to(memory_format=torch.channels_last), torch.ones(8, 8, 1, 1)
    x, out = buffer[:, :8], buffer[:, 8:16]
    overlapping = {
        "input": buffer[:, 1:9],
        "residual": buffer[:, 9:17],
        "bias": out[0, :, 0, 0],
        "alpha": out[1, 0, 0, 0],
    }
    for name, array in (
        *overlapping.items(),
        ("input", out),
        ("residual", out[:, :, :1, :1]),
        ("weight", out[0, :, 0, :1, None, None].expand(w.shape)),
    ):
        with pytest.raises(ValueError, match=f"out overlaps {name}"):
            tw.conv2d(**{"input": x, "weight": w, "out": out, name: array})
    assert (buffer == 1).all()


def test_autograd_learns_that_out_has_changed():
    scale, out = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2)
    loss = (scale * out).sum()
    tw.matmul(torch.ones(2, 2), torch.ones(2, 2), out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_new_scales_need_no_new_plan(anywhere, monkeypatch):
    a, b, c = anywhere.randn(5, 8), anywhere.randn(8, 8), anywhere.randn(8)
    tw.matmul(a, b, alpha=0.5, residual=c, beta=0.25)
    monkeypatch.setattr("tilewright.ops.execute.call.describe", None)
    assert_close(tw.matmul(a, b, alpha=-1.5, residual=c, beta=3.0), -1.5 * a.double() @ b.double() + 3 * c.double())


def test_vectors_and_empty_sums_take_the_epilogue(anywhere):
    a, b, c = anywhere.randn(3, 5, 8), anywhere.randn(8), anywhere.randn(3, 5)
    assert_close(tw.matmul(a, b, residual=c), a.double() @ b.double() + c)
    assert_close(tw.matmul(b, a.mT, residual=c[0], out=c.clone()), a.double() @ b.double() + c[0])
    assert_close(tw.matmul(a[0, :3, :0], a[0, :0, :5], residual=c, activation="relu"), c.double().relu())

"""The plain gradient functions, through each kernel that takes them."""

import contextlib
import re

import numpy as np
import pytest
import torch
from fusion import pitched
from support import Place, assert_close, channels_first, check_gradients, exact_conv

import tilewright as tw
from tilewright.cli import problems
from tilewright.kernels import ALGORITHMS
from tilewright.kernels.proposers import chunks
from tilewright.targets import H100
from tilewright.tiles.direct.box_sums import WgradSpec


def operands(place, n, groups, channels, filters, size, taps, window, first=False, dtype=torch.float16):
    """An input, a weight and an output's gradient."""
    x, w = (
        place.image(n, groups * channels, *size, dtype=dtype),
        place.image(groups * filters, channels, *taps, dtype=dtype),
    )
    gradient = place.image(*exact_conv(x, w, groups=groups, **window).shape, dtype=dtype)
    return channels_first(x, w, gradient) if first else (x, w, gradient)


def check_weight(place, kernel, sizes, window, first=False, dtype=torch.float16, precision="ieee", **settings):
    x, w, gradient = operands(place, *sizes, window, first, dtype)
    x, gradient = pitched(x), gradient if kernel == "im2col" else pitched(gradient)
    force = lambda plans: tw.force(kernel, chunks=0, **settings)  # noqa: E731
    check_gradients(x, w, gradient, which=["weight"], force=force, groups=sizes[1], precision=precision, **window)


@pytest.mark.parametrize("first", [False, True], ids=["channels-last", "channels-first"])
@pytest.mark.parametrize(
    ("kernel", "sizes", "window"),
    [
        ("portable", (2, 1, 5, 7, (6, 11), (3, 2)), {"padding": 1}),
        (
            "portable",
            (2, 3, 4, 6, (5, 9), (2, 3)),
            {"stride": 2, "dilation": (2, 1), "padding": 2, "padding_mode": "reflect"},
        ),
        ("portable", (1, 1, 20, 40, (3, 3, 4), (2, 2, 2)), {"padding": ((1, 0), (0, 0), (2, 1))}),
        ("patch_gradient", (2, 1, 32, 24, (7, 7), (3, 3)), {"padding": 1}),
        ("patch_gradient", (1, 1, 3, 16, (12, 34), (7, 7)), {"padding": 3, "stride": 2}),
        ("patch_gradient", (2, 1, 40, 72, (4, 16), (1, 1)), {}),
        ("patch_gradient", (1, 20, 1, 1, (9, 16), (5, 5)), {"padding": 2, "padding_mode": "circular"}),
        ("patch_gradient", (1, 5, 1, 2, (9, 11), (2, 3)), {"dilation": (2, 3), "stride": (1, 2)}),
        ("patch_gradient", (1, 7, 4, 4, (5, 18), (3, 3)), {"padding": 1}),
        ("patch_gradient", (1, 3, 24, 24, (7, 8), (3, 3)), {"padding": 1, "stride": 2}),
        ("patch_gradient", (2, 12, 1, 1, (72,), (4,)), {"padding": ((3, 0),)}),
        ("patch_gradient", (1, 1, 16, 3, (3, 4, 9), (3, 2, 3)), {"padding": 1}),
        ("banded_gradient", (3, 5, 1, 1, (14, 14), (13, 13)), {"padding": 6}),
        ("banded_gradient", (1, 4, 1, 1, (5, 72), (5, 51)), {"padding": (2, 25)}),
        ("banded_gradient", (1, 2, 1, 2, (20, 8), (19, 3)), {"padding": ((9, 3), (2, 0))}),
        ("depthwise_gradient", (2, 12, 1, 1, (9, 16), (3, 3)), {"padding": 1}),
        ("depthwise_gradient", (1, 3, 1, 2, (3, 5, 19), (2, 2, 3)), {"stride": (1, 3, 2), "dilation": (2, 1, 3)}),
        ("depthwise_gradient", (2, 6, 1, 1, (40,), (7,)), {"padding": 3, "padding_mode": "replicate"}),
    ],
)
def test_each_kernel(anywhere, kernel, sizes, window, first):
    check_weight(anywhere, kernel, sizes, window, first)


@pytest.mark.parametrize(
    ("sizes", "window", "settings"),
    [
        ((2, 1, 64, 64, (7, 9), (3, 3)), {"padding": 1}, {"filters": 128, "pixels": 64, "multicast": "none"}),
        ((2, 1, 96, 96, (9, 9), (2, 2)), {"stride": 2}, {"pixels": 96, "multicast": "filters"}),
        ((1, 1, 48, 24, (3, 5, 6), (2, 3, 2)), {"padding": 1, "dilation": (1, 2, 1)}, {"multicast": "pixels"}),
        ((1, 2, 32, 40, (90,), (4,)), {}, {"on_rows": "pixels"}),
        ((9, 1, 24, 136, (8, 8), (1, 1)), {}, {"splits": 2}),
    ],
)
def test_by_tma(kernels, sizes, window, settings):
    check_weight(kernels, "im2col", sizes, window, **settings)


@pytest.mark.parametrize("kernel", ["im2col", "patch_gradient"])
@pytest.mark.parametrize(
    ("sizes", "window", "room_bytes", "most_weights", "count"),
    [
        ((2, 1, 70, 20, (5, 7), (3, 3)), {"padding": 1}, 10**6, 10**6, 1),
        ((5, 1, 9, 5, (6, 7), (2, 3)), {"padding": 1, "stride": (1, 2)}, 4000, 10**6, 3),
        (
            (2, 1, 16, 8, (5, 23), (3, 3)),
            {"padding": ((1, 1), (5, 2)), "stride": 2, "dilation": (1, 2)},
            3000,
            10**6,
            6,
        ),
        ((1, 1, 16, 21, (9, 3, 4), (3, 1, 2)), {"padding": 1}, 4000, 1000, 9),
        ((1, 1, 30, 3, (700,), (1,)), {}, 10**6, 10**6, 1),
    ],
    ids=["whole", "by samples", "by columns", "by filters and slices", "in one dimension"],
)
def test_channels_first_factors_are_copied_in_chunks(
    kernels, monkeypatch, kernel, sizes, window, room_bytes, most_weights, count
):
    x, w, gradient = operands(kernels, *sizes, window, first=True)
    monkeypatch.setattr(chunks, "MOST_WEIGHTS", most_weights)
    monkeypatch.setattr(chunks, "PARTS_BYTES", 1 << 20)
    plans = tw.explain(getattr(tw.grad, f"conv{w.dim() - 2}d_weight"), x, w.shape, gradient, **window)
    part = chunks.Chunks.of(plans[0].problem.layer).problem.output
    monkeypatch.setattr(chunks, "WORKSPACE_BYTES", room_bytes + chunks.PARTS_BYTES + part.bytes - w.nbytes)
    check_gradients(pitched(x), w, pitched(gradient), ["weight"], lambda _: tw.force(kernel, chunks=count), **window)


def test_one_channels_last_factor_gives_a_channels_last_gradient_through_chunks(kernels):
    x, w, gradient = operands(kernels, 3, 1, 24, 16, (14, 15), (3, 3), {})

    def force(plans):
        return tw.force("im2col", chunks=1, splits=max(p.config["splits"] for p in plans if p.kernel == "im2col"))

    (result,) = check_gradients(x, w, gradient.contiguous(), ["weight"], force)
    assert result.stride(1) == 1


@pytest.mark.parametrize("sizes", ["n=2 c=32 k=32 size=128x128x128", "n=64 c=1280 k=1280 size=32", "c=3 k=8 size=9000"])
def test_chunks_keep_to_the_workspace(sizes):
    (case,) = problems.read([f"conv{3 if 'x' in sizes else 2}d_weight {sizes} taps=3 layout=channels-first"])
    chunked = [plan for plan in case.plans(H100)[0] if plan.config["chunks"] > 1]
    assert chunked
    assert all(sum(each.bytes for each in plan.workspace) <= (64 << 20) + case.result.bytes for plan in chunked)


@pytest.mark.parametrize(("samples", "splits"), [(3, 1), (1, 2)])
def test_a_channels_first_1x1_layer_is_a_product_for_each_sample(kernels, samples, splits):
    x, w, gradient = operands(kernels, samples, 1, 20, 70, (13, 40), (1, 1), {}, first=True)
    check_gradients(x, w, gradient, ["weight"], lambda _: tw.force("im2col", chunks=0, splits=splits))


@pytest.mark.parametrize("first", [False, True], ids=["channels-last", "channels-first"])
def test_a_filter_that_covers_its_input_is_one_product(kernels, first):
    x, w, gradient = operands(kernels, 9, 1, 3, 16, (2, 4, 4), (2, 4, 4), {}, first)
    check_gradients(x, w, gradient, ["weight"], lambda _: tw.force("im2col", chunks=0))


@pytest.mark.parametrize("kernel", ["portable", "patch_gradient", "banded_gradient", "depthwise_gradient"])
def test_split_sums_are_right_and_repeatable(kernels, kernel):
    x, w, gradient = operands(kernels, 3, 2, 1, 1, (14, 16), (5, 5), {"padding": 2})
    with tw.force(kernel):
        splits = max(
            plan.config["splits"] for plan in tw.explain(tw.grad.conv2d_weight, x, w.shape, gradient, 1, 2, 1, 2)
        )
    assert splits > 1
    force = lambda plans: tw.force(kernel, splits=splits)  # noqa: E731
    first, second = (check_gradients(x, w, gradient, ["weight"], force, groups=2, padding=2) for _ in range(2))
    assert torch.equal(*first, *second)


@pytest.mark.parametrize(
    ("dtype", "precision"), [(torch.bfloat16, None), (torch.float32, "ieee"), (torch.float32, "tf32")]
)
@pytest.mark.parametrize("groups", [1, 8])
def test_types(anywhere, dtype, precision, groups):
    given = operands(anywhere, 2, groups, 8 // groups, 16 // groups, (5, 6), (3, 3), {"stride": 2}, dtype=dtype)
    check_gradients(*given, groups=groups, stride=2, precision=precision)


@pytest.mark.parametrize("target", ["sm75", "sm86"])
@pytest.mark.parametrize("kernel", ["portable", "patch_gradient", "banded_gradient", "depthwise_gradient"])
def test_older_chips(target, kernel):
    with Place(target) as place:
        check_weight(place, kernel, (1, 3, 1, 1, (6, 9), (5, 5)), {"padding": 2})


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_the_input_gradient_through_each_padding(anywhere, mode):
    window = {"padding": ((3, 1), (2, 3)), "stride": (1, 2), "padding_mode": mode}
    check_gradients(*operands(anywhere, 2, 1, 4, 6, (4, 7), (3, 2), window), which=["input"], **window)


@pytest.mark.parametrize("where", ["host", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("groups", "channels"), [(1, 16), (16, 1)])
def test_a_million_positive_terms(where, dtype, groups, channels):
    # The banded kernel takes only large filters.
    taps = 1 if where == "host" else 5 if groups > 1 else 2
    place, window = Place(where), {"groups": groups, "precision": "ieee"}
    size = 1023 + taps
    x, gradient = (place.image(1, 16, each, each, dtype=dtype).abs() / 16 for each in (size, 1024))
    shape, views = (16, channels, taps, taps), x.double().unfold(2, 1024, 1).unfold(3, 1024, 1)[0]
    exact = torch.stack(
        [
            torch.einsum("cyx,kyx->kc" if groups == 1 else "kyx,kyx->k", views[:, row, column], gradient[0].double())
            for row, column in np.ndindex(taps, taps)
        ],
        dim=-1,
    ).reshape(shape)
    plans = tw.explain(tw.grad.conv2d_weight, x, shape, gradient, **window) if where == "gpu" else []
    for kernel in {plan.kernel for plan in plans} or [None]:
        with tw.force(kernel) if kernel else contextlib.nullcontext():
            assert_close(tw.grad.conv2d_weight(x, shape, gradient, **window), exact)
    assert_close(tw.grad.conv2d_bias(gradient), gradient.double().sum((0, 2, 3)))


def test_no_plan_leaves_a_million_terms_in_one_accumulator():
    x = torch.empty(1, 1024, 1024, 16, dtype=torch.float16).movedim(-1, 1)
    for groups in (1, 16):
        for plan in tw.explain(tw.grad.conv2d_weight, x, (16, 16 // groups, 5, 5), x, padding=2, groups=groups)[::40]:
            assert 2**20 / plan.config["splits"] <= 16384 or re.search("totals|first_box", plan.source)
            assert sum(scratch.bytes for scratch in plan.workspace) <= 64 << 20


@pytest.mark.parametrize("kernel", ["patch_gradient", "banded_gradient", "depthwise_gradient"])
def test_long_sums_are_added_up_in_their_parts(monkeypatch, kernel):
    for name in ("patch_configs.PROMOTION_TERMS", "banded.PROMOTION_TERMS", "depthwise.IEEE_PROMOTION_TERMS"):
        monkeypatch.setattr(f"tilewright.kernels.wgrad.{name}", 256)
    monkeypatch.setitem(vars(ALGORITHMS[kernel]), "spec", lambda problem: WgradSpec.of(problem, period=256))
    with Place("emulator"):
        x, w, gradient = operands(Place("host"), 11, 2, 1, 1, (15, 15), (5, 6), {"padding": 2})
        with tw.force(kernel):
            plans = tw.explain(tw.grad.conv2d_weight, x, w.shape, gradient, padding=2, groups=2)
        plan = min(plans, key=lambda plan: plan.config["splits"])
        assert "first_box" in plan.source
        check_gradients(x, w, gradient, ["weight"], lambda _: tw.force(kernel, **plan.config), groups=2, padding=2)


def test_numpy_unbatched_and_empty(anywhere):
    x, gradient = np.ones((2, 4), np.float32), np.ones((3, 6), np.float32)
    assert tw.grad.conv1d_weight(x, (3, 2, 3), gradient, padding=2).tolist() == [[[4, 4, 4]] * 2] * 3
    weight = np.ones((3, 2, 3), np.float32)
    assert tw.grad.conv1d_input((2, 4), weight, gradient, padding=2, padding_mode="replicate")[1].tolist() == [
        18,
        9,
        9,
        18,
    ]
    assert tw.grad.conv1d_bias(np.full((2**20, 1, 2), 0.1, np.float32)) == pytest.approx(0.1 * 2**21)
    empty = anywhere.randn(0, 2, 4)
    assert not tw.grad.conv1d_weight(empty, (2, 2, 1), empty).any()
    assert tw.grad.conv1d_input(empty.shape, anywhere.randn(2, 2, 1), empty).shape == empty.shape


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"grad_output": torch.ones(1, 2, 5)}, ValueError, r"grad_output must have .* shape \(1, 2, 4\)"),
        ({"grad_output": torch.ones(1, 2, 4).half()}, TypeError, "grad_output must be float32, not float16"),
        ({"weight_size": 3}, TypeError, "weight_size must be a shape"),
        ({"weight_size": (2, 5, 3)}, ValueError, "needs 5 channels"),
    ],
)
def test_bad_input(changes, error, message):
    given = {"input": torch.ones(1, 3, 6), "weight_size": (2, 3, 3), "grad_output": torch.ones(1, 2, 4)}
    with pytest.raises(error, match=message):
        tw.grad.conv1d_weight(**given | changes)

"""`accumulate="fp16"` in dense layers and products."""

import random

import pytest
import torch
import torch.nn.functional as F
from nonfinite import assert_same_values, plant
from support import Place, channels_first, convolution, exact_conv, exact_transposed

import tilewright as tw
from tilewright.cli import problems
from tilewright.records import seen

BOUND, INSTRUCTION = 1e-2, "mma_fp16_sums"


@pytest.fixture(params=["sm75", "sm89", pytest.param("gpu", marks=pytest.mark.gpu)])
def place(request):
    with Place(request.param) as place:
        yield place


def in_fp16(function, *arguments, splits=1, **keywords):
    with tw.force("portable", instruction=INSTRUCTION, splits=splits):
        return function(*arguments, accumulate="fp16", **keywords)


def count_in_fp16(run):
    return sum(count for name, count in run.instructions.items() if name.endswith("f16.f16.f16.f16"))


@pytest.mark.parametrize(
    ("sizes", "arrange", "window"),
    [
        ((2, 72, 5, 4, 40, 3, 3), lambda *each: each, {"padding": 1}),
        ((1, 35, 9, 21, 3), channels_first, {"padding": 2, "stride": 2, "padding_mode": "reflect"}),
    ],
)
def test_layers(place, sizes, arrange, window):
    x, w, bias = place.layer(*sizes)
    y, exact = in_fp16(convolution(w), *arrange(x, w), bias, **window), exact_conv(x, w, bias, **window)
    assert_same_values(y, exact, BOUND / 4)
    assert not place.run or count_in_fp16(place.run)


def test_a_transposed_layer(place):
    x, w, _ = place.layer(1, 16, 3, 2, 16, 4, 4)
    assert_same_values(in_fp16(tw.conv_transpose2d, x, w, stride=2), exact_transposed(x, w, stride=2), BOUND / 4)


def test_equal_terms_round_the_same_way_and_still_keep_the_bound(place):
    a = torch.linspace(1, 2, 64, device=place.device).half()[:, None].repeat(1, 1536)
    b = torch.linspace(1, 2, 16, device=place.device).half()[:, None].repeat(1, 1536).T
    error = in_fp16(tw.matmul, a, b, out_dtype=torch.float32) / (a.double() @ b.double()) - 1
    assert 1e-3 < error.abs().max() < BOUND


@pytest.mark.parametrize("splits", [1, 2])
def test_a_sum_that_overflows_only_on_its_way_is_right(place, splits):
    a, b = place.randn(2, 3, 512), place.randn(2, 512, 5)
    a[1, 2], b[1, :, 3], b[1, 256:, 3] = 300, 200, -199.75
    assert_same_values(in_fp16(tw.matmul, a, b, splits=splits), a.double() @ b.double(), BOUND / 4)


@pytest.mark.parametrize("spoiled", range(2), ids=["input", "weight"])
def test_an_inf_or_nan_reaches_only_its_own_outputs(place, spoiled):
    x, w, _ = place.layer(1, 4, 4, 3, 4, 3, 2)
    plant([x, w][spoiled], random.Random(spoiled), count=2)
    assert_same_values(in_fp16(tw.conv2d, x, w, padding=1), exact_conv(x.cpu(), w.cpu(), padding=1), BOUND)


@pytest.mark.parametrize(
    ("card", "dtype", "accumulate", "is_taken"),
    [
        ("rtx4090", torch.float16, "fp16", True),
        ("rtx4090", torch.float16, "fp32", False),
        ("rtx4090", torch.bfloat16, "fp16", False),
        ("a100", torch.float16, "fp16", False),
        ("h100", torch.float16, "fp16", False),
    ],
)
def test_planning_takes_them_where_they_are_allowed_and_quicker(card, dtype, accumulate, is_taken):
    x, w = (torch.empty(shape, dtype=dtype).movedim(-1, 1) for shape in ((1, 256, 256, 512), (512, 3, 3, 512)))
    with tw.emulate(card, sms=100):
        best = tw.explain(tw.conv2d, x, w, padding=1, accumulate=accumulate)[0]
    assert (best.config.get("instruction") == INSTRUCTION) == is_taken


def takes_fp16_sums(function):
    """The layer is just large enough for the tensor cores to set its time."""
    with Place("sm89") as place, tw.force("portable", filters=64, pixels=64, splits=1):
        x, w, _ = place.layer(1, 64, 3, 2, 64, 3, 3)
        assert_same_values(function(x, w, padding=1), exact_conv(x, w, padding=1), BOUND)
    return count_in_fp16(place.run) > 0


def test_enable_takes_the_permission_and_gives_it_back(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    try:
        for accumulate in ("fp16", "fp32"):
            tw.enable(accumulate=accumulate)
            assert takes_fp16_sums(F.conv2d) == (accumulate == "fp16")
    finally:
        tw.disable()
    tw.report().save(tmp_path / "report.csv")
    saved = problems.read([str(tmp_path / "report.csv")])
    assert [case.op_call.options["accumulate"] for case in saved] == ["fp16", "fp32"]
    with pytest.raises(ValueError, match=r"accumulate must be .* not 'half'"):
        tw.enable(accumulate="half")


def test_the_backend_takes_the_permission():
    def layer(x, w, padding):
        return F.conv2d(x, w, padding=padding)

    for accumulate in ("fp16", "fp32"):
        torch.compiler.reset()
        seen.clear()
        compiled = torch.compile(layer, backend="tilewright", options={"accumulate": accumulate})
        assert takes_fp16_sums(compiled) == (accumulate == "fp16")

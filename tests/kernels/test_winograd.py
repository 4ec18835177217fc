"""The kernel `winograd`, and the permission that it needs. test_properties.py draws its fused forms."""

import random

import pytest
import torch
from fusion import check_fused
from nonfinite import check_forward, check_input_gradient, plant
from norms import norm_sums_call
from support import Place, assert_close, by_kind, check_conv, convolution, exact_conv
from torch import nn

import tilewright as tw
from tilewright.cli import problems
from tilewright.planning import store
from tilewright.records import seen

ALLOWED = {"padding": 1, "winograd": True}


def forced(**config):
    return lambda plans: tw.force("winograd", **config)


def large_layer(dtype=torch.float16):
    return [torch.empty(shape, dtype=dtype).movedim(-1, 1) for shape in ((1, 256, 256, 512), (512, 3, 3, 512))]


@pytest.mark.parametrize(
    ("sizes", "dtype", "window"),
    [
        ((2, 72, 19, 11, 88, 3, 3), torch.float16, {}),
        ((1, 24, 3, 34, 7, 72, 2, 3, 1), torch.bfloat16, {"padding": ((1, 0), (0, 2), 0), "stride": (2, 1, 1)}),
        ((1, 8, 1, 9, 65, 3, 3), torch.float16, {"padding": (1, 2), "dilation": (1, 2)}),
    ],
)
def test_every_kind_of_config(kernels, sample, sizes, dtype, window):
    """A GPU needs more samples for a block to take several tiles."""
    x, w, bias = kernels.layer(sizes[0] * (1 if kernels.run else 150), *sizes[1:], dtype=dtype)
    with tw.force("winograd"):
        kinds = by_kind(tw.explain(convolution(w), x, w, bias, **ALLOWED | window), ["store_passes"])
    for index, alike in enumerate(sample(kinds, 1)):
        with tw.force("winograd", **alike[5 * index % len(alike)].config):
            check_conv(x, w, bias, **ALLOWED | window)


@pytest.mark.parametrize(
    ("config", "keywords"),
    [
        ({}, {"prologue": {"in_activation": "sigmoid"}, "residual": "whole", "statistics": "sample"}),
        ({"store_passes": 0}, {"arrange": torch.Tensor.contiguous, "out": True, "bias": True}),
        ({"activation_in_epilogue": True}, {"activation": "prelu", "preactivation": True}),
    ],
)
def test_fused_forms(kernels, config, keywords):
    x, w, _ = kernels.layer(1 if kernels.run else 150, 16, 21, 7, 72, 3, 3)
    check_fused(kernels, x, w, force=forced(**config), **keywords, **ALLOWED)


def test_a_norms_backward_sums(kernels):
    x, w, _ = kernels.layer(2, 72, 9, 7, 16, 3, 3)
    with tw.force("winograd"):
        plans, check = norm_sums_call(x, w, kernels.image(2, 16, 9, 7), 8, False, winograd=True)
        assert plans[0].main.problem.epilogue.norm
        check()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("large", [0, 1], ids=["input", "weight"])
def test_the_largest_values_do_not_overflow_in_a_transform(kernels, dtype, large):
    *operands, _ = kernels.layer(1, 8, 6, 5, 72, 3, 3, dtype=dtype)
    operands[large] = operands[large].sign() * torch.finfo(dtype).max
    operands[1 - large] *= 0.01
    with tw.force("winograd"):
        check_conv(*operands, **ALLOWED)


def test_the_longest_sum_of_positive_terms(kernels):
    """The emulator rounds where tensor cores truncate, so a long sum would show nothing more there."""
    channels = 136 if kernels.run else 16384 // 9 // 8 * 8
    x, w, _ = (each.abs() for each in kernels.layer(1, channels, 4, 3, 72, 3, 3))
    with tw.force("winograd", pixels=192):
        check_conv(x, w, **ALLOWED)


@pytest.mark.parametrize("spoiled", range(2), ids=["input", "weight"])
def test_an_inf_or_nan_reaches_only_its_own_outputs(kernels, spoiled):
    x, w, _ = kernels.layer(1, 8, 5, 2 if kernels.run else 20, 72, 3, 3)
    plant([x, w][spoiled], random.Random(spoiled), count=2)
    check_forward(x, w, forced(), **ALLOWED)
    check_input_gradient(x.new_empty(1, 72, *x.shape[2:]), w.transpose(0, 1), x, forced(), **ALLOWED)


def test_it_needs_the_permission():
    assert "winograd" not in {plan.kernel for plan in tw.explain(tw.conv2d, *large_layer())}
    assert tw.explain(tw.conv2d, *large_layer(), winograd=True)[0].kernel == "winograd"
    with tw.force("winograd"), pytest.raises(ValueError, match="it needs winograd=True"):
        tw.explain(tw.conv2d, *large_layer())
    with pytest.raises(TypeError, match="winograd must be True or False, not 'no'"):
        tw.conv2d(*large_layer(), winograd="no")


def test_a_winner_that_had_the_permission_is_not_used_without_it(empty_cache):
    for keywords, is_shared in (({}, False), ({"stride": 2}, True)):
        last = tw.explain(tw.conv2d, *large_layer(), winograd=True, **keywords)[-1]
        store.save(last.problem, last.chip, store.Winner(last.kernel, last.config, 12.5))
        assert tw.explain(tw.conv2d, *large_layer(), winograd=True, **keywords)[0].measured_us == 12.5
        assert (tw.explain(tw.conv2d, *large_layer(), **keywords)[0].measured_us == 12.5) == is_shared


def test_other_chips_and_types_ignore_the_permission():
    assert tw.explain(tw.conv2d, *large_layer(torch.float32), winograd=True)[0].kernel != "winograd"
    for target in ("host", "sm80", "gfx942"):
        with Place(target) as place:
            check_conv(*place.layer(1, 8, 4, 4, 8, 3, 3), **ALLOWED)


def step(place, call):
    """A layer's result and its input's gradient, where `winograd` is preferred."""
    x, w, _ = place.layer(1, 72, 3, 2, 72, 3, 3)
    x.requires_grad_()
    gradient, wide = place.image(1, 72, 3, 2), x.detach().double().requires_grad_()
    (exact := exact_conv(wide, w.detach(), padding=1)).backward(gradient.double())
    with tw.prefer("winograd"):
        (y := call(x, w)).backward(gradient)
    assert_close(y, exact)
    assert_close(x.grad, wide.grad)


def layer(x, w):
    return nn.functional.conv2d(x, w, padding=1)


def test_autograd_passes_the_permission_on():
    with Place("emulator") as place:
        step(place, lambda x, w: tw.conv2d(x, w, **ALLOWED))
    assert [each.kernel for each in place.run.launches].count("tw_winograd") == 2


def test_enable_takes_the_permission_and_gives_it_back(kernels, tmp_path):
    try:
        for winograd in (True, False):
            tw.enable(winograd=winograd)
            step(kernels, layer)
    finally:
        tw.disable()
    assert ["winograd" in each.why for each in tw.report() if each.dtype == "float16"] == [True, True, False, False]
    tw.report().save(tmp_path / "report.csv")
    saved = problems.read([str(tmp_path / "report.csv")])
    assert [case.op_call.options["winograd"] for case in saved] == [True, True, False, False]


def test_the_backend_takes_the_permission(kernels):
    for winograd in (True, False):
        torch.compiler.reset()
        seen.clear()
        step(kernels, torch.compile(layer, backend="tilewright", options={"winograd": winograd}))
        assert sum("winograd" in each.why for each in tw.report()) == 2 * winograd

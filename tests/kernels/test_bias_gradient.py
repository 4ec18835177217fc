"""The bias's gradient as part of the weight's, which `enable` and the backend ask for."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import Place, assert_close, channels_first, enabled, exact_conv, guarded_allocations
from torch import nn

import tilewright as tw
from tilewright.ops.execute import call
from tilewright.records import seen
from tilewright.tiles.direct.box_sums import WgradSpec
from tilewright.torch.layer import Layer, dense_result, weight_and_bias


def check(place, sizes, kernel, settings, last=True, stride=1, spoiled=False):
    """Gives the names of the kernels that the plan launches."""
    n, groups, channels, filters, size, taps = sizes
    x, w = place.image(n, groups * channels, *size), place.image(groups * filters, channels, *taps)
    leaf, rank = w.double().requires_grad_(), len(size)
    y = exact_conv(x, leaf, groups=groups, stride=stride, padding=1)
    gradient = place.image(*y.shape)
    if spoiled:
        gradient[(0, 1, *[0] * rank)] = math.inf
    x, gradient = (x, gradient) if last else channels_first(x, gradient)
    layer = Layer(x, w, [stride] * rank, [1] * rank, [1] * rank, False, [0] * rank, groups)
    request = (
        layer.weight_and_bias_call(True).with_options(out_layout="NHWC" if last else "NCHW").request([gradient, x])
    )
    with tw.force(kernel, **settings), guarded_allocations():
        of_weight, of_bias = weight_and_bias(call.execute(*request), dense_result(w.shape, last))
        plan = call.plans(request[0], request[2], None)[0]
    finite = [each for each in range(groups * filters) if not (spoiled and each == 1)]
    assert_close(of_weight[finite], torch.autograd.grad(y, leaf, gradient.double())[0][finite])
    assert_close(of_bias[finite], gradient.double().sum([0, *range(2, rank + 2)])[finite])
    assert of_bias[1].isposinf() == spoiled
    return [launch.kernel.name for launch in plan.launches]


@pytest.mark.parametrize(
    ("kernel", "sizes", "settings"),
    [
        ("im2col", (2, 1, 32, 72, (7, 9), (3, 3)), {"filters": 128, "pixels": 64, "multicast": "none"}),
        ("im2col", (9, 1, 16, 200, (6, 6), (1, 1)), {"pixels": 224, "splits": 2}),
        ("im2col", (2, 1, 96, 96, (5, 5), (2, 2)), {"pixels": 96, "multicast": "filters"}),
        ("im2col", (1, 1, 48, 24, (3, 5, 6), (2, 3, 2)), {"multicast": "pixels", "pingpong": True}),
        ("im2col", (1, 2, 32, 40, (90,), (4,)), {"on_rows": "pixels"}),
        ("patch_gradient", (2, 1, 40, 24, (7, 7), (3, 3)), {}),
        ("patch_gradient", (3, 1, 3, 20, (12, 34), (5, 5)), {"splits": 3}),
        ("patch_gradient", (2, 12, 1, 1, (9, 16), (3, 3)), {}),
        ("patch_gradient", (1, 3, 4, 12, (3, 4, 9), (2, 2, 3)), {}),
    ],
)
def test_these_kernels_sum_it_on_their_way(kernels, kernel, sizes, settings):
    assert "tw_bias_sums" not in check(kernels, sizes, kernel, settings | {"chunks": 0}, spoiled=True)


def test_channels_first_groups_with_a_stride(kernels):
    sizes = 2, 6, 2, 2, (9, 16), (3, 3)
    assert "tw_bias_sums" not in check(kernels, sizes, "patch_gradient", {}, last=False, stride=2)


def test_a_long_sum_is_added_to_its_part_in_rounds(kernels, monkeypatch):
    monkeypatch.setattr(WgradSpec.of.__func__, "__defaults__", (128,))
    check(kernels, (3, 1, 8, 8, (12, 16), (3, 3)), "patch_gradient", {"splits": 2, "chunks": 0})


@pytest.mark.parametrize("last", [True, False], ids=["channels-last", "channels-first"])
@pytest.mark.parametrize(
    ("kernel", "sizes"),
    [
        ("portable", (5, 1, 5, 37, (9, 12), (3, 2))),
        ("banded_gradient", (2, 5, 1, 1, (9, 16), (5, 5))),
        ("depthwise_gradient", (2, 6, 1, 1, (40,), (3,))),
    ],
)
def test_the_others_are_followed_by_a_pass(anywhere, kernel, sizes, last):
    assert "tw_bias_sums" in check(anywhere, sizes, kernel, {}, last, spoiled=True)


def test_a_plan_in_chunks_sums_it_once(kernels):
    assert check(kernels, (2, 1, 16, 8, (5, 7), (3, 3)), "im2col", {"chunks": 1}, last=False).count("tw_bias_sums") == 1


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["im2col", "patch_gradient", "portable"])
def test_a_million_positive_terms(kernel):
    place = Place("gpu")
    x, gradient = (place.image(1, 16, 1024, 1024).abs() / 32 for _ in range(2))
    both = Layer(x, x.new_empty(16, 16, 1, 1), [1, 1], [0, 0], [1, 1], False, [0, 0], 1).weight_and_bias_call(True)
    with tw.force(kernel):
        assert_close(call.execute(*both.request([gradient, x]))[-16:], gradient.double().sum((0, 2, 3)))


@pytest.mark.parametrize("way", ["enable", "backend"])
def test_a_models_gradients(kernels, way, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    monkeypatch.setattr("torch._inductor.decomposition.is_gpu", lambda device: True)
    seen.clear()
    torch.compiler.reset()
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.Conv2d(16, 16, 3, groups=16)).to(kernels.device, torch.float16)
    model, x = model.to(memory_format=torch.channels_last), kernels.image(2, 8, 7, 7)
    leaves = [each.detach().double().requires_grad_() for each in model.parameters()]
    F.conv2d(F.conv2d(x.double(), *leaves[:2]), *leaves[2:], groups=16).sum().backward()
    if way == "enable":
        with enabled():
            model(x).sum().backward()
    else:
        torch.compile(model, backend="tilewright")(x).sum().backward()
        assert [each.operation for each in tw.report()].count("conv2d_weight_and_bias") == 2
    for ours, exact in zip(model.parameters(), leaves, strict=True):
        assert (ours.grad - exact.grad).norm() < 2e-3 * exact.grad.norm()
    assert len({each.grad.untyped_storage().data_ptr() for each in model.parameters()}) == 4

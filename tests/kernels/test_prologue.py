"""A convolution's prologue."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fusion import check_fused, snake, through_prologue
from support import Place, assert_close, by_kind, channels_first, convolution

import tilewright as tw


@pytest.mark.parametrize(
    ("sizes", "first", "terms", "keywords"),
    [
        (
            (2, 16, 5, 6, 8, 3, 3),
            False,
            {"in_scale": (2, 16), "in_shift": (2, 16)},
            {"padding": 1, "statistics": "sample"},
        ),
        ((2, 16, 3, 4, 8, 1, 1), False, {"in_scale": (2, 16)}, {"bias": True, "alpha": "number", "residual": "whole"}),
        ((16, 4, 7, 4, 3), True, {"in_shift": (4,)}, {"padding": 2, "padding_mode": "reflect"}),
        ((1, 4, 2, 3, 3, 4, 2, 2, 2), True, {}, {"out": True}),
    ],
)
def test_it_comes_before_the_padding(anywhere, sizes, first, terms, keywords):
    x, w, _ = anywhere.layer(*sizes)
    prologue = {name: anywhere.randn(*shape, dtype=torch.float32) for name, shape in terms.items()}
    prologue["in_activation"] = snake if first else "sigmoid"
    check_fused(anywhere, *(channels_first(x, w) if first else (x, w)), prologue=prologue, **keywords)


@pytest.mark.parametrize(
    ("sizes", "terms", "keywords"),
    [
        ((2, 72, 11, 13, 72, 3, 3), {"in_scale": (2, 72), "in_shift": (2, 72)}, {"padding": 1, "statistics": "sample"}),
        (
            (1, 24, 3, 5, 9, 16, 3, 2, 3),
            {"in_shift": (24,)},
            {"padding": 1, "dilation": (1, 2, 1), "residual": "whole"},
        ),
        ((3, 16, 6, 7, 64, 1, 1), {"in_scale": (3, 16)}, {"bias": True}),
        ((2, 32, 150, 64, 7), {}, {"padding": 9, "dilation": 3, "statistics": "channel"}),
    ],
)
def test_in_the_loader(kernels, sizes, terms, keywords, sample):
    """A sigmoid would make halves of the zeros. A GPU needs more samples for a block to take several tiles."""
    samples = sizes[0] * (1 if kernels.run else 50)
    x, w, _ = kernels.layer(samples, *sizes[1:])
    prologue = {name: kernels.randn(*[samples, shape[-1]][-len(shape) :]) for name, shape in terms.items()}
    prologue["in_activation"] = "sigmoid"
    window = {name: each for name, each in keywords.items() if name not in ("residual", "bias")}
    with tw.force("halo", prologue_in_loader=True):
        kinds = by_kind(tw.explain(convolution(w), x, w, **prologue, **window))
    for plan, *_ in sample(kinds[:: len(kinds) // 6 + 1], 1):
        assert "tw_prologue" not in [each.kernel.name for each in plan.launches]
        chosen = {name: plan.config[name] for name in ("on_rows", "pingpong", "multicast", "prologue_in_loader")}
        with tw.force("halo", **chosen):
            check_fused(kernels, x, w, prologue=prologue, **keywords)


def test_the_loader_and_the_pass_give_the_same_bits(kernels):
    (x, w, _), terms = kernels.layer(1, 16, 5, 6, 64, 3, 3), kernels.randn(2, 16, dtype=torch.float32)
    results = []
    for in_loader in (False, True):
        with tw.force("halo", prologue_in_loader=in_loader, filters=64, pixels=64):
            results.append(tw.conv2d(x, w, padding=1, in_scale=terms[0], in_shift=terms[1], in_activation="silu"))
    assert torch.equal(*results)


def test_numpy_arrays_with_no_samples_or_no_channels():
    x, w, ones = np.ones((2, 3), np.float32), np.ones((1, 2, 1), np.float32), np.ones(2, np.float32)
    with tw.emulate("gfx942"):
        assert tw.conv1d(x, w, in_shift=ones).tolist() == [[4, 4, 4]]
        assert not tw.conv1d(x[:0], w[:, :0], in_scale=ones[:0]).any()


def test_warmup_gives_the_true_result(kernels):
    (x, w, _), results = kernels.layer(1, 8, 3, 3, 8, 1, 1), []
    tw.warmup(lambda: results.append(tw.conv2d(x, w, in_activation="relu")))
    assert_close(results[0], F.conv2d(x.double().relu(), w.double()))


USES = {
    "gradients": lambda function, *tensors: torch.autograd.grad(function(*tensors).sin().sum(), tensors),
    "jvp": lambda function, *tensors: torch.func.jvp(function, tensors, tensors)[1],
    "torch.compile": lambda function, *tensors: torch.compile(function, backend="aot_eager", fullgraph=True)(*tensors),
}


@pytest.mark.parametrize("use", USES)
def test_with_the_rest_of_pytorch(use):
    x, w, _ = Place("host").layer(2, 3, 5, 4, 4, 2, 2, dtype=torch.float32)
    tensors = [each.requires_grad_() for each in (x, w, torch.randn(2, 3), torch.randn(3))]

    def ours(x, w, scale, shift):
        x = x.movedim(1, -1)
        return tw.conv2d(x, w, padding=1, in_layout="NHWC", in_scale=scale, in_shift=shift, in_activation="silu")

    def theirs(x, w, scale, shift):
        return F.conv2d(through_prologue(x, scale, shift, "silu"), w, padding=1)

    torch.testing.assert_close(USES[use](ours, *tensors), USES[use](theirs, *tensors))


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"in_scale": torch.ones(3)}, r"in_scale must have shape \(4,\) or \(2, 4\)"),
        ({"in_shift": torch.ones(4).int()}, "in_shift must be"),
        ({"in_shift": 2.0}, "in_shift must be a PyTorch"),
        ({"in_activation": "mish"}, "activation must be"),
    ],
)
def test_bad_input(changes, message, needs_gradient):
    with pytest.raises((ValueError, TypeError), match=message):
        tw.conv2d(torch.ones(2, 4, 4, 4, requires_grad=needs_gradient), torch.ones(4, 4, 1, 1), **changes)

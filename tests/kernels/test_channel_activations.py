"""Activations with terms for each channel or sums over the channels, and the preactivation as a second output."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fusion import CHANNEL_ACTIVATIONS, check_fused
from support import Place, by_kind, channels_first

import tilewright as tw


def in_epilogue(sample, kernel, turn):
    """Takes another kind of config in each turn."""

    def force(plans):
        kinds = by_kind(each for each in plans if each.kernel == kernel and each.config["activation_in_epilogue"])
        (plan, *_), *_ = sample(kinds[turn::4] or kinds, 1)
        assert "tw_activate" not in [each.kernel.name for each in plan.launches]
        return tw.force(kernel, **plan.config)

    return force


@pytest.mark.parametrize("activation", CHANNEL_ACTIVATIONS)
def test_each_activation(anywhere, activation):
    x, w, _ = anywhere.layer(2, 8, 5, 6, 20, 3, 3)
    check_fused(anywhere, x, w, bias=True, activation=activation)
    check_fused(anywhere, x[0, 0], w.flatten(1).T[:6], product=True, activation=activation)


@pytest.mark.parametrize(
    ("kernel", "filters", "activation", "keywords"),
    [
        ("halo", 88, "rms_norm and silu", {"preactivation": True, "residual": "whole", "statistics": "sample"}),
        ("im2col", 136, "layer_norm", {"residual": "whole", "out": True}),
        ("halo", 72, "learned snake", {"preactivation": True, "residual": "whole", "statistics": "channel"}),
        ("im2col", 128, "relu", {"preactivation": True}),
        ("im2col", 12, "a function with a sum", {"preactivation": True, "out_layout": "NC8HW8"}),
    ],
)
def test_in_the_epilogue(kernels, kernel, filters, activation, keywords, sample):
    x, w, _ = kernels.layer(2 if kernels.run else 90, 16, 11, 13, filters, 1, 3)
    for turn in sample(range(4), 1):
        check_fused(
            kernels, x, w, bias=True, activation=activation, force=in_epilogue(sample, kernel, turn), **keywords
        )


@pytest.mark.parametrize("where", ["sm90", "gfx942", "vortex8", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("filters", "first", "keywords"),
    [
        (264, False, {"activation": "rms_norm and silu", "residual": "in place"}),
        (6, True, {"activation": "layer_norm", "preactivation": True, "statistics": "sample"}),
        (4, False, {"activation": "a function with a sum", "groups": 4, "out_layout": "NC8HW8"}),
    ],
)
def test_as_a_pass(where, filters, first, keywords):
    with Place(where) as place:
        x, w, _ = place.layer(2, 4, 3, 4, filters, 1, 2, dtype=torch.float32 if "vortex" in where else torch.float16)
        w = w[:, : 4 // keywords.get("groups", 1)]
        check_fused(place, *(channels_first(x, w) if first else (x, w)), **keywords)


@pytest.mark.parametrize("activation", ["prelu", "rms_norm and silu"])
@pytest.mark.parametrize(("taps", "first"), [(2, False), (3, True)])
def test_after_a_transposed_layer(anywhere, activation, taps, first):
    x, w, _ = anywhere.layer(1, 8, 3, 4, 8, taps, taps)
    operands = channels_first(x, w) if first else (x, w)
    check_fused(anywhere, *operands, transposed=True, stride=2, bias=True, activation=activation, preactivation=True)


USES = {
    "gradients": lambda function, *tensors: torch.autograd.grad(sum(map(torch.sum, function(*tensors))), tensors),
    "jvp": lambda function, *tensors: torch.func.jvp(function, tensors, tensors)[1],
    "torch.compile": lambda function, *tensors: torch.compile(function, backend="aot_eager", fullgraph=True)(*tensors),
}


@pytest.mark.parametrize("use", USES)
def test_with_the_rest_of_pytorch(use):
    x, w, _ = Place("host").layer(2, 3, 5, 4, 4, 2, 2, dtype=torch.float32)
    tensors = [each.requires_grad_() for each in (x, w, torch.randn(4), torch.randn(4))]

    def ours(x, w, gain, slope):
        return tw.conv2d(x, w, activation=(("rms_norm", gain), ("leaky_relu", slope)), preactivation=True)

    def theirs(x, w, gain, slope):
        y = F.conv2d(x, w)
        return F.prelu(F.rms_norm(y.movedim(1, -1), [4], gain, 1e-5).movedim(-1, 1), slope), y

    torch.testing.assert_close(USES[use](ours, *tensors), USES[use](theirs, *tensors), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"activation": ("snake", torch.ones(3))}, r"an activation's parameter must be a number, or have shape \(4,\)"),
        ({"activation": (lambda x, *terms: x, *[torch.ones(4)] * 4)}, "at most 3 arrays"),
        ({"activation": ("snake", "term_0")}, "numbers or arrays"),
        ({"activation": lambda x: np.sum(x)}, "needs axis=-1 and keepdims=True"),
        ({"activation": "rms_norm", "out_dtype": torch.int8}, "sums over its channels"),
        ({"in_activation": "rms_norm"}, "in_activation must be a function of one value"),
        ({"preactivation": "yes"}, "preactivation must be True or False"),
    ],
)
def test_bad_input(changes, message, needs_gradient):
    with pytest.raises((ValueError, TypeError), match=message):
        tw.conv2d(torch.ones(2, 4, 4, 4, requires_grad=needs_gradient), torch.ones(4, 4, 1, 1), **changes)

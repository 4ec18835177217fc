"""Checks a norm, forward and backward, against float64."""

import torch
import torch.nn.functional as F
from support import TOLERANCES, assert_close, guarded_allocations

from tilewright.autograd.derivatives import activate
from tilewright.autograd.norms import NORM, as_text
from tilewright.ops.describe import OPERATIONS
from tilewright.ops.describe.norm import NormOptions
from tilewright.ops.execute import call
from tilewright.ops.op_call import OpCall
from tilewright.ops.request import DEFAULTS
from tilewright.problem import activations
from tilewright.problem.derivative import derivative


def exact_norm(options, x, weight, bias, residual, running=(None, None)):
    if options.across_samples:
        y = torch.batch_norm(x, weight, bias, *running, True, 0.25, 1e-5, False)
    else:
        y = torch.group_norm(x.contiguous(), options.groups, weight, bias)
    y = y if residual is None else y + residual
    return activate(options.activation, y) if options.activation else y


def norm_operands(place, shape, last, dtype, has_terms=True, has_residual=False):
    """The input, weight, bias and residual, and the output's gradient. Each channel has a mean of its own."""

    def image():
        return (place.image if last else place.randn)(*shape, dtype=dtype)

    x = image().add_(place.randn(shape[1], *[1] * (len(shape) - 2), dtype=dtype))
    terms = [place.randn(shape[1], dtype=dtype) if has_terms else None for _ in range(2)]
    return x, *terms, image() if has_residual else None, image()


def check_norm(groups, *tensors, activation=None):
    """With no `groups` it is a batch norm. The tensors are those of `norm_operands`."""
    *given, gradient = tensors
    options = NormOptions(groups or gradient.shape[1], not groups, activation)
    ours, wide = (
        [each if each is None else each.detach().to(dtype or each.dtype).requires_grad_() for each in given]
        for dtype in (None, torch.float64)
    )
    running = [None if groups else gradient.new_full(gradient.shape[1:2], 2, dtype=torch.float32) for _ in range(2)]
    updated = [each if each is None else each.double() for each in running]
    exact = exact_norm(options, *wide, updated)
    exact.backward(gradient.double())
    with guarded_allocations():
        y, _, _, *new_running = NORM(*ours, *running, 1e-5, None if groups else 0.25, as_text(options))
        y.backward(gradient)
    assert_close(y, exact)
    for actual, expected in zip(new_running, updated, strict=False):
        assert_close(actual, expected)
    for actual, expected in zip(ours, wide, strict=True):
        if actual is not None:
            # A gradient may cancel to far less than its terms.
            scale = max(expected.grad.norm(), gradient.double().norm() / 4)
            assert (actual.grad - expected.grad).norm() <= TOLERANCES[actual.dtype] * scale
    return y


def norm_sums_call(x, w, gradient, groups, across_samples, **others):
    """An input gradient that also gives a norm's backward sums, as the backend asks for it, and those sums."""
    grouped = x.double().unflatten(1, (groups, -1))
    variance, mean = torch.var_mean(grouped, [0, 2, 3, 4][not across_samples :], correction=0, keepdim=True)
    weight, bias = torch.randn(2, x.shape[1], device=x.device)
    terms = {"norm_mean": mean.float().squeeze(), "norm_rstd": variance.rsqrt().float().squeeze()}
    options = DEFAULTS | {"size": tuple(x.shape), "stride": 1, "padding": w.shape[2] // 2, "dilation": 1, "groups": 1}
    options |= others
    slope, further = derivative(activations.named("silu")), terms | {"norm_weight": weight, "norm_bias": bias}
    structure, numbers, arrays, _ = OpCall(OPERATIONS["conv2d_input"], options, slope, further=further).request(
        [gradient, w, None, None, x]
    )

    def check():
        stored, view, _ = call.execute(structure, numbers, arrays, "ieee")
        assert_close(stored, F.conv_transpose2d(gradient.double(), w.double(), padding=options["padding"]))
        normed = ((grouped - mean) * variance.rsqrt()).flatten(1, 2)
        before = torch.ops.aten.silu_backward(stored.double(), normed * weight[:, None, None] + bias[:, None, None])
        exact = torch.stack([before, before * normed], -1).sum([0, 2, 3][not across_samples :])
        assert (view._base[..., :2] - exact).norm() <= 2e-5 * exact.norm()

    return call.plans(structure, arrays, "ieee"), check

"""Runs a call with any epilogue, and checks it against float64 and the bytes around its output."""

import contextlib

import numpy as np
import torch
import torch.nn.functional as F
from support import (
    among_nans,
    assert_close,
    assert_rounded_once,
    convolution,
    exact_conv,
    exact_transposed,
    guarded_allocations,
)

import tilewright as tw


def snake(x):
    """It has no jump, over which a rounding could carry an argument."""
    return x + np.sin(0.5 * x) ** 2 * (x > 0)


# Each beside PyTorch's form of it.
ACTIVATIONS = {
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    ("leaky_relu", 0.2): lambda x: F.leaky_relu(x, 0.2),
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "hardswish": F.hardswish,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "snake": lambda x: x + torch.sin(x) ** 2,
    snake: lambda x: x + torch.sin(0.5 * x) ** 2 * (x > 0),
}


def pixel_norm(x, gain):
    return x / np.maximum(np.sqrt(np.sum(x * x, axis=-1, keepdims=True)), 1e-12) * gain


# From two arrays with a value for each channel, our spelling; and PyTorch's form, with the channels last.
CHANNEL_ACTIVATIONS = {
    "prelu": (lambda a, _: ("leaky_relu", a), lambda x, a, _: torch.where(x > 0, x, a * x)),
    "learned snake": (lambda _, b: ("snake", b), lambda x, _, b: x + torch.sin(b * x) ** 2 / b),
    "rms_norm and silu": (
        lambda a, _: (("rms_norm", a), "silu"),
        lambda x, a, _: F.silu(F.rms_norm(x, a.shape, a, 1e-5)),
    ),
    "layer_norm": (lambda a, b: ("layer_norm", a, b, 1e-3), lambda x, a, b: F.layer_norm(x, a.shape, a, b, 1e-3)),
    "a function with a sum": (lambda a, _: (pixel_norm, a), lambda x, a, _: F.normalize(x, dim=-1) * a),
}


def pitched(tensor):
    """The same order in memory, as an aligned slice of a buffer that is larger in every dimension."""
    order = sorted(range(tensor.dim()), key=lambda d: -tensor.stride(d))
    return among_nans(tensor, order, [16 if d == order[-1] else 1 for d in range(tensor.dim())])


def stored(logical, layout):
    return tw.to_layout(logical, layout) if layout else logical


@contextlib.contextmanager
def nothing_written_around(out):
    storage = torch.empty(0, dtype=torch.uint8, device=out.device).set_(out.untyped_storage())
    before, values = storage.clone(), out.clone()
    yield
    result = out.clone()
    out.copy_(values)
    assert torch.equal(storage, before)
    out.copy_(result)


def through_prologue(x, in_scale=None, in_shift=None, in_activation=None):
    """Rounded to the input's type."""
    value, each_channel = x.double(), (..., *[None] * (x.dim() - 2))
    value = value if in_scale is None else value * in_scale[each_channel]
    value = value if in_shift is None else value + in_shift[each_channel]
    return (ACTIVATIONS[in_activation](value) if in_activation else value).to(x.dtype)


def assert_statistics_of(y, statistics, mean, variance):
    """They are those of the values as they were stored. The variance may be off by what the mean's last bit makes."""
    values = y.double().flatten(2)
    exact_variance, exact_mean = torch.var_mean(values, (0, 2) if statistics == "channel" else 2, correction=0)
    assert (mean.shape, variance.shape, mean.dtype) == (exact_mean.shape, exact_mean.shape, torch.float32)
    slack = 2e-5 * exact_variance.sqrt() + 3e-7 * exact_mean.abs()
    assert ((mean - exact_mean).abs() <= slack).all()
    assert ((variance - exact_variance).abs() <= 2 * slack * exact_variance.sqrt() + slack**2).all()


def check_fused(
    place,
    x,
    w,
    *,
    product=False,
    transposed=False,
    bias=False,
    alpha=None,
    residual=None,
    activation=None,
    out=False,
    out_dtype=None,
    in_layout=None,
    out_layout=None,
    statistics=None,
    preactivation=False,
    prologue=None,
    arrange=lambda tensor: tensor,
    force=lambda plans: contextlib.nullcontext(),
    precision="ieee",
    **window,
):
    """`alpha` is "number" or "array", and `residual` is "whole", "broadcast" or "in place". `arrange` lays out `out`
    and the residual, and `force` chooses among the plans."""
    if precision == "tf32" and out_dtype and out_dtype.itemsize == 1:
        # Each 8-bit output must be the nearest value, so the operands get no more digits than TF32 keeps.
        for operand in (each for each in (x, w) if each.dtype == torch.float32):
            operand.copy_(operand.half())
    seen = through_prologue(x, **prologue) if prologue else x
    exact = x.double() @ w.double() if product else (exact_transposed if transposed else exact_conv)(seen, w, **window)
    along = exact.dim() - 1 if product else 1
    filters, each_filter = exact.shape[along], [-1 if d == along else 1 for d in range(exact.dim())]
    dtype = out_dtype or (x.dtype if x.itemsize > 1 else torch.int32 if x.dtype == torch.int8 else torch.float32)
    term_dtype = torch.int32 if dtype == torch.int32 else x.dtype if x.itemsize > 1 else torch.float32
    keywords = {"activation": activation, "out_dtype": out_dtype, "in_layout": in_layout, "out_layout": out_layout}

    def like_output(shape):
        return place.randn(*shape, dtype=dtype) if product else place.image(*shape, dtype=dtype)

    # Scaled sums are of the same size as the other terms, or for an int8 output large enough to saturate.
    size = max(exact.square().mean().sqrt().item(), 1e-3) / (60 if dtype == torch.int8 else 1)
    if dtype != torch.int32 and (alpha == "number" or (not alpha and x.dtype == torch.int8)):
        keywords["alpha"] = 1 / size
    elif alpha == "number":
        keywords["alpha"] = -3
    elif alpha:
        scales = (
            place.randn(filters, dtype=torch.int32) if dtype == torch.int32 else place.randn(filters).float() / size
        )
        keywords["alpha"] = among_nans(scales[:, None], [0, 1], (1, 1))[:, 0]
    scale = keywords.get("alpha", 1)
    exact = exact * (scale.double().view(each_filter) if alpha == "array" else scale)
    if bias:
        keywords["bias"] = among_nans(place.randn(filters, 1, dtype=term_dtype), [0, 1], (1, 1))[:, 0]
        exact = exact + keywords["bias"].double().view(each_filter)
    if residual:
        values = like_output(
            [n if residual != "broadcast" or d in (0, along) else 1 for d, n in enumerate(exact.shape)]
        )
        keywords |= {"residual": arrange(stored(values, out_layout)), "beta": 2 if dtype == torch.int32 else -0.5}
        exact = exact + keywords["beta"] * values.double()
    if residual == "in place":
        keywords["out"] = keywords["residual"]
    elif out:
        keywords["out"] = arrange(stored(like_output(exact.shape), out_layout))
    argument = exact
    if activation in CHANNEL_ACTIVATIONS:
        terms = [place.randn(filters, dtype=each).abs() + 0.5 for each in (term_dtype, torch.float32)]
        ours, theirs = CHANNEL_ACTIVATIONS[activation]
        keywords["activation"] = ours(*terms)
        exact = theirs(exact.movedim(along, -1), *(each.double() for each in terms)).movedim(-1, along)
    elif activation:
        exact = ACTIVATIONS[activation](exact)
    keywords |= {"preactivation": True} if preactivation else {}

    function, operands = tw.matmul if product else convolution(w, transposed), (stored(x, in_layout), w)
    keywords |= (
        {"precision": precision, **window} | ({"statistics": statistics} if statistics else {}) | (prologue or {})
    )
    guard = nothing_written_around(keywords["out"]) if "out" in keywords else contextlib.nullcontext()
    with force(tw.explain(function, *operands, **keywords)), guarded_allocations(), guard:
        y = function(*operands, **keywords)
    y, *moments = y if statistics or preactivation else [y]
    if preactivation:
        kept = moments.pop(0)
        assert_close(tw.from_layout(kept, out_layout, filters) if out_layout else kept, argument, precision)
    assert y is keywords.get("out", y)
    assert y.dtype == dtype
    if out_layout:
        y, padding = tw.from_layout(y, out_layout).tensor_split([filters], along)
        assert not padding.double().any()
    if statistics:
        assert_statistics_of(y, statistics, *moments)
    if window.get("winograd"):
        # Its transforms round, so the activation's argument already has an error in proportion to the sums.
        assert_close(y, exact, largest_sum=argument.abs().max())
        return y
    # Hopper's fp8 sums are no closer than TF32's products.
    rough = (x.dtype == torch.float32 and precision == "tf32") or (x.itemsize == 1 and x.is_floating_point())
    assert_rounded_once(y, exact, "tf32" if rough else None)
    return y

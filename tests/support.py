"""Operands and float64 checks, shared by the tests."""

import contextlib
import math
import os
import shlex
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.ops.execute import call, norm_call, saved_calls
from tilewright.runtime.arrays import PyTorch

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
TOLERANCES = {torch.float16: 1e-3, torch.bfloat16: 6e-3, torch.float32: 1e-5, "tf32": 2e-3}


class Place(contextlib.ExitStack):
    """The host path, the GPU, or the emulator: for Hopper, or for the target that is named."""

    def __init__(self, name):
        super().__init__()
        self.name, self.device = name, "cuda" if name == "gpu" else "cpu"
        emulated = name not in ("host", "gpu")
        self.run = self.enter_context(tw.emulate("sm90" if name == "emulator" else name)) if emulated else None
        torch.manual_seed(0)

    def randn(self, *shape, dtype=torch.float16, scale=1.0):
        """Integers spread over most of int8, whatever the scale."""
        values = torch.randn(shape, device=self.device)
        return (values * scale if dtype.is_floating_point else (values * 50).clamp(-128, 127)).to(dtype)

    def image(self, n, c, *size, dtype=torch.float16, scale=1.0):
        """Channels-last."""
        return self.randn(n, *size, c, dtype=dtype, scale=scale).movedim(-1, 1)

    def layer(self, *sizes, dtype=torch.float16):
        """Input, weight and bias, from (N, C, *size, K, *taps)."""
        rank = (len(sizes) - 3) // 2
        (n, c, *size), (k, *taps) = sizes[: rank + 2], sizes[rank + 2 :]
        weight = self.image(k, c, *taps, dtype=dtype, scale=max(math.prod((c, *taps)), 1) ** -0.5)
        return self.image(n, c, *size, dtype=dtype), weight, self.randn(k, dtype=dtype)


def python(*arguments, cwd, gpu=False, **environment):
    """In a process of its own, which finds the package even where that is not installed."""
    environment = (
        os.environ
        | {"PYTHONPATH": os.pathsep.join([str(ROOT / "src"), *filter(None, [os.getenv("PYTHONPATH")])])}
        | environment
    )
    environment |= {} if gpu else {"CUDA_VISIBLE_DEVICES": ""}
    words = [sys.executable, *map(str, arguments)]
    return subprocess.run(words, cwd=cwd, env=environment, capture_output=True, text=True, check=False)


def command(line, cwd, gpu=False):
    return python("-m", "tilewright", *shlex.split(line), cwd=cwd, gpu=gpu)


def channels_first(*tensors):
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


def among_nans(tensor, order, margins):
    """A copy that is a view into a buffer of set bits, which are NaNs. `order` lists dimensions, the slowest first."""
    outer = [tensor.shape[d] + 2 * margins[d] for d in order]
    buffer = torch.empty(outer, dtype=tensor.dtype, device=tensor.device)
    buffer.untyped_storage().fill_(255)
    view = buffer.permute([order.index(d) for d in range(len(order))])
    for dimension, margin in enumerate(margins):
        view = view.narrow(dimension, margin, tensor.shape[dimension])
    return view.copy_(tensor)


def forget_calls():
    for cached in (call._prepare, norm_call._prepare, norm_call.prepared_norm):
        cached.cache_clear()
    saved_calls.made.clear()


@contextlib.contextmanager
def guarded_allocations(guard_bytes=4096):
    """Puts outputs and workspaces inside NaN-filled buffers, and checks afterwards that the bytes around are whole."""
    buffers = []

    def allocator(kind, tensor, device):
        def allocate():
            buffers.append(torch.full([tensor.bytes + 2 * guard_bytes], 255, dtype=torch.uint8, device=device))
            inner = buffers[-1][guard_bytes:-guard_bytes].view(getattr(torch, tensor.dtype))
            return inner.as_strided(tensor.shape, tensor.strides)

        return allocate

    forget_calls()
    with mock.patch.object(PyTorch, "allocator", allocator):
        yield
    forget_calls()
    for buffer in buffers:
        assert (buffer[:guard_bytes] == 255).all()
        assert (buffer[-guard_bytes:] == 255).all()


def assert_close(actual, exact, precision=None, largest_sum=0):
    """`largest_sum` is for errors that are made before an activation, which may saturate."""
    assert actual.shape == exact.shape
    tolerance = TOLERANCES["tf32" if precision == "tf32" and actual.dtype != torch.bfloat16 else actual.dtype]
    assert (actual.double() - exact).norm() <= tolerance * exact.norm()
    # The norm alone would let one wrong element through in a large output.
    assert (actual.double() - exact).abs().max() <= 4 * tolerance * max(exact.abs().max(), largest_sum)


def assert_rounded_once(actual, exact, precision=None):
    """For any type of output. Eight bits must be the nearest value, but for sums that land beside a tie."""
    if actual.dtype == torch.int32:
        return torch.testing.assert_close(actual.double(), exact, rtol=0, atol=0)
    if actual.dtype.itemsize > 1:
        return assert_close(actual, exact, precision)
    limits = (torch.finfo if actual.dtype.is_floating_point else torch.iinfo)(actual.dtype)
    slack = 2e-3 * exact.square().mean().sqrt()
    low, high = ((exact + side).clamp(limits.min, limits.max) for side in (-slack, slack))
    low, high = ((each if actual.dtype.is_floating_point else each.round()).to(actual.dtype) for each in (low, high))
    assert actual.shape == exact.shape
    assert ((low.double() <= actual.double()) & (actual.double() <= high.double())).all()


def convolution(weight, transposed=False):
    return getattr(tw, f"conv{'_transpose' * transposed}{weight.dim() - 2}d")


def exact_conv(x, w, bias=None, padding=0, padding_mode="zeros", winograd=False, **window):
    rank = w.dim() - 2
    pads = [padding] * rank if isinstance(padding, int) else padding
    sides = [side for pad in reversed(pads) for side in ((pad, pad) if isinstance(pad, int) else pad)]
    padded = F.pad(x.double(), sides, "constant" if padding_mode == "zeros" else padding_mode)
    return getattr(F, f"conv{rank}d")(padded, w.double(), None if bias is None else bias.double(), **window)


def exact_transposed(x, w, padding=0, output_padding=0, **window):
    """The whole result, with zeros after it, cut down by the padding."""
    rank = w.dim() - 2
    pads, extras = ([each] * rank if isinstance(each, int) else each for each in (padding, output_padding))
    pairs = [(pad, pad) if isinstance(pad, int) else pad for pad in pads]
    whole = getattr(F, f"conv_transpose{rank}d")(x.double(), w.double(), **window)
    whole = F.pad(whole, [side for extra in reversed(extras) for side in (0, extra)])
    return whole[..., *(slice(before, -after or None) for before, after in pairs)]


def check_gradients(
    x, w, gradient, which=("input", "weight"), force=lambda plans: contextlib.nullcontext(), precision="ieee", **window
):
    wide = {"input": x.double().requires_grad_(), "weight": w.double().requires_grad_()}
    exact_conv(*wide.values(), **window).backward(gradient.double())
    results, window = [], window | {"precision": precision}
    for name in which:
        function = getattr(tw.grad, f"conv{w.dim() - 2}d_{name}")
        arguments = (x.shape, w, gradient) if name == "input" else (x, w.shape, gradient)
        with force(tw.explain(function, *arguments, **window)), guarded_allocations():
            results.append(function(*arguments, **window))
        assert_close(results[-1], wide[name].grad, precision)
    return results


def check_conv(x, w, bias=None, precision="ieee", **window):
    y = convolution(w)(x, w, bias, precision=precision, **window)
    assert y.dtype == x.dtype
    assert_close(y, exact_conv(x, w, bias, **window), precision)
    return y


def check_matmul(a, b, bias=None, precision="ieee"):
    c = tw.matmul(a, b, bias, precision=precision)
    assert c.dtype == a.dtype
    assert c.is_contiguous()
    exact = a.double() @ b.double()
    assert_close(c, exact if bias is None else exact + (bias if b.dim() > 1 else bias[0]).double(), precision)
    return c


def tile_pixels(plan):
    return plan.config.get("pixels") or plan.config["columns"] * plan.config["rows"]


def has_portable_patch(plan):
    return plan.kernel == "portable" and plan.config["patch_places"] > 0


def by_kind(plans, ignoring=()):
    """The plans for each combination of the settings that choose code paths, the smallest tiles first."""
    sizes, kinds = ("pixels", "stages", "patches", "patch_places", "bands", "splits", *ignoring), {}
    for plan in sorted(plans, key=lambda plan: (tile_pixels(plan), *map(str, plan.config.values()))):
        free = (
            sizes
            if "pixels" in plan.config
            else (*sizes, "filters", "columns", "rows", "samples", "patch_columns", "lead")
        )
        kind = [value for name, value in plan.config.items() if name not in free]
        kind += ["patch"] if has_portable_patch(plan) else []
        kinds.setdefault(str((plan.kernel, plan.config["splits"] > 1, *kind)), []).append(plan)
    return [kinds[kind] for kind in sorted(kinds)]


def one_of_each_kind(plans):
    return [alike[5 * index % len(alike)] for index, alike in enumerate(by_kind(plans))]


def one_plan(plans, choice):
    """Gives each kernel, and then each kind of its configs, the same chance."""
    kernels = sorted({plan.kernel for plan in plans})
    kinds = by_kind(plan for plan in plans if plan.kernel == kernels[choice % len(kernels)])
    alike = kinds[choice // len(kernels) % len(kinds)]
    return alike[choice % len(alike)]


@contextlib.contextmanager
def ieee_convolutions():
    outer, torch.backends.cudnn.conv.fp32_precision = torch.backends.cudnn.conv.fp32_precision, "ieee"
    try:
        yield
    finally:
        torch.backends.cudnn.conv.fp32_precision = outer


@contextlib.contextmanager
def enabled():
    """With fp32 kept to IEEE, so that results can be held to its bound."""
    tw.enable()
    try:
        with ieee_convolutions():
            yield
    finally:
        tw.disable()


def ran_on_ours():
    """How many calls there have been since `enable`. They must all have been ours."""
    assert {record.ran_on for record in tw.report()} == {"tilewright"}
    return sum(record.count for record in tw.report())

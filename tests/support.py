"""Operands and float64 checks, shared by the tests."""

import contextlib
import math
from pathlib import Path

import torch
import torch.nn.functional as F

import tilewright as tw

ROOT = Path(__file__).parent.parent
TOLERANCES = {torch.float16: 1e-3, torch.bfloat16: 6e-3, torch.float32: 1e-5}


class Place(contextlib.ExitStack):
    """The host path, the emulator or the GPU."""

    def __init__(self, name):
        super().__init__()
        self.name, self.device = name, "cuda" if name == "gpu" else "cpu"
        self.run = self.enter_context(tw.emulate("sm90")) if name == "emulator" else None
        torch.manual_seed(0)

    def randn(self, *shape, dtype=torch.float16, scale=1.0):
        return (torch.randn(shape, device=self.device) * scale).to(dtype)

    def image(self, n, c, h, w, dtype=torch.float16, scale=1.0):
        """Channels-last."""
        return self.randn(n, h, w, c, dtype=dtype, scale=scale).permute(0, 3, 1, 2)

    def layer(self, n, c, h, w, k, r, s, dtype=torch.float16):
        """Input, weight and bias."""
        weight = self.image(k, c, r, s, dtype, scale=math.prod((c, r, s)) ** -0.5)
        return self.image(n, c, h, w, dtype), weight, self.randn(k, dtype=dtype)


def among_nans(tensor, order, margins):
    """A copy that is a view into a NaN-filled buffer. `order` lists dimensions from the slowest to the fastest."""
    outer = [tensor.shape[d] + 2 * margins[d] for d in order]
    buffer = torch.full(outer, math.nan, dtype=tensor.dtype, device=tensor.device)
    view = buffer.permute([order.index(d) for d in range(len(order))])
    for dimension, margin in enumerate(margins):
        view = view.narrow(dimension, margin, tensor.shape[dimension])
    return view.copy_(tensor)


def assert_close(actual, exact):
    assert actual.shape == exact.shape
    tolerance = TOLERANCES[actual.dtype]
    assert (actual.double() - exact).norm() <= tolerance * exact.norm()
    # The norm alone would let one wrong element through in a large output.
    assert (actual.double() - exact).abs().max() <= 4 * tolerance * exact.abs().max()


def check_conv(x, w, bias=None, **window):
    y = tw.conv2d(x, w, bias, **window)
    assert y.dtype == x.dtype
    assert_close(y, F.conv2d(x.double(), w.double(), None if bias is None else bias.double(), **window))
    return y


def check_matmul(a, b, bias=None):
    c = tw.matmul(a, b, bias)
    assert c.dtype == a.dtype
    assert c.is_contiguous()
    assert_close(c, a.double() @ b.double() + (0 if bias is None else bias.double()))
    return c


def one_of_each_kind(plans):
    """A plan for each combination of the settings that choose code paths, with tile sizes taken in rotation."""
    kinds = {}
    for plan in plans:
        kind = {name: value for name, value in plan.config.items() if name not in ("pixels", "stages", "patches")}
        kinds.setdefault((plan.kernel, *kind.values()), []).append(plan)
    ordered = [sorted(kinds[kind], key=lambda plan: plan.config["pixels"]) for kind in sorted(kinds)]
    return [alike[5 * index % len(alike)] for index, alike in enumerate(ordered)]

"""Drawn shapes, groups, views, types, epilogues and plans. Operands lie among NaNs, and outputs between guard bytes.

A draw settles what is compiled in, and then runs at several sizes. `--draws 10` takes ten times as many draws.
"""

import random
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from fusion import ACTIVATIONS, CHANNEL_ACTIVATIONS, check_fused
from nonfinite import check_forward, check_input_gradient, check_weight_gradient, plant
from norms import check_norm, norm_operands, norm_sums_call
from support import Place, among_nans, check_gradients, exact_conv, one_plan

import tilewright as tw
from tilewright.targets import H100
from tilewright.targets.capabilities import array_types

# With `--hard`: the draws of each kind, and the sizes of each draw.
HARD_DRAWS, HARD_SIZES = 64, 8

# How many draws of each kind a place gets otherwise.
DRAWS = {"host": 24, "gpu": 24, "emulator": 6, "sm75": 2, "sm80": 2}
DRAWS |= dict.fromkeys(("gfx908", "gfx90a", "gfx942", "vortex8", "vortex32", "vortex8 binary", "vortex32 binary"), 1)
FUSION_DRAWS = {"host": 12, "gpu": 24, "emulator": 2}
LAYOUTS = ["NHWC", *(f"NC{block}HW{block}" for block in (4, 8, 16, 32, 64))]

# The input's type, the weight's, and the precision.
FLOATS = [
    *[(torch.float16, torch.float16, "ieee"), (torch.bfloat16, torch.bfloat16, "ieee")] * 2,
    (torch.float32, torch.float32, "tf32"),
    (torch.float32, torch.float32, "ieee"),
]
TYPES = [
    *FLOATS,
    (torch.float32, torch.float16, "ieee"),
    (torch.float32, torch.float16, "tf32"),
    (torch.int8, torch.int8, None),
    (torch.float8_e4m3fn, torch.float8_e4m3fn, None),
    (torch.float8_e5m2, torch.float8_e4m3fn, None),
    (torch.float8_e4m3fnuz, torch.float8_e4m3fnuz, None),
    (torch.float8_e5m2fnuz, torch.float8_e4m3fnuz, None),
]
OUTPUTS = [
    torch.float16,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.int8,
    torch.float8_e4m3fn,
    torch.float8_e4m3fnuz,
]


class Draw(random.Random):
    """Its own numbers are the same at every size. Those of `sizes` are not."""

    def __init__(self, place, seed, turn, forced):
        super().__init__(seed)
        self.sizes, self._forced = random.Random(f"{seed} {turn}"), forced
        self.place, self.aligned, chip = place, self.random() < 0.5, place.run.chip if place.run else H100
        self._offered = {getattr(torch, name) for name in array_types(chip)}
        # Vortex's tiles are small, and each takes the emulator as long as a large one.
        self._most = 2 if chip.vendor == "vortex" else 6
        # Only a GPU has time for sizes at which blocks take several tiles.
        self.growth = self.sizes.choice([1, 1, 3, 8]) if place.name == "gpu" else 1

    def types(self, choices):
        return self.choice([each for each in choices if self._offered.issuperset(each[:2])])

    def count(self):
        if self.aligned:
            return self.choice([8, 16]) * (self.sizes.randint(2, self._most) if self.random() < 0.8 else 1)
        return self.choice([1, 2, 3, 4, self.randint(1, 8) + 8 * self.sizes.randrange(self._most * 3 // 2)])

    def channels(self):
        """The groups, and each one's channels and filters."""
        c, k, groups = self.count(), self.count(), self.choice([1, 1, 1, 2, 3, 8])
        if groups > 1:
            c, k = self.choice([(1, 1), (1, 1), (1, 3), (2, 4), (4, 4), (min(c, 24), min(k, 24))])
        return groups, c, k

    def scattered(self, tensor, orders=None):
        dimensions = list(range(tensor.dim()))
        last = [*dimensions[:1], *dimensions[2:], *dimensions[1:2]]
        order = self.choice([*(orders or [dimensions, last, last]), self.sample(dimensions, len(dimensions))])
        margins = [self.choice([0, 16]) if self.aligned else self.randint(0, 2) for _ in dimensions]
        # Wide margins in every dimension would make a huge buffer.
        return among_nans(tensor, order, [each if d == order[-1] else min(each, 2) for d, each in enumerate(margins)])

    def image(self, *shape, **keywords):
        return self.scattered(self.place.image(*shape, **keywords))

    def window(self):
        rank = self.randint(1, 3)
        size = [self.sizes.randint(1, {1: 10, 2: 2, 3: 1}[rank] * self._most * self.growth) for _ in range(rank)]
        taps = [self.randint(1, 3) for _ in size] if self.random() < 0.8 else [1] * rank
        mode = self.choice(["zeros"] * 4 + ["reflect", "replicate", "circular"])
        most = [self.choice([0, 1, 3]) if mode == "zeros" else min(3, extent - 1) for extent in size]
        padding = [(self.sizes.randint(0, each), self.sizes.randint(0, each)) for each in most]
        stride, dilation = [self.choice([1, 1, 1, 2, 3]) for _ in size], [self.choice([1, 1, 2]) for _ in size]
        size = [max(s, (t - 1) * d + 1 - sum(p)) for s, t, d, p in zip(size, taps, dilation, padding, strict=True)]
        return size, taps, {"stride": stride, "padding": padding, "dilation": dilation, "padding_mode": mode}

    def force(self):
        """The config of an earlier size if this one offers it, so that the same binary runs."""
        choice = self.randrange(10_000)

        def force(plans):
            offered = [(plan.kernel, plan.config) for plan in plans]
            if not (earlier := [each for each in self._forced if each in offered]):
                plan = one_plan(plans, choice)
                self._forced += (earlier := [(plan.kernel, plan.config)])
            return tw.force(earlier[0][0], **earlier[0][1])

        return force

    def epilogue(self, dtype, layouts):
        """The keywords of `check_fused`. A third of the draws have at most a bias."""
        drawn = {"bias": self.random() < 0.5, "force": self.force()}
        if self.random() < 1 / 3:
            return drawn
        drawn["out_dtype"] = self.choice([None, *(each for each in OUTPUTS if each in self._offered)])
        exact = dtype == torch.int8 and drawn["out_dtype"] is None
        return drawn | {
            "alpha": self.choice([None, "number", "array"]),
            "residual": self.choice([None, "whole", "whole", "broadcast", "in place"]),
            "activation": self.choice([None, "relu", "relu6"] if exact else [None, *ACTIVATIONS]),
            "in_layout": self.choice([None] * len(layouts) * 2 + layouts),
            "out_layout": self.choice([None] * len(layouts) * 2 + layouts),
            "out": self.random() < 0.5,
            "arrange": self.scattered,
        }


def convolution(draw):
    (size, taps, window), (groups, c, k) = draw.window(), draw.channels()
    dtype, weight_dtype, precision = draw.types(TYPES)
    x = draw.image(draw.sizes.randint(1, 3), groups * c, *size, dtype=dtype)
    w = draw.image(groups * k, c, *taps, dtype=weight_dtype, scale=(c * len(taps)) ** -0.5)
    check_fused(draw.place, x, w, groups=groups, precision=precision, **window, **draw.epilogue(dtype, LAYOUTS))


def statistics(draw):
    (size, taps, window), (groups, c, k), (dtype, _, precision) = draw.window(), draw.channels(), draw.types(FLOATS)
    x = draw.image(draw.sizes.randint(1, 3), groups * c, *size, dtype=dtype)
    w = draw.image(groups * k, c, *taps, dtype=dtype, scale=(c * len(taps)) ** -0.5)
    dense = {"out_dtype": None, "out": False, "arrange": lambda tensor: tensor}
    keywords = draw.epilogue(dtype, ["NHWC"]) | dense | {"statistics": draw.choice(["channel", "sample"])}
    check_fused(draw.place, x, w, groups=groups, precision=precision, **window, **keywords)


def prologue(draw):
    (size, taps, window), (groups, c, k), (dtype, _, precision) = draw.window(), draw.channels(), draw.types(FLOATS)
    x = draw.choice([draw.place.image, draw.place.randn])(n := draw.sizes.randint(1, 3), groups * c, *size, dtype=dtype)
    w = draw.image(groups * k, c, *taps, dtype=dtype, scale=(c * len(taps)) ** -0.5)
    shapes = {name: draw.choice([None, [groups * c], [n, groups * c]]) for name in ("in_scale", "in_shift")}
    terms = {name: draw.scattered(draw.place.randn(*shape, dtype=dtype)) for name, shape in shapes.items() if shape}
    keywords = draw.epilogue(dtype, ["NHWC"]) | {
        "out_dtype": None,
        "prologue": terms | {"in_activation": draw.choice([None, "silu", "relu"])},
    }
    check_fused(draw.place, x, w, groups=groups, precision=precision, **window, **keywords)


def prologue_in_the_loader(draw):
    size, taps, window = draw.window()
    c, k, dtype = 8 * draw.sizes.randint(1, 10), draw.count(), draw.types(FLOATS[:2])[0]
    x, w, _ = draw.place.layer(n := draw.sizes.randint(1, 3), c, *size, k, *taps, dtype=dtype)
    shapes = {name: draw.choice([None, [c], [n, c]]) for name in ("in_scale", "in_shift")}
    terms = {
        name: draw.place.randn(*shape, dtype=draw.choice([dtype, torch.float32]))
        for name, shape in shapes.items()
        if shape
    }
    keywords, force = draw.epilogue(dtype, ["NHWC"]), draw.force()
    keywords |= {"out_dtype": None, "prologue": terms | {"in_activation": draw.choice(["sigmoid", "silu"])}}
    keywords["force"] = lambda plans: force([each for each in plans if each.config["prologue_in_loader"]] or plans)
    check_fused(draw.place, x, w, **window | {"stride": 1, "padding_mode": "zeros"}, **keywords)


def two_stages(draw):
    """Its sums over the channels have enough of them not to cancel."""
    (size, taps, window), (groups, c, k), (dtype, _, precision) = draw.window(), draw.channels(), draw.types(FLOATS)
    x = draw.image(draw.sizes.randint(1, 3), groups * c, *size, dtype=dtype)
    w = draw.image(groups * k, c, *taps, dtype=dtype, scale=(c * len(taps)) ** -0.5)
    activation = draw.choice([*CHANNEL_ACTIVATIONS] if groups * k >= 8 else ["prelu", "learned snake", "relu"])
    keywords = draw.epilogue(dtype, LAYOUTS) | {"out_dtype": None, "activation": activation, "bias": True}
    check_fused(
        draw.place, x, w, groups=groups, precision=precision, preactivation=draw.random() < 0.6, **window, **keywords
    )


def norm_sums(draw):
    size, taps, dtype = (
        [draw.sizes.randint(3, 12 * draw.growth) for _ in range(2)],
        draw.choice([1, 3]),
        draw.types(FLOATS)[0],
    )
    n, c = draw.sizes.randint(2, 3), 8 * draw.sizes.randint(1, 9 if draw.place.run else 20)
    x, w, _ = draw.place.layer(n, c, *size, k := draw.count(), taps, taps, dtype=dtype)
    groups, across_samples = draw.choice([(x.shape[1], True), (x.shape[1], False), (4, False)])
    plans, check = norm_sums_call(x + 3, w, draw.place.image(n, k, *size, dtype=dtype), groups, across_samples)
    with draw.force()(draw.choice([plans, [each for each in plans if each.main.problem.epilogue.norm] or plans])):
        check()


def winograd(draw):
    """With any prologue and epilogue, or for an input gradient, or with Infs and NaNs."""
    size = [draw.sizes.randint(3, most * draw.growth) for most in (4, 20, 10)][draw.randint(0, 1) :]
    taps, dtype = [draw.randint(1, 2), 3, draw.choice([3, 3, 1])][-len(size) :], draw.types(FLOATS[:2])[0]
    form, force = draw.choice(["fused"] * 3 + ["gradient", "nonfinite"]), draw.force()
    # The emulator is slow to recompute sums.
    c, k = 8 * draw.sizes.randint(1, 10 if form == "fused" or not draw.place.run else 1), 8 * draw.sizes.randint(9, 17)
    c, k = (k, c) if form == "gradient" else (c, k)
    x, w, _ = draw.place.layer(n := draw.sizes.randint(1, 3), c, *size, k, *taps, dtype=dtype)
    window = {"padding": [(draw.sizes.randint(0, each - 1), draw.sizes.randint(0, each - 1)) for each in taps]}
    window |= {"winograd": True, "force": lambda plans: force([each for each in plans if each.kernel == "winograd"])}
    w = draw.scattered(w)
    if form == "nonfinite":
        return check_forward(plant(x, draw.sizes), plant(w, draw.sizes, 1), **window)
    if form == "gradient":
        shape = exact_conv(x, w, padding=window["padding"]).shape
        return check_input_gradient(x, w, plant(draw.place.image(*shape, dtype=dtype), draw.sizes), **window)
    keywords = draw.epilogue(dtype, ["NHWC"]) | window | {"out_dtype": None}
    if draw.random() < 0.5:
        keywords["prologue"] = {"in_scale": draw.place.randn(n, c, dtype=torch.float32), "in_activation": "sigmoid"}
    if draw.random() < 0.3:
        keywords |= {"activation": draw.choice([*CHANNEL_ACTIVATIONS]), "bias": True, "preactivation": True}
    if draw.random() < 0.3:
        keywords |= {"out": False, "arrange": lambda tensor: tensor, "statistics": draw.choice(["channel", "sample"])}
    return check_fused(draw.place, x, w, **keywords)


def norm(draw):
    """Its activations are smooth: a last bit could put an argument on the other side of a kink."""
    groups, (dtype, _, _), last = draw.choice([1, 2, 3, 8]), draw.types(FLOATS), draw.random() < 0.5
    size = [draw.sizes.randint(2, 5 * draw.growth) * (8 if draw.aligned and not axis else 1) for axis in range(2)]
    shape = draw.sizes.choice([1, 2, 17 if draw.growth > 1 else 3]), groups * min(draw.count(), 16), *size
    x, *others = norm_operands(draw.place, shape, last, dtype, draw.random() < 0.7, draw.random() < 0.3)
    activation = draw.choice([None, "silu", "tanh", "sigmoid"])
    check_norm(draw.choice([groups, None]), draw.scattered(x), *others, activation=activation)


def gradients(draw):
    (size, taps, window), (groups, c, k), (dtype, _, precision) = draw.window(), draw.channels(), draw.types(FLOATS)
    x = draw.image(draw.sizes.randint(1, 3), groups * c, *size, dtype=dtype)
    w = draw.image(groups * k, c, *taps, dtype=dtype)
    gradient = draw.image(*exact_conv(x, w, groups=groups, **window).shape, dtype=dtype)
    check = partial(check_gradients, x, w, gradient, precision=precision, groups=groups, **window)
    check(["input"])
    check(["weight"], draw.force())


def transposed_convolution(draw):
    rank, (groups, c, k), (dtype, weight_dtype, precision) = draw.randint(1, 3), draw.channels(), draw.types(TYPES)
    size = [draw.sizes.randint(1, 9 // rank * draw.growth) for _ in range(rank)]
    taps, stride, dilation = ([draw.randint(1, most) for _ in range(rank)] for most in (4, 3, 2))
    window = {"stride": stride, "dilation": dilation, "groups": groups, "transposed": True}
    window["padding"] = [(draw.randint(0, each // 2), draw.randint(0, (each - 1) // 2)) for each in taps]
    window["output_padding"] = [draw.randrange(each) for each in stride]
    x = draw.image(draw.sizes.randint(1, 2), groups * c, *size, dtype=dtype)
    w = draw.image(groups * c, k, *taps, dtype=weight_dtype, scale=c**-0.5)
    # One config need not suit every phase.
    epilogue = draw.epilogue(dtype, LAYOUTS) | {"force": lambda plans: nullcontext()}
    check_fused(draw.place, x, w, precision=precision, **window, **epilogue)


def product(draw):
    m, n, k = draw.count() * draw.growth**2, draw.count(), draw.count() * draw.choice([1, 1, 12])
    batch, (*dtypes, precision) = [draw.randint(1, 3) for _ in range(draw.randint(0, 2))], draw.types(TYPES)

    def matrix(rows, columns, dtype):
        own = [draw.choice([size, size, 1]) for size in batch][draw.randint(0, len(batch)) :]
        order = list(range(len(own) + 2))
        return draw.scattered(
            draw.place.randn(*own, rows, columns, dtype=dtype), [order, [*order[:-2], *order[:-3:-1]]]
        )

    a, b = matrix(m, k, dtypes[0]), matrix(k, n, dtypes[1])
    check_fused(draw.place, a, b, product=True, precision=precision, **draw.epilogue(a.dtype, ["COL32", "COL64"]))


def nonfinite_values(draw):
    """The forward pass and both gradients, with a few Infs and NaNs in two of the three operands."""
    (size, taps, window), (groups, c, k), (dtype, _, precision) = draw.window(), draw.channels(), draw.types(FLOATS)
    if c == 1 and len(size) == 2 and draw.random() < 0.7:
        # Large depthwise filters have kernels of their own.
        taps = [draw.choice([5, 7]) for _ in size]
        window = {"padding": [(draw.sizes.randint(3, 4), draw.sizes.randint(3, 4)) for _ in size]}
    x, w = (
        draw.image(draw.sizes.randint(1, 2), groups * c, *size, dtype=dtype),
        draw.image(groups * k, c, *taps, dtype=dtype),
    )
    gradient = draw.image(*exact_conv(x, w, groups=groups, **window).shape, dtype=dtype)
    for operand in draw.sizes.sample([x, w, gradient], 2):
        plant(operand, draw.sizes)
    keywords = {"precision": precision, "groups": groups, **window}
    check_forward(x, w, draw.force(), **keywords)
    check_input_gradient(x, w, gradient, **keywords)
    check_weight_gradient(x, w, gradient, draw.force(), **keywords)


def pytest_generate_tests(metafunc):
    counts = FUSION_DRAWS if metafunc.function is test_a_draw_of_fusions else DRAWS
    counts = {"gpu": HARD_DRAWS, "emulator": HARD_DRAWS} if metafunc.config.getoption("hard") else counts
    cases = [
        pytest.param(where, number, marks=[pytest.mark.gpu] * (where == "gpu"))
        for where, count in counts.items()
        for number in range(count * metafunc.config.getoption("draws"))
    ]
    metafunc.parametrize(("where", "number"), cases)


@pytest.mark.parametrize("check", [convolution, gradients, transposed_convolution, product, nonfinite_values])
def test_a_draw(check, where, number, monkeypatch, hard):
    name, *as_binary = where.split()
    if as_binary:
        from vortex_model import as_binaries

        as_binaries(monkeypatch)
    forced = []
    for turn in range(HARD_SIZES if hard else 2 if where == "gpu" else 1):
        with Place(name) as place:
            check(Draw(place, f"{check.__name__} {where} {number}", turn, forced))


@pytest.mark.parametrize("check", [statistics, prologue, prologue_in_the_loader, two_stages, norm_sums, norm, winograd])
def test_a_draw_of_fusions(check, where, number, monkeypatch, hard):
    test_a_draw(check, where, number, monkeypatch, hard)

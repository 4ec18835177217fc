"""Drawn shapes, groups, views, types, epilogues and plans. Operands lie among NaNs, and outputs between guard bytes.

`--draws 10` takes ten times as many.
"""

import random
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from fusion import ACTIVATIONS, check_fused
from support import Place, among_nans, check_gradients, exact_conv, forcing_one

from tilewright.targets import H100
from tilewright.targets.capabilities import array_types

# How many problems of each kind a place gets.
DRAWS = {"host": 24, "gpu": 24, "emulator": 8, "sm75": 3, "sm80": 3}
DRAWS |= dict.fromkeys(("gfx908", "gfx90a", "gfx942", "vortex8", "vortex32", "vortex8 binary", "vortex32 binary"), 2)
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
    def __init__(self, place, seed):
        super().__init__(seed)
        self.place, self.aligned, chip = place, self.random() < 0.5, place.run.chip if place.run else H100
        self._offered = {getattr(torch, name) for name in array_types(chip)}
        # Vortex's tiles are small, and each takes the emulator as long as a large one.
        self._most = 2 if chip.vendor == "vortex" else 6

    def types(self, choices):
        return self.choice([each for each in choices if self._offered.issuperset(each[:2])])

    def count(self):
        if self.aligned:
            return self.choice([8, 16]) * self.randint(1, self._most)
        return self.choice([1, 2, 3, 4, self.randint(5, 12 * self._most)])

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
        size = [self.randint(1, {1: 10, 2: 2, 3: 1}[rank] * self._most) for _ in range(rank)]
        taps = [self.randint(1, 3) for _ in size] if self.random() < 0.8 else [1] * rank
        mode = self.choice(["zeros"] * 4 + ["reflect", "replicate", "circular"])
        most = [self.choice([0, 1, 3]) if mode == "zeros" else min(3, extent - 1) for extent in size]
        padding = [(self.randint(0, each), self.randint(0, each)) for each in most]
        stride, dilation = [self.choice([1, 1, 1, 2, 3]) for _ in size], [self.choice([1, 1, 2]) for _ in size]
        size = [max(s, (t - 1) * d + 1 - sum(p)) for s, t, d, p in zip(size, taps, dilation, padding, strict=True)]
        return size, taps, {"stride": stride, "padding": padding, "dilation": dilation, "padding_mode": mode}

    def force(self):
        return partial(forcing_one, choice=self.randrange(10_000))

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


def pytest_generate_tests(metafunc):
    cases = [
        pytest.param(f"{where}/{number}", marks=[pytest.mark.gpu] * (where == "gpu"))
        for where, count in DRAWS.items()
        for number in range(count * metafunc.config.getoption("draws"))
    ]
    metafunc.parametrize("draw", cases, indirect=True)


@pytest.fixture
def draw(request, monkeypatch):
    where, *as_binary = request.param.partition("/")[0].split()
    if as_binary:
        from vortex_model import as_binaries

        as_binaries(monkeypatch)
    with Place(where) as place:
        yield Draw(place, seed=f"{request.function.__name__} {request.param}")


def test_convolutions(draw):
    (size, taps, window), (groups, c, k), (dtype, weight_dtype, precision) = (
        draw.window(),
        draw.channels(),
        draw.types(TYPES),
    )
    x = draw.image(draw.randint(1, 3), groups * c, *size, dtype=dtype)
    w = draw.image(groups * k, c, *taps, dtype=weight_dtype, scale=(c * len(taps)) ** -0.5)
    check_fused(draw.place, x, w, groups=groups, precision=precision, **window, **draw.epilogue(dtype, LAYOUTS))


def test_gradients(draw):
    (size, taps, window), (groups, c, k), (dtype, _, precision) = draw.window(), draw.channels(), draw.types(FLOATS)
    x, w = draw.image(draw.randint(1, 3), groups * c, *size, dtype=dtype), draw.image(groups * k, c, *taps, dtype=dtype)
    gradient = draw.image(*exact_conv(x, w, groups=groups, **window).shape, dtype=dtype)
    check = partial(check_gradients, x, w, gradient, precision=precision, groups=groups, **window)
    check(["input"])
    check(["weight"], draw.force())


def test_transposed_convolutions(draw):
    rank, (groups, c, k), (dtype, weight_dtype, precision) = draw.randint(1, 3), draw.channels(), draw.types(TYPES)
    size, taps, stride, dilation = ([draw.randint(1, most) for _ in range(rank)] for most in (9 // rank, 4, 3, 2))
    window = {"stride": stride, "dilation": dilation, "groups": groups, "transposed": True}
    window["padding"] = [(draw.randint(0, each // 2), draw.randint(0, (each - 1) // 2)) for each in taps]
    window["output_padding"] = [draw.randrange(each) for each in stride]
    x = draw.image(draw.randint(1, 2), groups * c, *size, dtype=dtype)
    w = draw.image(groups * c, k, *taps, dtype=weight_dtype, scale=c**-0.5)
    # One config need not suit every phase.
    epilogue = draw.epilogue(dtype, LAYOUTS) | {"force": lambda plans: nullcontext()}
    check_fused(draw.place, x, w, precision=precision, **window, **epilogue)


def test_products(draw):
    m, n, k = draw.count(), draw.count(), draw.count() * draw.choice([1, 1, 12])
    batch, (*dtypes, precision) = [draw.randint(1, 3) for _ in range(draw.randint(0, 2))], draw.types(TYPES)

    def matrix(rows, columns, dtype):
        own = [draw.choice([size, size, 1]) for size in batch][draw.randint(0, len(batch)) :]
        order = list(range(len(own) + 2))
        return draw.scattered(
            draw.place.randn(*own, rows, columns, dtype=dtype), [order, [*order[:-2], *order[:-3:-1]]]
        )

    a, b = matrix(m, k, dtypes[0]), matrix(k, n, dtypes[1])
    check_fused(draw.place, a, b, product=True, precision=precision, **draw.epilogue(a.dtype, ["COL32", "COL64"]))

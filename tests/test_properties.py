"""Drawn shapes, groups, views, types, epilogues and plans. Operands lie among NaNs, and outputs between guard bytes."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from fusion import ACTIVATIONS, check_fused
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Place, among_nans, check_gradients, exact_conv, forcing_one

PLACES = ["host", "emulator", "sm75", "sm80", pytest.param("gpu", marks=pytest.mark.gpu)]
LAYOUTS = ["NHWC", *(f"NC{block}HW{block}" for block in (4, 8, 16, 32, 64))]

# The input's type, the weight's, and the precision.
FLOATS = [
    (torch.float16, torch.float16, "ieee"),
    (torch.bfloat16, torch.bfloat16, "ieee"),
    (torch.float32, torch.float32, "tf32"),
    (torch.float32, torch.float32, "ieee"),
]
TYPES = st.sampled_from(
    [
        *FLOATS,
        (torch.float32, torch.float16, "ieee"),
        (torch.float32, torch.float16, "tf32"),
        (torch.int8, torch.int8, None),
        (torch.float8_e4m3fn, torch.float8_e4m3fn, None),
        (torch.float8_e5m2, torch.float8_e4m3fn, None),
    ]
)


def count(random, aligned):
    return (
        random.choice([8, 16]) * random.randint(1, 6) if aligned else random.choice([1, 2, 3, 4, random.randint(5, 70)])
    )


def scattered(random, tensor, orders, aligned):
    margins = [random.choice([0, 16]) if aligned else random.randint(0, 2) for _ in tensor.shape]
    order = random.choice(orders)
    # Wide margins in every dimension would make a huge buffer.
    margins = [margin if d == order[-1] else min(margin, 2) for d, margin in enumerate(margins)]
    return among_nans(tensor, order, margins)


def draw_epilogue(random, dtype, layouts, aligned):
    """The keywords of `check_fused`. A third of the draws have at most a bias."""
    drawn = {"bias": random.random() < 0.5, "force": partial(forcing_one, choice=random.randrange(10_000))}
    if random.random() < 1 / 3:
        return drawn
    outputs = [None, torch.float16, torch.float16, torch.bfloat16, torch.float32, torch.int8, torch.float8_e4m3fn]
    drawn["out_dtype"] = random.choice(outputs)
    exact = dtype == torch.int8 and drawn["out_dtype"] is None
    return drawn | {
        "alpha": random.choice([None, "number", "array"]),
        "residual": random.choice([None, "whole", "whole", "broadcast", "in place"]),
        "activation": random.choice([None, "relu", "relu6"] if exact else [None, *ACTIVATIONS]),
        "in_layout": random.choice([None] * len(layouts) * 2 + layouts),
        "out_layout": random.choice([None] * len(layouts) * 2 + layouts),
        "out": random.random() < 0.5,
        "arrange": lambda tensor: scattered(random, tensor, orders_for(random, tensor.dim()), aligned),
    }


def orders_for(random, count):
    dimensions = list(range(count))
    last = [*dimensions[:1], *dimensions[2:], *dimensions[1:2]]
    return [dimensions, last, last, random.sample(dimensions, count)]


def draw_window(random, rank):
    size = [random.randint(1, {1: 60, 2: 14, 3: 5}[rank]) for _ in range(rank)]
    taps = [random.randint(1, 3) for _ in size] if random.random() < 0.8 else [1] * rank
    mode = random.choice(["zeros"] * 4 + ["reflect", "replicate", "circular"])
    most = [random.choice([0, 3, 3]) if mode == "zeros" else min(3, extent - 1) for extent in size]
    padding = [(random.randint(0, each), random.randint(0, each)) for each in most]
    stride, dilation = [random.choice([1, 1, 1, 2, 3]) for _ in size], [random.choice([1, 1, 2]) for _ in size]
    size = [max(s, (t - 1) * d + 1 - sum(p)) for s, t, d, p in zip(size, taps, dilation, padding, strict=True)]
    return size, taps, {"stride": stride, "padding": padding, "dilation": dilation, "padding_mode": mode}


def draw_channels(random, aligned):
    """The groups, and each one's channels and filters."""
    c, k, groups = count(random, aligned), count(random, aligned), random.choice([1, 1, 1, 2, 3, 8])
    if groups > 1:
        c, k = random.choice([(1, 1), (1, 1), (1, 3), (2, 4), (4, 4), (min(c, 24), min(k, 24))])
    return groups, c, k


def scattered_images(random, aligned, *tensors):
    return [scattered(random, each, orders_for(random, each.dim()), aligned) for each in tensors]


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize("rank", [1, 2, 3])
@settings(max_examples=16)
@given(st.randoms(use_true_random=True), TYPES, st.booleans())
def test_convolutions(where, rank, random, types, aligned):
    size, taps, window = draw_window(random, rank)
    with Place(where) as place:
        window["groups"], c, k = draw_channels(random, aligned)
        x, w, _ = place.layer(random.randint(1, 3), c, *size, window["groups"] * k, *taps, dtype=types[0])
        x = place.image(x.shape[0], window["groups"] * c, *size, dtype=types[0])
        operands = scattered_images(random, aligned, x, w.to(types[1]))
        check_fused(place, *operands, precision=types[2], **window, **draw_epilogue(random, types[0], LAYOUTS, aligned))


@pytest.mark.parametrize("where", PLACES)
@settings(max_examples=16)
@given(st.randoms(use_true_random=True), st.sampled_from(FLOATS[:2] + FLOATS), st.booleans())
def test_gradients(where, random, types, aligned):
    (size, taps, window), (groups, c, k) = draw_window(random, random.randint(1, 3)), draw_channels(random, aligned)
    with Place(where) as place:
        image = partial(place.image, dtype=types[0])
        x, w = image(random.randint(1, 3), groups * c, *size), image(groups * k, c, *taps)
        operands = scattered_images(random, aligned, x, w, image(*exact_conv(x, w, groups=groups, **window).shape))
        check = partial(check_gradients, *operands, precision=types[2], groups=groups, **window)
        check(["input"])
        check(["weight"], partial(forcing_one, choice=random.randrange(10_000)))


@pytest.mark.parametrize("where", PLACES)
@settings(max_examples=12)
@given(st.randoms(use_true_random=True), TYPES, st.booleans())
def test_transposed_convolutions(where, random, types, aligned):
    rank, (groups, c, k) = random.randint(1, 3), draw_channels(random, aligned)
    size, taps, stride, dilation = ([random.randint(1, most) for _ in range(rank)] for most in (9 // rank, 4, 3, 2))
    window = {"stride": stride, "dilation": dilation, "groups": groups, "transposed": True}
    window["padding"] = [(random.randint(0, each // 2), random.randint(0, (each - 1) // 2)) for each in taps]
    window["output_padding"] = [random.randrange(each) for each in stride]
    with Place(where) as place:
        x = place.image(random.randint(1, 2), groups * c, *size, dtype=types[0])
        w = place.image(groups * c, k, *taps, dtype=types[1], scale=c**-0.5)
        # One config need not suit every phase.
        epilogue = draw_epilogue(random, types[0], LAYOUTS, aligned) | {"force": lambda plans: nullcontext()}
        check_fused(place, *scattered_images(random, aligned, x, w), precision=types[2], **window, **epilogue)


@pytest.mark.parametrize("where", PLACES)
@settings(max_examples=30)
@given(st.randoms(use_true_random=True), TYPES, st.booleans())
def test_products(where, random, types, aligned):
    m, n, k = count(random, aligned), count(random, aligned), count(random, aligned) * random.choice([1, 1, 12])
    batch = [random.randint(1, 3) for _ in range(random.randint(0, 2))]

    def matrix(rows, columns, dtype):
        own = [random.choice([size, size, 1]) for size in batch][random.randint(0, len(batch)) :]
        order = list(range(len(own) + 2))
        orders = [order, [*order[:-2], order[-1], order[-2]], random.sample(order, len(order))]
        return scattered(random, place.randn(*own, rows, columns, dtype=dtype), orders, aligned)

    with Place(where) as place:
        operands = matrix(m, k, types[0]), matrix(k, n, types[1])
        epilogue = draw_epilogue(random, types[0], ["COL32", "COL64"], aligned)
        check_fused(place, *operands, product=True, precision=types[2], **epilogue)

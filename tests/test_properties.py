"""Drawn shapes, strides, offsets, types and plans. Operands lie among NaNs, and outputs between guard bytes."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Place, among_nans, check_conv, check_matmul, convolution, forcing_one, guarded_allocations

import tilewright as tw

PLACES = ["host", "emulator", "sm75", "sm80", pytest.param("gpu", marks=pytest.mark.gpu)]

# The input's type, the weight's, and the precision.
TYPES = st.sampled_from(
    [
        (torch.float16, torch.float16, "ieee"),
        (torch.bfloat16, torch.bfloat16, "ieee"),
        (torch.float32, torch.float32, "tf32"),
        (torch.float32, torch.float32, "ieee"),
        (torch.float32, torch.float16, "ieee"),
        (torch.float32, torch.float16, "tf32"),
    ]
)


def count(random, aligned):
    return 8 * random.randint(1, 10) if aligned else random.choice([1, 2, 3, 4, random.randint(5, 70)])


def scattered(random, tensor, orders, aligned):
    margins = [random.choice([0, 8]) if aligned else random.randint(0, 2) for _ in tensor.shape]
    return among_nans(tensor, random.choice(orders), margins)


def draw_window(random, rank):
    size = [random.randint(1, {1: 60, 2: 14, 3: 5}[rank]) for _ in range(rank)]
    taps = [random.randint(1, 3) for _ in size] if random.random() < 0.8 else [1] * rank
    mode = random.choice(["zeros"] * 4 + ["reflect", "replicate", "circular"])
    most = [random.choice([0, 3, 3]) if mode == "zeros" else min(3, extent - 1) for extent in size]
    padding = [(random.randint(0, each), random.randint(0, each)) for each in most]
    stride, dilation = [random.choice([1, 1, 1, 2, 3]) for _ in size], [random.choice([1, 1, 2]) for _ in size]
    size = [max(s, (t - 1) * d + 1 - sum(p)) for s, t, d, p in zip(size, taps, dilation, padding, strict=True)]
    return size, taps, {"stride": stride, "padding": padding, "dilation": dilation, "padding_mode": mode}


@pytest.mark.parametrize("where", PLACES)
@pytest.mark.parametrize("rank", [1, 2, 3])
@settings(max_examples=16)
@given(st.randoms(use_true_random=True), TYPES, st.booleans())
def test_convolutions(where, rank, random, types, aligned):
    size, taps, window = draw_window(random, rank)
    dimensions = range(rank + 2)
    orders = [list(dimensions), *[[0, *dimensions[2:], 1]] * 2, random.sample(dimensions, rank + 2)]
    with Place(where) as place:
        c, k = count(random, aligned), count(random, aligned)
        x, w, bias = place.layer(random.randint(1, 3), c, *size, k, *taps, dtype=types[0])
        operands = [scattered(random, tensor, orders, aligned) for tensor in (x, w.to(types[1]))]
        operands.append(random.choice([None, among_nans(bias[:, None], [0, 1], (1, 1))[:, 0]]))
        plans = tw.explain(convolution(w), *operands, precision=types[2], **window)
        with forcing_one(plans, random.randrange(10_000)), guarded_allocations():
            check_conv(*operands, precision=types[2], **window)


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
        operands = matrix(m, k, types[0]), matrix(k, n, types[1]), random.choice([None, place.randn(n, dtype=types[0])])
        plans = tw.explain(tw.matmul, *operands, precision=types[2])
        with forcing_one(plans, random.randrange(10_000)), guarded_allocations():
            check_matmul(*operands, precision=types[2])

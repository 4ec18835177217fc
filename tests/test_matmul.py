"""The matrix product's values, on the host path, in the emulator and on the GPU."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import among_nans, check_matmul, one_of_each_kind

import tilewright as tw


def operands(place, m, n, k, a_transposed=False, b_transposed=False, dtype=torch.float16):
    a = place.randn(k, m, dtype=dtype).T if a_transposed else place.randn(m, k, dtype=dtype)
    b = place.randn(n, k, dtype=dtype).T if b_transposed else place.randn(k, n, dtype=dtype)
    return a, b, place.randn(n, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("a_transposed", [False, True])
@pytest.mark.parametrize("b_transposed", [False, True])
def test_either_operand_may_be_transposed(anywhere, a_transposed, b_transposed, dtype):
    check_matmul(*operands(anywhere, 200, 136, 104, a_transposed, b_transposed, dtype))


@pytest.mark.parametrize(("transposed", "depth"), [(False, 72), (True, 72), (True, 16)])
def test_every_kind_of_config(kernels, transposed, depth):
    a, b, bias = operands(kernels, 280, 264, depth, a_transposed=transposed, b_transposed=not transposed)
    for plan in one_of_each_kind(tw.explain(tw.matmul, a, b, bias)):
        with tw.force(plan.kernel, **plan.config):
            check_matmul(a, b, bias)


@settings(max_examples=25)
@given(st.integers(1, 150), st.integers(1, 20), st.integers(1, 150), st.booleans(), st.booleans(), st.integers(0, 1000))
def test_views_inside_nans(anywhere, m, eighths, k, a_transposed, b_transposed, choice):
    def pitched(matrix, transposed):
        rows, columns = matrix.shape
        whole = among_nans(
            matrix.new_empty(rows + -rows % 8, columns + -columns % 8), [1, 0] if transposed else [0, 1], (8, 8)
        )
        return whole.fill_(torch.nan)[:rows, :columns].copy_(matrix)

    a, b, bias = operands(anywhere, m, 8 * eighths, k)
    a, b = pitched(a, a_transposed), pitched(b, b_transposed)
    plans = tw.explain(tw.matmul, a, b, bias)
    plan = plans[choice % len(plans)]
    with tw.force(plan.kernel, **plan.config):
        check_matmul(a, b, bias)


def test_b_may_have_any_strides(anywhere):
    check_matmul(anywhere.randn(1, 21), anywhere.randn(43, 49)[1::2, 1::3])


def test_more_filters_than_one_band_of_the_schedule(kernels):
    with tw.force("im2col", filters=128, pixels=32, multicast="none"):
        check_matmul(*operands(kernels, 40, 2048 + 520, 8))


def test_a_million_positive_terms(anywhere):
    terms = 1 << (15 if anywhere.name == "emulator" else 20)
    a, b, _ = operands(anywhere, 4, 8, terms + 8)
    check_matmul(a.abs() / 8, b.abs() / 8)

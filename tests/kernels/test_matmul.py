"""The matrix product's values, on the host path, in the emulator and on the GPU."""

import pytest
import torch
from support import check_matmul, one_of_each_kind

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
def test_every_kind_of_config(kernels, transposed, depth, sample):
    a, b, bias = operands(kernels, 200, 136, depth, a_transposed=transposed, b_transposed=not transposed)
    for plan in sample(one_of_each_kind(tw.explain(tw.matmul, a, b, bias)), 6):
        with tw.force(plan.kernel, **plan.config):
            check_matmul(a, b, bias)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((40,), (40,)),
        ((40,), (40, 24)),
        ((9, 40), (40,)),
        ((3, 9, 40), (40,)),
        ((40,), (2, 3, 40, 8)),
        ((2, 3, 9, 40), (40, 24)),
        ((9, 40), (3, 40, 24)),
        ((3, 16, 40), (3, 40, 24)),
        ((2, 1, 7, 5), (3, 5, 3)),
        ((2, 1, 2, 1, 8, 8), (2, 1, 2, 8, 8)),
    ],
    ids=str,
)
def test_the_shapes_of_torch_matmul(anywhere, a_shape, b_shape):
    bias = anywhere.randn(b_shape[-1] if len(b_shape) > 1 else 1)
    check_matmul(anywhere.randn(*a_shape), anywhere.randn(*b_shape), bias)


def test_a_batch_against_one_matrix_is_one_product():
    (plan, *_) = tw.explain(tw.matmul, torch.ones(5, 7, 9, 16).half(), torch.ones(16, 8).half())
    assert (plan.problem.input.shape, plan.problem.groups) == ((315, 16), 1)


def test_empty_products(anywhere):
    assert tw.matmul(anywhere.randn(0, 4, 8), anywhere.randn(8, 3)).shape == (0, 4, 3)
    bias = anywhere.randn(3)
    assert torch.equal(tw.matmul(anywhere.randn(2, 5, 0), anywhere.randn(2, 0, 3), bias), bias.expand(2, 5, 3))


def test_b_may_have_any_strides(anywhere):
    check_matmul(anywhere.randn(1, 21), anywhere.randn(43, 49)[1::2, 1::3])


def test_more_filters_than_one_band_of_the_schedule(kernels):
    with tw.force("im2col", filters=128, pixels=32, multicast="none"):
        check_matmul(*operands(kernels, 40, 2048 + 520, 8))

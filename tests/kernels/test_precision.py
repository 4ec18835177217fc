"""fp32, TF32, long sums and split sums."""

import sys

import numpy as np
import pytest
import torch
from support import channels_first, check_conv, check_matmul

import tilewright as tw


@pytest.fixture
def flags():
    holders = {"conv": torch.backends.cudnn.conv, "matmul": torch.backends.cuda.matmul}
    before = {name: holder.fp32_precision for name, holder in holders.items()}
    yield holders
    for name, holder in holders.items():
        holder.fp32_precision = before[name]


def uses_tf32(function, *operands, target="sm90", **keywords):
    with tw.emulate(target) as run:
        function(*operands, **keywords)
    return any("tf32" in name for name in run.instructions)


def test_tf32_follows_the_request_and_then_pytorchs_flags(flags):
    x, w, a = torch.ones(1, 8, 4, 4), torch.ones(8, 8, 3, 3), torch.ones(8, 8)
    assert uses_tf32(tw.conv2d, x, w)
    assert not uses_tf32(tw.conv2d, x, w, precision="ieee")
    assert not uses_tf32(tw.conv2d, x, w, target="sm75")
    assert not uses_tf32(tw.matmul, a, a)
    assert uses_tf32(tw.matmul, a, a, precision="tf32")
    flags["conv"].fp32_precision, flags["matmul"].fp32_precision = "ieee", "tf32"
    assert not uses_tf32(tw.conv2d, x, w)
    assert uses_tf32(tw.matmul, a, a)
    assert not uses_tf32(tw.matmul, a.numpy(), a.numpy())


def test_a_changed_flag_is_seen_by_the_next_call(kernels, flags):
    x, w = (torch.full((1, 8, 2, 2), value, device=kernels.device) for value in (1 + 2**-13, 1.0))
    assert tw.conv2d(x, w).item() == 32
    flags["conv"].fp32_precision = "ieee"
    assert tw.conv2d(x, w).item() == 32 + 2**-8


@pytest.mark.parametrize("kernel", ["portable", "im2col", "halo", "gather"])
def test_tf32_operands_are_rounded_and_not_cut_short(kernels, kernel):
    x, w, _ = (tensor.fill_(1 + 3 * 2**-12) for tensor in kernels.layer(1, 8, 4, 4, 8, 2, 2, dtype=torch.float32))
    with tw.force(kernel):
        assert (tw.conv2d(x, w, precision="tf32") == 32 * (1 + 2**-10) ** 2).all()


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_fp32_input_with_fp16_filters(anywhere, precision):
    x, w, bias = anywhere.layer(2, 12, 9, 9, 20, 3, 3, dtype=torch.float32)
    check_conv(*channels_first(x, w.half()), bias, precision, padding=1)


@pytest.mark.parametrize("kernel", ["portable", "im2col", "halo", "gather"])
def test_sums_are_promoted_past_16384_terms(kernels, kernel):
    x, w, bias = kernels.layer(1, 1864, 4, 4, 8, 3, 3)
    with tw.force(kernel, splits=1):
        assert "totals" in tw.explain(tw.conv2d, x, w)[0].source
        check_conv(x.abs(), w.abs(), bias)


@pytest.mark.parametrize("splits", [1, 8])
@pytest.mark.parametrize(
    ("dtype", "precision"), [(torch.float16, "ieee"), (torch.float32, "ieee"), (torch.float32, "tf32")], ids=str
)
def test_a_million_positive_terms(anywhere, dtype, precision, splits, sample):
    """The emulator takes just enough terms to promote a whole sum once, or to split one."""
    promoted = 4400 if precision == "ieee" and dtype == torch.float32 else 17_000
    terms = 8 + ((promoted if splits == 1 else 2200) if anywhere.run else 1 << 20)
    a, b = (anywhere.randn(rows, terms, dtype=dtype).abs() / 8 for rows in (4, 8))
    for kernel in sample(sorted({plan.kernel for plan in tw.explain(tw.matmul, a, b.T, precision=precision)}), 1):
        with tw.force(kernel, splits=splits):
            check_matmul(a, b.T, precision=precision)


@pytest.mark.parametrize("kernel", ["portable", "im2col", "halo", "gather"])
def test_split_sums_add_the_bias_once_and_repeat_exactly(kernels, kernel):
    x, w, bias = kernels.layer(1, 328, 5, 5, 24, 3, 3)
    with tw.force(kernel, splits=4):
        y = check_conv(x, w, bias + 5, padding=1)
        assert torch.equal(y, tw.conv2d(x, w, bias + 5, padding=1))
    assert not kernels.run or kernels.run.launches[-1].kernel == "tw_sum_parts"


def test_too_few_tiles_are_split_and_enough_are_not():
    def best(m, n, k):
        return tw.explain(tw.matmul, np.empty((m, k), np.float16), np.empty((k, n), np.float16))[0]

    assert best(64, 128, 60_000).config["splits"] > 1
    assert best(4000, 4000, 1000).config["splits"] == 1


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "dtype"),
    [
        ((3, 1024, 196), (1024, 1024, 9), torch.float16),
        ((1, 1, 9000), (4098, 1, 4096), torch.float16),
        ((1, 4096, 9), (4096, 4096, 3), torch.float32),
    ],
)
def test_no_plan_needs_more_workspace_than_the_contract_gives(x_shape, w_shape, dtype):
    x, w = torch.empty(x_shape, dtype=dtype), torch.empty(w_shape, dtype=torch.float16)
    plans = tw.explain(tw.conv1d, x, w)
    assert plans
    assert max(sum(each.bytes for each in plan.workspace) for plan in plans) <= (64 << 20) + w.nbytes


def test_filters_too_large_to_pad_are_read_where_they_lie(kernels, monkeypatch):
    monkeypatch.setattr(sys.modules["tilewright.kernels.portable.configs"], "MAX_GROWTH_BYTES", 0)
    x, w, bias = kernels.layer(2, 11, 9, 9, 20, 3, 2)
    for weight in (w, w.contiguous()):
        with tw.force("portable"):
            assert not tw.explain(tw.conv2d, x, weight)[0].workspace
            check_conv(x, weight, bias, padding=1)

"""Tensors past 2^31 elements and batches past 65,535: right, and with no speed cliff."""

import pytest
import torch
from support import Place, assert_close, exact_conv

import tilewright as tw

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("large")]


def noise(*shape):
    return torch.empty(shape, device="cuda", dtype=torch.float16).normal_()


def time_per_output_ratio(larger, smaller):
    """Each is a call. They are timed in turns, and the least of several times counts, since tests may share the GPU."""
    times = {larger: [], smaller: []}
    for _ in range(7):
        for call, taken in times.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            call()
            start.record()
            outputs = call().numel()
            end.record()
            end.synchronize()
            taken.append(start.elapsed_time(end) / outputs)
    ratio = min(times[larger]) / min(times[smaller])
    print(f"time per output, above over below: {ratio:.3f}")
    return ratio


@pytest.mark.parametrize(("kernel", "last"), [("im2col", True), ("halo", True), ("gather", False), ("portable", False)])
def test_past_two_to_the_31_elements_and_65535_samples(kernel, last):
    x = noise(70_000, 22, 22, 64).movedim(-1, 1) if last else noise(70_000, 64, 22, 22)
    w = Place("gpu").image(64, 64, 3, 3, scale=1 / 24)
    w = w if last else w.contiguous()
    with tw.force(kernel):
        y = tw.conv2d(x, w, padding=1)
        assert y.numel() > 2**31 > y[:65_000].numel()
        for part in (slice(2), slice(69_326, 69_329), slice(-2, None)):
            assert_close(y[part], exact_conv(x[part], w, padding=1))
        del y
        assert (
            time_per_output_ratio(lambda: tw.conv2d(x, w, padding=1), lambda: tw.conv2d(x[:65_000], w, padding=1)) < 1.1
        )


def test_one_image_of_more_than_two_to_the_31_pixels():
    x, w = noise(1, 1, 46_400, 46_400), noise(1, 1, 3, 3)
    y = tw.conv2d(x, w)
    assert y.numel() > 2**31
    assert_close(y[..., :2, :], exact_conv(x[..., :4, :], w))
    assert_close(y[..., -2:, :], exact_conv(x[..., -4:, :], w))


def test_a_batch_of_more_than_65535_products():
    a, b = noise(70_000, 64, 32), noise(70_000, 32, 64)
    assert_close(tw.matmul(a, b)[-5000:], a[-5000:].double() @ b[-5000:].double())
    assert time_per_output_ratio(lambda: tw.matmul(a, b), lambda: tw.matmul(a[:65_000], b[:65_000])) < 1.1


@pytest.mark.parametrize(
    ("kernel", "groups", "taps"), [("depthwise", 64, 3), ("paired", 64, 5), ("banded", 64, 5), ("narrow", 4, 3)]
)
def test_groups_past_two_to_the_31_elements(kernel, groups, taps):
    x, w = noise(70_000, 22, 22, 64).movedim(-1, 1), Place("gpu").image(64, 64 // groups, taps, taps)
    with tw.force(kernel):
        y = tw.conv2d(x, w, padding="same", groups=groups)
    assert y.numel() > 2**31
    for part in (slice(2), slice(69_326, 69_329), slice(-2, None)):
        assert_close(y[part], exact_conv(x[part], w, padding=taps // 2, groups=groups))

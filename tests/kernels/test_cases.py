"""The convolution shapes of ggml's tests and of Baidu's DeepBench, from a folder beside the checkout."""

import csv
import math
import random

import pytest
from support import SHARED, Place, channels_first, check_conv, convolution

CASES = SHARED / "cases"
GPU_PARTS = 48

pytestmark = pytest.mark.skipif(not CASES.is_dir(), reason=f"the lists of cases are not in {CASES}")


def cases(name, rejected=False):
    """(N, C, *size, K, *taps) and the window, for the forward convolutions."""
    found = []
    with (CASES / f"{name}.csv").open() as file:
        for row in csv.DictReader(file):
            if "transpose" not in row["op"] and ("rejects" in row.get("family", "")) == rejected:
                stride, padding, dilation = ([*map(int, row[key].split("x"))] for key in ("stride", "pad", "dilation"))
                keys = ["n", "c", *"dhw"[-len(stride) :], "k", *"trs"[-len(stride) :]]
                found.append(
                    (
                        [int(row[key]) for key in keys],
                        {"stride": stride, "padding": padding, "dilation": dilation, "groups": int(row["groups"])},
                    )
                )
    return found


def check_both_layouts(place, sizes, window):
    x, w, bias = place.layer(*sizes)
    w = w[:, : w.shape[1] // window["groups"]].clone() * window["groups"] ** 0.5
    check_conv(x, w, bias, **window)
    check_conv(*channels_first(x, w), bias, **window)


@pytest.mark.gpu
@pytest.mark.parametrize("part", range(GPU_PARTS))
def test_every_row_on_the_gpu(part):
    for sizes, window in (cases("ggml") + cases("deepbench"))[part::GPU_PARTS]:
        check_both_layouts(Place("gpu"), sizes, window)


@pytest.mark.parametrize(("name", "count", "most_products"), [("ggml", 6, 5e5), ("deepbench", 1, 3e7)])
def test_a_sample_in_the_emulator(name, count, most_products):
    small = [case for case in cases(name) if math.prod(case[0]) / math.prod(case[1]["stride"]) < most_products]
    for sizes, window in random.Random(0).sample(small, count):
        with Place("emulator") as place:
            check_both_layouts(place, sizes, window)


def test_the_rows_that_pytorch_rejects_raise(kernels):
    rejected = cases("ggml", rejected=True)
    assert len(rejected) == 56
    for sizes, window in rejected:
        x, w, _ = kernels.layer(*sizes)
        for operands in ((x, w), channels_first(x, w)):
            with pytest.raises(ValueError, match="is larger than"):
                convolution(w)(*operands, **window)

"""`to_layout` and `from_layout`, against the layouts' definitions."""

import numpy as np
import pytest
import torch
from fusion import check_fused

import tilewright as tw
from tilewright.ops.describe import layouts

IMAGE = np.arange(1, 2 * 70 * 3 * 5 + 1, dtype=np.float32).reshape(2, 70, 3, 5)
KINDS = [
    np.asarray,
    torch.from_numpy,
    pytest.param(lambda array: torch.from_numpy(array).cuda(), marks=pytest.mark.gpu),
]


def check_round_trip(array, layout, channels, expected):
    stored = tw.to_layout(array, layout)
    assert type(stored) is type(array)
    assert stored.tolist() == expected.tolist()
    assert tw.from_layout(stored, layout, channels).tolist() == array.tolist()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("block", [4, 8, 16, 32, 64])
def test_blocks_of_channels(kind, block):
    expected = np.zeros((2, -(-70 // block), 3, 5, block))
    for channel in range(70):
        expected[:, channel // block, :, :, channel % block] = IMAGE[:, channel]
    check_round_trip(kind(IMAGE), f"NC{block}HW{block}", 70, expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("block", [32, 64])
def test_blocks_of_columns(kind, block):
    matrices, expected = IMAGE.reshape(2, 15, 70), np.zeros((2, -(-70 // block), 15, block))
    for column in range(70):
        expected[:, column // block, :, column % block] = matrices[..., column]
    check_round_trip(kind(matrices), f"COL{block}", 70, expected)
    check_round_trip(kind(matrices[0]), f"COL{block}", 70, expected[0])


def test_channels_last():
    check_round_trip(IMAGE, "NHWC", None, IMAGE.transpose(0, 2, 3, 1))


def test_the_input_s_padding_is_never_read(anywhere):
    x, w, _ = anywhere.layer(1, 40, 3, 4, 5, 2, 2)
    blocked = tw.to_layout(x, "NC32HW32")
    clean = tw.conv2d(blocked, w, in_layout="NC32HW32")
    blocked[:, 1, :, :, 8:] = torch.nan
    assert torch.equal(tw.conv2d(blocked, w, in_layout="NC32HW32"), clean)


def test_a_new_layout_is_one_line(anywhere, monkeypatch):
    monkeypatch.setitem(layouts.LAYOUTS, "CHWN4", layouts.Layout("C*N", 4))
    assert tw.to_layout(IMAGE, "CHWN4")[3, 2, 4, 1, 2] == IMAGE[1, 14, 2, 4]
    x, w, _ = anywhere.layer(3, 10, 3, 4, 7, 2, 2)
    check_fused(anywhere, x, w, in_layout="CHWN4", out_layout="CHWN4", residual="whole")


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (tw.to_layout, (IMAGE, "NC3HW3"), "layout must be one of .* not 'NC3HW3'"),
        (tw.to_layout, (IMAGE[0, 0, 0], "COL32"), "at least two dimensions"),
        (tw.from_layout, (IMAGE, "NC4HW4"), r"the last of size 4, not shape \(2, 70, 3, 5\)"),
        (tw.from_layout, (np.ones((1, 2, 3, 3, 4)), "NC4HW4", 4), "cannot hold just channels=4"),
    ],
)
def test_bad_conversions(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(*arguments)

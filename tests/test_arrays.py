"""The kinds of array, and the host path's tiles."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import Place, assert_close, check_conv

import tilewright as tw
from tilewright.ops import host


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("where", ["host", "emulator"])
def test_numpy_in_and_out(where, dtype):
    with Place(where) as place:
        operands = place.layer(2, 16, 7, 8, 24, 3, 3, dtype=getattr(torch, dtype))
        expected = check_conv(*operands, padding=1)
        y = tw.conv2d(*(tensor.float().numpy().astype(dtype) for tensor in operands), padding=[1, np.int64(1)])
    assert (type(y), y.dtype.name) == (np.ndarray, dtype)
    assert y.strides == tuple(2 * stride for stride in expected.stride())
    np.testing.assert_array_equal(y.astype(np.float32), expected.float())


@pytest.mark.parametrize("where", ["host", "emulator"])
def test_flipped_filters(where):
    with Place(where) as place:
        x, w, _ = place.layer(1, 8, 5, 5, 8, 3, 2)
        y = tw.conv2d(x.numpy(), w.numpy()[::-1, :, ::-1])
    assert_close(torch.from_numpy(y), torch.conv2d(x.double(), w.flip(0, 2).double()))


class Foreign:
    def __init__(self, array):
        self.array = array
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    def __array_namespace__(self):
        return SimpleNamespace(from_dlpack=Foreign)


def test_other_libraries_go_through_dlpack():
    c = tw.matmul(Foreign(np.ones((2, 3), np.float16)), Foreign(np.ones((3, 4), np.float16)))
    assert isinstance(c, Foreign)
    np.testing.assert_array_equal(c.array, np.full((2, 4), 3))


def test_the_host_path_in_many_tiles(monkeypatch):
    monkeypatch.setattr(host, "TILE_ELEMENTS", 40)
    x, w, bias = Place("host").layer(3, 3, 13, 11, 5, 3, 4, dtype=torch.float32)
    for window in ({"padding": 2}, {"stride": (9, 2), "dilation": 2, "padding": (7, 0)}):
        assert check_conv(x.contiguous(), w.contiguous(), bias, **window).is_contiguous()

"""The kinds of array, and the host path's tiles."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import Place, assert_close, check_conv

import tilewright as tw
from tilewright.ops.execute import host
from tilewright.runtime import dlpack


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
    """A PyTorch tensor that shows only DLPack's methods."""

    def __init__(self, tensor):
        self.tensor, self.__dlpack_device__ = tensor, tensor.__dlpack_device__

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __array_namespace__(self):
        return SimpleNamespace(from_dlpack=lambda array: type(self)(torch.from_dlpack(array)))


class Immutable(Foreign):
    """As JAX's arrays, it exports capsules with no flags."""

    def __dlpack__(self, stream=None, **options):
        return self.tensor.__dlpack__(stream=stream)


@pytest.mark.parametrize("kind", [Foreign, Immutable])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_other_libraries_go_through_dlpack(anywhere, kind, dtype):
    a, b = (kind(torch.ones(shape, device=anywhere.device).to(dtype)) for shape in ((2, 3), (3, 4)))
    c = tw.matmul(a, b, out_dtype=dtype)
    assert (type(c), c.tensor.dtype, c.tensor.float().tolist()) == (kind, dtype, [[3] * 4] * 2)


def test_only_a_mutable_array_is_written(anywhere):
    a, out = Foreign(anywhere.randn(4, 4)), torch.zeros(4, 4, dtype=torch.float16, device=anywhere.device)
    with pytest.raises(ValueError, match="out is read-only"):
        tw.matmul(a, a, out=Immutable(out))
    assert not out.any()
    assert tw.matmul(a, a, out=(given := Foreign(out))) is given
    assert_close(out, a.tensor.double() @ a.tensor.double())


def test_an_immutable_librarys_gradient_through_reflection(anywhere):
    (x, w, _), window = anywhere.layer(1, 8, 4, 5, 8, 3, 3), {"padding": 1, "padding_mode": "reflect"}
    ours = tw.grad.conv2d_input(x.shape, Immutable(w), Immutable(x), **window).tensor
    assert torch.equal(ours, tw.grad.conv2d_input(x.shape, w, x, **window))
    assert ours.is_contiguous(memory_format=torch.channels_last)


def test_other_libraries_get_ieee_fp32_even_through_pytorch(kernels, monkeypatch):
    monkeypatch.setattr(dlpack, "_library_for", lambda *_: torch)
    x, w, _ = kernels.layer(1, 32, 6, 6, 8, 3, 3, dtype=torch.float32)
    assert_close(tw.conv2d(Foreign(x), Foreign(w)).tensor, torch.conv2d(x.double(), w.double()))


@pytest.mark.gpu
def test_jax_may_free_an_input_at_once(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jnp = pytest.importorskip("jax.numpy")
    for dtype in (jnp.bfloat16, jnp.float8_e4m3fn):
        for _ in range(3):
            # Our kernel waits behind this, while JAX's own stream does not.
            torch.cuda._sleep(50_000_000)
            product = tw.matmul(jnp.ones((256, 64), dtype), jnp.ones((64, 256), dtype), out_dtype=dtype)
            others = [jnp.zeros((256, 64), dtype) for _ in range(8)]
            assert (product.dtype, float(product.astype(jnp.float32).min())) == (dtype, 64)
    with pytest.raises(ValueError, match="out is read-only"):
        tw.matmul(product[:, :256], product[:, :64], out=others[0])


def negated(tensor):
    """The same values, as a view that negates its memory."""
    return (-tensor)._neg_view()


@pytest.mark.parametrize("name", ["input", "weight", "bias", "alpha", "residual", "out"])
def test_lazily_negated_views(anywhere, name):
    x, w, bias = anywhere.layer(1, 8, 5, 8, 1)
    arrays = {"input": x, "weight": w, "bias": bias, "alpha": bias + 1, "residual": x, "out": torch.zeros_like(x)}
    expected, given = tw.conv1d(**arrays).clone(), arrays | {"out": torch.zeros_like(x)}
    given[name] = negated(given[name])
    assert tw.conv1d(**given) is given["out"]
    assert torch.equal(given["out"], expected)


def test_a_gradient_penalty_through_abs(anywhere):
    """Autograd passes a ZeroTensor here, whose address is 0."""
    x, w = (anywhere.randn(*shape, dtype=torch.float32).round() for shape in ((1, 8, 4, 4), (8, 8, 2, 2)))

    def penalty(convolve):
        a, b = x.clone().requires_grad_(), w.clone().requires_grad_()
        (slope,) = torch.autograd.grad(convolve(a, b).abs().sum(), a, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), b)[0]

    assert_close(penalty(partial(tw.conv2d, precision="ieee")), penalty(torch.conv2d).double())


def test_batched_gradients(anywhere):
    x, w, _ = anywhere.layer(1, 2, 3, 2, 2, dtype=torch.float32)
    jacobian = partial(torch.autograd.functional.jacobian, vectorize=True)
    ours = jacobian(lambda x: tw.conv1d(x, w, precision="ieee"), x)
    assert_close(ours, jacobian(lambda x: torch.conv1d(x, w.double()), x.double()))


def freed(tensor, first_row=0):
    (copy := tensor.clone()[first_row:]).untyped_storage().resize_(0)
    return copy


@pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage)")
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (freed, "b has no memory behind it"),
        (lambda a: freed(torch.cat([a, a]), 4), "b has no memory behind it"),
        (torch.Tensor.to_sparse, "b must be a dense tensor, not a sparse_coo one"),
        (torch.Tensor.to_sparse_csr, "b must be a dense tensor, not a sparse_csr one"),
    ],
)
def test_tensors_with_no_plain_memory_are_refused(anywhere, spoil, message):
    a = anywhere.randn(4, 4)
    with pytest.raises((TypeError, ValueError), match=message):
        tw.matmul(a, spoil(a))


def test_what_cannot_be_read_or_written_by_its_address_is_refused():
    a = np.ones((2, 2), np.float32)
    with pytest.raises(ValueError, match="b has masked elements"):
        tw.matmul(a, np.ma.masked_less(a, 2))
    with pytest.raises(ValueError, match="out is read-only"):
        tw.matmul(torch.ones(2, 2), torch.ones(2, 2), out=torch._efficientzerotensor((2, 2)))
    with tw.emulate(), pytest.raises(ValueError, match="values must be plain memory"):
        tw.launch(lambda chip: None, values=negated(torch.ones(2)))


def test_the_host_path_in_many_tiles(monkeypatch):
    monkeypatch.setattr(host, "TILE_ELEMENTS", 40)
    x, w, bias = Place("host").layer(3, 3, 13, 11, 5, 3, 4, dtype=torch.float32)
    for window in ({"padding": 2}, {"stride": (9, 2), "dilation": 2, "padding": (7, 0)}):
        assert check_conv(x.contiguous(), w.contiguous(), bias, **window).is_contiguous()

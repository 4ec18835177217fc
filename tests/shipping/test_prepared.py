"""`tw.prepare`."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import Place, assert_close, channels_first, exact_conv, exact_transposed

import tilewright as tw


def kernel_names(run):
    names = [launch.kernel for launch in run.launches]
    run.launches.clear()
    return names


def test_the_filters_are_repacked_once_for_all_sizes():
    with Place("emulator") as place:
        x, w, bias = place.layer(1, 16, 6, 6, 16, 3, 3)
        (w,) = channels_first(w)
        usual = tw.conv2d(x, w, bias, padding=1)
        assert "tw_repack" in kernel_names(place.run)
        layer = tw.prepare(tw.conv2d, x, w, bias, padding=1)
        assert kernel_names(place.run).count("tw_repack") == 1
        assert torch.equal(layer(x), usual)
        assert_close(layer(wider := place.image(1, 16, 6, 7)), exact_conv(wider, w, bias, padding=1))
        assert "tw_repack" not in kernel_names(place.run)


def test_a_layer_owns_its_weights_and_folds_a_batch_norm(anywhere):
    x, w, bias = anywhere.layer(2, 8, 5, 6, 8, 3, 3)
    (w,), residual, out = channels_first(w), anywhere.image(2, 8, 5, 6), anywhere.image(2, 8, 5, 6)
    mean, variance, weight, shift = (anywhere.randn(8).abs() + 0.5 for _ in range(4))
    terms = mean, variance, weight, shift
    normed = F.batch_norm(2 * exact_conv(x, w, padding=1) + bias.view(8, 1, 1), *map(torch.Tensor.double, terms))
    layer = tw.prepare(tw.conv2d, x, w, bias, padding=1, alpha=2, activation="relu", batch_norm=(*terms, 1e-5))
    for each in (w, bias, *terms):
        each.fill_(torch.nan)
    assert_close(layer(x), normed.relu())
    assert layer(x, residual=residual, out=out) is out
    assert_close(out, (normed + residual).relu())


def test_each_phase_of_a_transposed_layer_keeps_its_own_filters(anywhere):
    x, w = channels_first(anywhere.image(1, 8, 4, 4), anywhere.image(8, 8, 3, 3))
    layer = tw.prepare(tw.conv_transpose2d, x, w, stride=2)
    assert_close(layer(2 * x), exact_transposed(2 * x, w, stride=2))


def test_a_product_on_numpy_arrays():
    a, b, ones = np.ones((3, 4), np.float32), np.ones((4, 2), np.float32), np.ones(2, np.float32)
    layer = tw.prepare(tw.matmul, a, b, batch_norm=(ones, 4 * ones, None, None, 0))
    assert layer(np.ones((5, 4), np.float32)).tolist() == [[1.5, 1.5]] * 5


def test_gradients_reach_the_input_alone():
    x, w = torch.randn(1, 2, 5, requires_grad=True), torch.randn(3, 2, 3, requires_grad=True)
    tw.prepare(tw.conv1d, x, w, precision="ieee")(x).sum().backward()
    assert w.grad is None
    assert_close(x.grad, torch.autograd.grad(F.conv1d(x, w).sum(), x)[0].double())


def test_bad_arguments():
    x, w, term = torch.ones(1, 2, 5), torch.ones(3, 2, 3), torch.ones(3)
    with pytest.raises(TypeError, match="stride goes to prepare"):
        tw.prepare(tw.conv1d, x, w)(x, stride=2)
    with pytest.raises(TypeError, match="leaves out= to each call"):
        tw.prepare(tw.conv1d, x, w, out=torch.ones(1, 3, 3))
    with pytest.raises(TypeError, match="batch_norm must be"):
        tw.prepare(tw.conv1d, x, w, batch_norm=(term, term))
    with pytest.raises(ValueError, match="must have one shape"):
        tw.prepare(tw.conv1d, x, w, batch_norm=(term, term[:2], None, None, 0))
    with pytest.raises(ValueError, match="channels"):
        tw.prepare(tw.conv1d, x, w)(torch.ones(1, 4, 5))

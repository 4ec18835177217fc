"""Which layers `enable` and the backend take on chips that have not been timed. The chip is mocked."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.records import seen
from tilewright.targets import named_chip
from tilewright.torch import layer
from tilewright.torch.eager import routes
from tilewright.torch.inductor import padding, rewrite

ON_A_GPU = SimpleNamespace(is_cuda=True, device=SimpleNamespace(index=0))


@pytest.mark.parametrize(
    ("target", "dense", "grouped"),
    [("sm90", True, True), ("sm80", False, True), ("sm89", False, True), ("gfx942", False, False)],
)
def test_the_rule(monkeypatch, target, dense, grouped):
    monkeypatch.setattr(layer, "gpu", lambda index: SimpleNamespace(chip=named_chip(target)))
    assert [not layer.why_not_faster(ON_A_GPU, groups) for groups in (1, 8)] == [dense, grouped]
    with tw.emulate("sm80"):
        assert not layer.why_not_faster(ON_A_GPU, 1)


@pytest.fixture
def run(monkeypatch):
    """An emulated chip that counts as untimed."""
    for module in (routes, padding, rewrite):
        monkeypatch.setattr(module, "why_not_faster", lambda tensor, groups: "untimed" if groups == 1 else None)
    with tw.emulate("sm80") as run:
        yield run


def step(function):
    torch.manual_seed(0)
    x, w = (torch.randn(shape, requires_grad=True) for shape in ((1, 4, 5, 5), (4, 4, 3, 3)))
    y = function(x, w)
    return y, *torch.autograd.grad(y.sum(), (x, w))


def padded_layer(x, w):
    return F.conv2d(F.pad(x, (1, 1, 1, 1)), w)


def test_enable_leaves_a_layer_until_it_is_told_to_take_it_always(run):
    try:
        tw.enable()
        expected = step(padded_layer)
        assert {(each.ran_on, each.why) for each in tw.report()} == {("PyTorch", "untimed")}
        assert not run.launches
        tw.enable(always=True)
        torch.testing.assert_close(step(padded_layer), expected, atol=2e-2, rtol=2e-2)
        assert [each.ran_on for each in tw.report()] == ["PyTorch"] * 2 + ["tilewright"] * 2
    finally:
        tw.disable()


def test_the_backend_does_the_same(run):
    expected = step(padded_layer)
    seen.clear()
    for options in ({}, {"always": True}):
        torch.compiler.reset()
        compiled = torch.compile(padded_layer, backend="tilewright", options=options)
        torch.testing.assert_close(step(compiled), expected, atol=2e-2, rtol=2e-2)
        assert bool(run.launches) == bool(options)
        if not options:
            left = [(each.operation, each.input, each.count, each.ran_on, each.why) for each in tw.report()]
            assert left == [(name, (1, 4, 7, 7), 1, "PyTorch", "untimed") for name in ("conv2d", "conv2d_backward")]

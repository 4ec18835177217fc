"""Which layers `enable` and the backend take: by the chip, and by tuning. The chip and the stopwatch are mocked."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.planning import store
from tilewright.records import seen
from tilewright.targets import named_chip
from tilewright.torch import layer
from tilewright.torch.eager import contender, norm_routes, routes
from tilewright.torch.inductor import rewrite, user_calls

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
    for module in (routes, user_calls, rewrite):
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


@pytest.fixture
def stopwatch(run, monkeypatch, empty_cache):
    """Our forward passes take 50 us and our gradients 150, and PyTorch's take 100. `stopwatch.calls` counts timings."""
    watch = SimpleNamespace(calls=0, chip=run.chip, is_capturing=False)

    def time_both(ours, theirs, device):
        watch.calls += 1
        results = ours(), theirs()
        is_several = isinstance(results[0], tuple)
        is_backward = is_several and results[0][-1] is None
        torch.testing.assert_close(*(each[:2] if is_several else each for each in results), atol=2e-2, rtol=2e-2)
        return store.Times(150 if is_backward else 50, 100)

    monkeypatch.setattr(contender, "nvidia_chip", lambda tensor: watch.chip)
    monkeypatch.setattr(contender, "is_capturing", lambda: watch.is_capturing)
    monkeypatch.setattr(contender, "time_both", time_both)
    return watch


def places(block):
    """Where the forward and the backward call of one step run."""
    tw.enable()
    try:
        with block:
            step(padded_layer)
        return [each.ran_on for each in tw.report()]
    finally:
        tw.disable()


def test_tuning_decides_and_the_store_remembers(stopwatch, empty_cache):
    assert places(tw.tuning()) == ["tilewright", "PyTorch"]
    assert tw.report()[1].why == "tuning timed its kernel at 100 us, and ours at 150"
    assert places(nullcontext()) == ["tilewright", "PyTorch"]
    assert places(torch.backends.cudnn.flags(enabled=True, deterministic=True)) == ["PyTorch"] * 2
    assert stopwatch.calls == 2
    for file in empty_cache.glob("layers/v1/*.json"):
        assert list(json.loads(file.read_text())) == ["version", "layer", "times"]
        file.write_text('{"times": {"ours_us": "1", "pytorch_us": 2}}')
    assert places(nullcontext()) == ["PyTorch"] * 2


def test_a_norm_is_timed_on_copies_of_its_running_statistics(stopwatch, monkeypatch):
    monkeypatch.setattr(norm_routes, "why_norm_not_faster", lambda tensor: "untimed")
    norm, x = torch.nn.BatchNorm1d(2), torch.randn(2, 2, 3)
    tw.enable()
    try:
        for block in (nullcontext(), tw.tuning()):
            with block:
                norm(x)
    finally:
        tw.disable()
    assert ([each.ran_on for each in tw.report()], stopwatch.calls) == (["PyTorch", "tilewright"], 1)
    torch.testing.assert_close(norm.running_mean, 0.19 * x.mean((0, 2)))


def test_hoppers_gradients_are_never_timed(stopwatch, monkeypatch):
    stopwatch.chip = named_chip("sm90")
    monkeypatch.setattr(routes, "why_not_faster", lambda tensor, groups: None)
    assert (places(tw.tuning()), stopwatch.calls) == (["tilewright"] * 2, 1)


def test_timing_waits_until_a_capture_is_over(stopwatch):
    tw.enable()
    try:
        with tw.tuning():
            for stopwatch.is_capturing, calls in ((True, 0), (False, 2)):
                step(padded_layer)
                assert stopwatch.calls == calls
    finally:
        tw.disable()


def test_a_kernel_that_is_quicker_than_the_host_gains_nothing():
    assert contender.why_lost(store.Times(12, 8)) is None


def test_the_backend_times_a_layer_before_it_takes_it(stopwatch):
    expected = step(padded_layer)
    seen.clear()
    torch.compiler.reset()
    with tw.tuning(), torch._inductor.config.patch(force_disable_caches=True):
        torch.testing.assert_close(
            step(torch.compile(padded_layer, backend="tilewright")), expected, atol=2e-2, rtol=2e-2
        )
    assert [(each.operation, each.ran_on) for each in tw.report()] == [
        ("conv2d", "tilewright"),
        ("conv2d_backward", "PyTorch"),
    ]


@pytest.mark.gpu
def test_both_sides_are_timed_on_the_gpu(empty_cache):
    x, w = (torch.randn(shape, device="cuda").half() for shape in ((32, 64, 56, 56), (64, 64, 3, 3)))
    tw.enable()
    try:
        tw.warmup(F.conv2d, x, w, tune=True)
    finally:
        tw.disable()
    (file,) = empty_cache.glob("layers/v1/*.json")
    assert all(10 < each < 1000 for each in json.loads(file.read_text())["times"].values())

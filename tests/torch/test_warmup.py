"""`warmup`: every call gives its true result, and afterwards everything is as it was."""

import copy
import dataclasses
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import Place, assert_close, enabled, python
from torch import nn

import tilewright as tw


def test_warmup_leaves_everything_as_it_was(kernels):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout(), nn.Conv2d(8, 2, 1)).to(kernels.device)
    optimizer, average = torch.optim.Adam(model.parameters()), copy.deepcopy(model).requires_grad_(False)
    model[3].bias.grad = torch.ones_like(model[3].bias)

    def step(x, *, generator):
        model(x.add_(random.random() + torch.rand(1, generator=generator).item())).sum().backward()
        optimizer.step()
        average[0].weight.data.lerp_(model[0].weight.data + 1, 0.5)

    def state():
        gradients = [each.grad for each in model.parameters()]
        randomness = torch.get_rng_state(), generator.get_state(), random.getstate()[1]
        return copy.deepcopy(
            [model.state_dict(), average.state_dict(), dict(optimizer.state), gradients, randomness, x]
        )

    x, generator = kernels.randn(2, 3, 5, 5, dtype=torch.float32), torch.Generator()
    before = state()
    with enabled():
        tw.warmup(step, x, generator=generator)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert not tw.report()
    assert not kernels.run or not kernels.run.launches


FROZEN_HEAP = """
import copy, gc, torch, tilewright as tw

def trainer():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4))
    optimizer = torch.optim.Adam(model.parameters())
    def step():
        model(torch.randn(2, 3, 5, 5)).square().mean().backward()
        optimizer.step()
    return step, lambda: copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])

def main():
    local_step, local_state = trainer()
    before = local_state(), global_state()
    gc.freeze()
    for step in (local_step, lambda: global_step()):
        tw.warmup(step)
    torch.testing.assert_close((local_state(), global_state()), before, rtol=0, atol=0)
    listed = set(map(id, gc.get_objects()))
    assert id(local_step) not in listed and id(step) in listed, "the freeze has changed"

global_step, global_state = trainer()
main()
"""


def test_models_that_the_collector_has_frozen_are_put_back(tmp_path):
    result = python("-c", FROZEN_HEAP, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.length, self.lazy = 0, nn.LazyLinear(2)

    def forward(self, x):
        if len(x) > self.length:
            self.length = len(x)
            self.register_buffer("table", torch.arange(len(x)))
        return self.lazy(x + self.table)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_warmup_among_modules_that_are_lazy_scripted_or_empty():
    model, scripted = Growing(), torch.jit.script(nn.BatchNorm1d(2))
    with torch.device("meta"):
        empty = nn.BatchNorm1d(2)
    tw.warmup(lambda: scripted(model(torch.ones(3)).expand(2, 2)))
    assert (model.length, scripted.num_batches_tracked, empty.running_mean.is_meta) == (0, 0, True)
    assert model(torch.ones(3)).shape == (2,)


def test_warmup_does_not_put_off_another_threads_calls():
    results = []
    thread = threading.Thread(target=lambda: results.append(tw.matmul(torch.ones(2, 3), torch.ones(3))))
    with Place("emulator") as place:
        tw.warmup(lambda: (thread.start(), thread.join(), results.append(tw.matmul(torch.ones(2, 5), torch.ones(5)))))
    assert [each.tolist() for each in results] == [[3, 3], [5, 5]]
    assert [launch.kernel for launch in place.run.launches] == ["tw_portable"]


@pytest.mark.gpu
@pytest.mark.parametrize("tune", [False, True])
def test_after_warmup_nothing_compiles(empty_cache, monkeypatch, tune):
    model = nn.Sequential(nn.Conv2d(8, 24 + 8 * tune, (1, 5)), nn.ReLU()).cuda().half()
    x = Place("gpu").randn(2, 8, 9, 9)
    with enabled():
        tw.warmup(model, x, tune=tune)
        monkeypatch.setattr("tilewright.runtime.binaries.binary", None)
        assert_close(model(x), copy.deepcopy(model).double()(x.double()))
    assert (empty_cache / "tuning").exists() == tune


def calls(place):
    """One of each operation, with every kind of term and option between them."""
    (x, w, bias), square = place.layer(2, 8, 5, 6, 8, 3, 3), place.randn(8, 8)
    blocks, scales = tw.to_layout(x, "NC4HW4"), place.randn(8, dtype=torch.float32)
    return [
        lambda: tw.conv2d(x, w, bias, padding=1, padding_mode="reflect", alpha=scales, residual=x, activation="gelu"),
        lambda: tw.conv2d(blocks, w, padding="same", residual=blocks, beta=2, in_layout="NC4HW4", out_layout="NC4HW4"),
        lambda: tw.conv2d(x[0], w[:, :4], stride=2, groups=2, activation=lambda y: y * y, out_dtype=torch.float32),
        lambda: tw.conv_transpose2d(x, w, bias, stride=2, padding=((2, 0), (0, 1)), output_padding=1),
        lambda: tw.grad.conv2d_input((2, 8, 10, 12), w, x, stride=2, padding=1),
        lambda: tw.grad.conv2d_weight(x, w.shape, x, padding=1, padding_mode="circular"),
        lambda: tw.matmul(square, square, bias, alpha=0.5, out=torch.empty_like(square).T),
        lambda: tw.matmul(square, bias),
    ]


def test_pytorch_stands_in_with_true_results(kernels):
    every, results = calls(kernels), []
    tw.warmup(lambda: results.extend(call() for call in every))
    assert not kernels.run or not kernels.run.launches
    for during, after in zip(results, [call() for call in every], strict=True):
        assert (during.dtype, during.stride()) == (after.dtype, after.stride())
        assert (during - after).double().norm() < 1e-3 * after.double().norm()


def test_what_pytorch_cannot_match_runs_on_our_kernels(kernels):
    q, (x, w, _), results = (
        kernels.randn(8, 16, dtype=torch.int8),
        kernels.layer(1, 8, 4, 8, 2, dtype=torch.float32),
        [],
    )
    tw.warmup(lambda: results.extend([tw.matmul(q, q.T), tw.conv1d(x, w, precision="ieee")]))
    assert torch.equal(results[0].double(), q.double() @ q.double().T)
    assert_close(results[1], F.conv1d(x.double(), w.double()))


def test_a_result_that_the_function_keeps_is_true(kernels):
    (x, w, _), known = kernels.layer(1, 8, 4, 4, 8, 3, 3), {}
    with enabled():
        tw.warmup(lambda: known.update(result=F.conv2d(x, w, padding=1)))
    assert_close(known["result"], F.conv2d(x.double(), w.double(), padding=1))


@torch.no_grad()
def test_a_frozen_graph_folds_true_results(kernels):
    class Learned(nn.Module):
        def __init__(self):
            super().__init__()
            self.start, self.conv = nn.Parameter(torch.randn(1, 8, 4, 4)), nn.Conv2d(8, 8, 3)

        def forward(self, x):
            return x + self.conv(F.pad(self.start, (1, 1, 1, 1)))

    model, x = Learned().to(kernels.device, torch.float16).eval(), kernels.randn(1, 8, 4, 4)
    exact = copy.deepcopy(model).double()(x.double())
    with torch._inductor.config.patch(freezing=True):
        tw.warmup(compiled := torch.compile(model, backend="tilewright"), x)
        assert_close(compiled(x), exact)


class Restless(nn.Conv2d):
    def __init__(self):
        super().__init__(4, 4, 1)
        self.total, self.history, self.cache = torch.zeros(4), [np.zeros(2)], SimpleNamespace(keys=[torch.ones(1)])

    def forward(self, x):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.25)
        self.bias = nn.Parameter(self.bias + 1)
        self.total.numpy()[:] += 1
        self.history[0] += 1
        self.history.append(None)
        self.cache.keys[0].resize_(3).fill_(2)
        self.requires_grad_(False).extra = nn.Identity()
        return super().forward(x)


def test_weights_and_attributes_are_put_back_however_they_changed():
    model = Restless()
    bias, before = model.bias, copy.deepcopy(model)
    tw.warmup(model, torch.ones(1, 4, 2, 2))
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert model.bias is bias
    assert (model.weight.requires_grad, list(model.children())) == (True, [])
    assert [each.tolist() for each in (model.total, *model.history, *model.cache.keys)] == [[0] * 4, [0, 0], [1]]


def test_weights_that_compiled_code_updates_are_put_back():
    model = nn.Linear(2, 2)
    before = model.weight.clone()
    tw.warmup(torch.compile(torch.no_grad()(lambda: model.weight.mul_(3))))
    assert torch.equal(model.weight, before)


@pytest.mark.filterwarnings("ignore:Detected call of")
def test_schedulers_and_scalers_stay_in_step():
    diffusers = pytest.importorskip("diffusers")

    def three_steps(warm):
        weight = nn.Parameter(torch.ones(1))
        optimizer, noise = torch.optim.SGD([weight], 1.0, momentum=0.5), diffusers.EulerDiscreteScheduler()
        schedule, scaler = torch.optim.lr_scheduler.StepLR(optimizer, 2), torch.amp.GradScaler("cpu", growth_interval=2)
        noise.set_timesteps(5)

        def step():
            scaler.scale(weight.square().sum()).backward()
            scaler.step(optimizer), scaler.update(), schedule.step(), optimizer.zero_grad()
            noise.step(torch.ones(1), noise.timesteps[0], noise.scale_model_input(torch.ones(1), noise.timesteps[0]))
            return weight.item(), schedule.get_last_lr(), scaler.get_scale(), noise.step_index

        if warm:
            tw.warmup(step)
        return [step() for _ in range(3)]

    assert three_steps(warm=True) == three_steps(warm=False)


@dataclasses.dataclass(slots=True)
class Batch:
    pixels: np.ndarray
    labels: dict
    seen: int = 0


def test_nested_arguments_are_put_back_even_after_an_error():
    batch, generator = Batch(np.ones(2), {"a": [torch.ones(1)], "b": {1}}), np.random.default_rng(0)

    def consume(batches, *, generator):
        (batch,) = batches
        batch.pixels *= generator.random()
        batch.labels.pop("a")[0].zero_()
        batch.labels["b"].add(2)
        batch.seen += 1
        raise KeyError

    with pytest.raises(KeyError):
        tw.warmup(consume, [batch], generator=generator)
    assert (batch.pixels.tolist(), list(batch.labels.items()), batch.seen) == ([1, 1], [("a", [1]), ("b", {1})], 0)
    assert generator.random() == np.random.default_rng(0).random()


def test_arguments_are_put_back_without_pytorch(tmp_path):
    code = (
        "import sys, numpy, tilewright as tw; a = numpy.ones((2, 2), 'f4'); tw.warmup(tw.matmul, a + 1, a + 1, out=a)"
    )
    assert python("-c", f"{code}; print(a.sum(), 'torch' in sys.modules)", cwd=tmp_path).stdout == "4.0 False\n"


def test_what_cannot_be_put_back_is_left_as_one_call_leaves_it():
    def lazy_model():
        torch.manual_seed(0)
        return nn.Sequential(nn.LazyConv2d(8, 3), nn.LazyBatchNorm2d())

    x, reader = torch.randn(2, 4, 5, 5), SimpleNamespace(lines=iter("ab"), count=0)
    (called := lazy_model())(x)
    tw.warmup(warmed := lazy_model(), x)
    assert repr(warmed) == repr(called)
    torch.testing.assert_close(warmed.state_dict(), called.state_dict())
    tw.warmup(lambda reader: setattr(reader, "count", len(next(reader.lines))), reader)
    assert (reader.count, list(reader.lines)) == (1, ["b"])

"""The `torch.compile` backend: what it folds, and that the results stay right."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from operators import in_memory_order
from support import Place
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.codecache import PyCodeCache
from torch._inductor.utils import run_and_get_code

import tilewright as tw
from tilewright.cli.bench.networks import with_real_norms
from tilewright.records import seen
from tilewright.torch import backend


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def place(request, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    torch.compiler.reset()
    seen.clear()
    with Place(request.param) as place:
        yield place


def calls():
    """Our calls so far, sorted, each as its name with what it fuses."""
    ours = (each for each in tw.report() if each.ran_on == "tilewright")
    return sorted(" ".join([each.operation, *each.fused]) for each in ours for _ in range(each.count))


def kernels_of(place, function):
    """The names of our kernels that a function launches."""
    if place.run:
        before = len(place.run.launches)
        function()
        return [each.kernel for each in place.run.launches[before:]]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
        torch.cuda.synchronize()
    return [each.name for each in profile.events() if each.name.startswith("tw_")]


def assert_as_good_as_eager(ours, model, *inputs):
    """The error against fp64 is at most twice that of the model as it is."""
    exact = copy.deepcopy(model).double()(*(each.double() for each in inputs))
    eager = model(*inputs)
    assert (ours.dtype, ours.stride()) == (eager.dtype, eager.stride())
    assert (ours - exact).norm() <= 2 * (eager - exact).norm()


class Blocks(nn.Module):
    """One of each: a ResNet's shortcut, a diffusion model's embedding, and ConvNeXt's linear layers."""

    def __init__(self):
        super().__init__()
        self.stem, self.stem_norm = nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"), nn.BatchNorm2d(8)
        self.main = nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(8, 16, 2, 2, bias=False), nn.BatchNorm2d(16))
        self.shortcut = nn.Conv2d(8, 16, 1, 2)
        self.depthwise = nn.Conv2d(16, 16, 3, padding=1, groups=16)
        self.up, self.down, self.gain = nn.Linear(16, 32), nn.Linear(32, 16), nn.Parameter(torch.randn(16))
        self.head = nn.Linear(16, 8)

    def forward(self, x, embedding):
        x = F.hardswish(self.stem_norm(self.stem(x)))
        x = (self.main(x) + self.shortcut(x)).relu_()
        y = F.silu(self.depthwise(x) + embedding[:, :, None, None]).permute(0, 2, 3, 1)
        x = x + (self.gain * self.down(F.gelu(self.up(y)))).permute(0, 3, 1, 2)
        return self.head(x.mean((2, 3)))


@torch.no_grad()
def test_folding_with_dynamic_shapes_and_an_edited_weight(place):
    model = with_real_norms(Blocks()).to(place.device, torch.float16).eval()
    compiled = torch.compile(model, backend="tilewright", dynamic=True, fullgraph=True)
    inputs = place.randn(5, 3, 7, 9), place.randn(5, 16)
    assert_as_good_as_eager(compiled(*inputs), model, *inputs)
    assert calls() == [
        "conv2d bias",
        "conv2d bias residual activation",
        "conv2d reflect padding shift alpha bias activation",
        "conv2d shift alpha bias residual activation",
        "matmul bias activation",
        "matmul shift alpha residual",
    ]
    assert [each.stopped_by for each in tw.report()][::5] == ["several readers: conv2d, convolution", "mean"]
    model.stem_norm.weight.neg_()
    model.main[1].weight.data = -model.main[1].weight
    inputs = place.randn(2, 3, 11, 5), place.randn(2, 16)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_as_good_as_eager(compiled(*inputs), model, *inputs)


@torch.no_grad()
def test_freezing_folds_constants(place):
    layers = nn.Conv2d(3, 8, 2), nn.BatchNorm2d(8), nn.ReLU6(), nn.ConvTranspose2d(8, 4, 2, 2), nn.Tanh()
    model, x = with_real_norms(nn.Sequential(*layers)).to(place.device, torch.float16).eval(), place.randn(2, 3, 5, 6)
    with torch._inductor.config.patch(freezing=True):
        assert_as_good_as_eager(torch.compile(model, backend="tilewright", mode="reduce-overhead")(x), model, x)
    assert set(calls()) == {"conv2d bias activation", "conv_transpose2d bias activation"}


class Bottleneck(nn.Module):
    """As in a ResNet, the shortcut's layer comes after the one to which it is added."""

    def __init__(self):
        super().__init__()
        self.main = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
        self.main += nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16))
        self.shortcut = nn.Sequential(nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16))

    def forward(self, x):
        return (self.main(x) + self.shortcut(x)).relu().amax()


@torch.no_grad()
def test_a_graph_launches_directly_and_survives_inductors_cache(place):
    model, x = with_real_norms(Bottleneck()).to(place.device, torch.float16).eval(), place.image(1, 16, 4, 4)
    compiled = torch.compile(model, backend="tilewright")
    expected, (code,) = run_and_get_code(compiled, x)
    assert_as_good_as_eager(expected, model, x)
    assert "torch.ops.tilewright" not in code[code.index("def call(") :]
    # Only the maximum is Inductor's: the norms' terms, the filters' copies and the residual need no kernel of theirs.
    assert code.count("= async_compile.") == 1
    first, *others = kernels_of(place, lambda: compiled(x))
    assert (first, len(others)) == ("tw_many_jobs", 3)

    torch.compiler.reset()
    PyCodeCache.cache_clear()
    counters.clear()
    seen.clear()
    compiled = torch.compile(model, backend="tilewright")
    assert torch.equal(compiled(x), expected)
    assert (counters["inductor"]["fxgraph_cache_hit"], len(calls())) == (1, 3)

    # Settings and alignment are read in each call, and not when the graph is compiled.
    with torch.compiler.set_stance("fail_on_recompile"):
        with tw.force("portable"):
            assert kernels_of(place, lambda: compiled(x)) == ["tw_many_jobs"] + ["tw_portable"] * 3
        weight = model.shortcut[0].weight
        weight.data = weight.new_empty(weight.numel() + 1)[1:].view_as(weight).copy_(weight)
        assert_as_good_as_eager(compiled(x), model, x)
    with torch.profiler.profile() as profile:
        compiled(x)
    assert [each.name for each in profile.events() if each.device_type.name == "CPU"].count("tilewright::conv2d") == 3


@torch.no_grad()
def test_calls_in_branches(place):
    """Only the first branch has layers in a row, which become channels-last. Both must give the same strides."""

    def model(x, w, scale):
        def two_layers():
            return F.conv2d(F.conv2d(x, w[:, :, :1, :1]), w) * by_channel(scale.sqrt())

        return torch.cond(x.sum() > 0, two_layers, lambda: F.conv2d(x[:, :, 1:], w[:, :, 1:]))

    compiled = torch.compile(model, backend="tilewright", fullgraph=True)
    x, w, scale = whole(place, 1, 4, 3, 3).abs(), whole(place, 4, 4, 2, 2), whole(place, 4).square()
    for signed in (x, -x):
        assert torch.equal(compiled(signed, w, scale), model(signed, w, scale))
    assert calls() == ["conv2d", "conv2d", "conv2d alpha"]


def test_training(place):
    layers = nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.ConvTranspose2d(8, 4, 2, 2), nn.GroupNorm(2, 4), nn.Conv2d(4, 2, 1)
    model, x = nn.Sequential(*layers).to(place.device), place.randn(2, 3, 6, 6, dtype=torch.float32)
    exact = copy.deepcopy(model).double()
    compiled = torch.compile(model, backend="tilewright", options={"epilogue_fusion": False})
    tw.warmup(lambda: compiled(x).sum().backward())
    assert not calls()
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(x).square().sum().backward()
    exact(x.double()).square().sum().backward()
    for ours, expected in zip(model.parameters(), exact.parameters(), strict=True):
        assert (ours.grad - expected.grad).norm() < 5e-3 * expected.grad.norm()
    assert "conv2d bias activation" in calls()
    assert calls().count("conv2d_weight") == 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_under_autocast_inductor_casts_no_weight_and_no_bf16_gradient(place, dtype, monkeypatch):
    monkeypatch.setattr("torch._inductor.decomposition.is_gpu", lambda device: True)
    layers = (
        nn.Conv2d(8, 16, 1, bias=False),
        nn.ReLU(),
        nn.Conv2d(16, 16, 3, groups=16),
        nn.Conv2d(16, 8, 3, bias=False),
    )
    model, x = nn.Sequential(*layers).to(place.device), place.image(2, 8, 7, 7, dtype=dtype)
    model = model.to(memory_format=torch.channels_last)
    exact, compiled = copy.deepcopy(model).double(), torch.compile(model, backend="tilewright")

    def step():
        with torch.autocast(place.device, dtype):
            losses = [compiled(x).sum() for _ in range(2)]
        # What the forward graph saved must outlast another call, and an edit of the weight.
        model[-1].weight.data.zero_()
        losses[0].backward()

    _, (forward, backward) = run_and_get_code(step)
    exact(x.double()).sum().backward()
    for ours, expected in zip(model.parameters(), exact.parameters(), strict=True):
        assert (ours.grad - expected.grad).norm() < 2e-2 * expected.grad.norm()
        assert ours.grad.squeeze().stride() == ours.squeeze().stride()
    assert "= async_compile." not in forward
    assert calls().count("conv2d_weight_and_bias") == 1
    sites = [line for line in backward.splitlines() if line.startswith("tw_site")]
    assert sum('"out_dtype": "float32"' in line for line in sites) == (3 if dtype == torch.bfloat16 else 0)


def test_a_cast_weight_that_the_program_sees_is_not_taken_from_a_job(place):
    def model(x, w):
        cast = w.half()
        return F.conv2d(F.conv2d(x, cast), cast), cast.view(-1)[5:], cast[1]

    x, w = place.image(1, 16, 6, 6), place.randn(16, 16, 3, 3, dtype=torch.float32, scale=0.1).requires_grad_()
    (_, *ours), (_, *expected) = torch.compile(model, backend="tilewright")(x, w), model(x, w)
    torch.testing.assert_close(ours, expected, atol=0, rtol=0, check_stride=True)


def test_a_tensor_that_is_read_by_its_strides_keeps_its_layout(place):
    def model(x, w):
        return F.conv2d(F.conv2d(x, w).softmax(1).as_strided((1, 4, 3, 3), (1, 2, 3, 4)), w)

    x, w = place.randn(1, 4, 4, 4), place.randn(4, 4, 2, 2)
    torch.testing.assert_close(torch.compile(model, backend="tilewright")(x, w), model(x, w), atol=0.05, rtol=0.01)
    assert calls() == ["conv2d"] * 2


def whole(place, *shape):
    """Small integers, which every type multiplies exactly."""
    return torch.randint(-3, 4, shape, device=place.device).float()


def by_channel(term):
    return term.view(-1, 1, 1)


PROGRAMS = {
    "a custom operator": lambda x, w, b: in_memory_order(F.conv2d(F.conv2d(x, w).relu(), w, b).contiguous()),
    "a sum of masks": lambda x, w, b: (y := F.conv2d(x, w, b)) * ((y > 0) + (y > 1)),
    "a division by zero": lambda x, w, b: F.conv2d(x, w, b + 0.5) / by_channel(b + 2),
    "an infinite scale": lambda x, w, b: (F.conv2d(x, w, b) - by_channel(b / 2)) * by_channel(1 / (b - 1)) + 1,
    "rounding by a number": lambda x, w, b: (F.conv2d(x / 8, w, b / 4) + 12582912.0) - 12582912.0,
    "rounding by a tensor": lambda x, w, b: (F.conv2d(x / 8, w, b / 4) + (c := by_channel(b + 12582912))) - c,
    "a truncated residual": lambda x, w, b: F.conv2d(x, w, b) + (x / 2).int(),
    "a view after a circular pad": lambda x, w, b: F.conv2d(
        F.pad(x.contiguous(memory_format=torch.channels_last), (1, 1, 1, 1), "circular"), w
    ).view(2, -1),
    "a pad that is used twice": lambda x, w, b: F.conv2d(padded := F.pad(x, (1, 1, 1, 1)), padded),
    "a view as the result": lambda x, w, b: F.conv2d(F.conv2d(x, w), w)[:, 1:],
    "sizes that depend on data": lambda x, w, b: F.linear(F.conv2d(F.conv2d(x, w), w)[x[:, 0, 0, 0] < 9], w[..., 0, 0]),
}


@torch.no_grad()
def test_a_program_keeps_its_meaning(place):
    """They are compiled as one, since much of a compilation's time is fixed. Each has its own operands."""
    bias = torch.tensor([1.0, -2, 3, 1], device=place.device)
    inputs = {name: (whole(place, 2, 4, 4, 4), whole(place, 4, 4, 1, 1), bias) for name in PROGRAMS}

    def every(inputs):
        return {name: program(*inputs[name]) for name, program in PROGRAMS.items()}

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        ours = torch.compile(every, backend="tilewright", fullgraph=True)(inputs)
    torch.testing.assert_close(ours, every(inputs), rtol=1e-6, atol=1e-6, equal_nan=True, check_stride=True)


def test_gradients_keep_their_strides(place):
    def gradients(function):
        return torch.autograd.grad(function(*leaves).square().sum(), leaves)

    def model(x, first, second):
        return F.conv2d(F.conv2d(F.pad(x * x, (1, 1, 1, 1), "reflect"), first).relu(), second)

    leaves = [whole(place, *shape).sign().requires_grad_() for shape in ((2, 4, 4, 4), (4, 4, 3, 3), (4, 4, 2, 2))]
    ours = gradients(torch.compile(model, backend="tilewright"))
    torch.testing.assert_close(ours, gradients(model), rtol=2e-3, atol=0, check_stride=True)


@torch.no_grad()
def test_a_users_pass_learns_that_the_graph_is_for_inference(place):
    if not (base := getattr(torch._inductor.custom_graph_pass, "CustomInferenceAwareGraphPass", None)):
        pytest.skip("this PyTorch has no such pass")
    told = []
    own = type(
        "Own", (base,), {"__call__": lambda _, graph, is_inference: told.append(is_inference), "uuid": lambda _: None}
    )
    compiled = torch.compile(
        lambda x: F.conv1d(x, x), backend="tilewright", options={"post_grad_custom_pre_pass": own()}
    )
    assert compiled(torch.ones(2, 2, 2, device=place.device)).eq(4).all()
    assert (told, calls()) == ([True], ["conv1d"])


def test_inductors_cache_key_covers_all_our_source():
    assert set(backend._SOURCES) == set(map(str, Path(tw.__file__).parent.rglob("*.py")))


def test_an_unknown_option_is_refused():
    with pytest.raises(RuntimeError, match="nonsense"):
        torch.compile(torch.relu, backend="tilewright", options={"nonsense": 1})(torch.ones(1))

"""PyTorch's own norms, under `enable` and through the backend."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import TOLERANCES, assert_close, enabled, ran_on_ours
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

import tilewright as tw


def randomised(model, place):
    with torch.no_grad():
        for each in (*model.parameters(), *model.buffers()):
            if each.dim() == 1:
                each.uniform_(0.5, 1.5)
    return model.to(place.device)


def step(function, model, x):
    """The output, the gradients and the buffers."""
    x = x.detach().requires_grad_()
    y = function(x)
    gradient = torch.linspace(0, 999, y.numel(), device=y.device).sin().half().view(y.shape).to(y.dtype)
    return y, *torch.autograd.grad(y, [x, *model.parameters()], gradient), *model.buffers()


NORMS = {
    "group": lambda: nn.GroupNorm(2, 8),
    "group, no terms": lambda: nn.GroupNorm(4, 8, affine=False),
    "batch": lambda: nn.BatchNorm2d(8),
    "batch, a plain average": lambda: nn.BatchNorm2d(8, momentum=None, affine=False),
    "batch, frozen": lambda: nn.BatchNorm2d(8).eval(),
    "instance": lambda: nn.InstanceNorm2d(8, affine=True, track_running_stats=True),
}


@pytest.mark.parametrize(("last", "dtype"), [(False, torch.float16), (True, torch.float32)])
@pytest.mark.parametrize("name", NORMS)
def test_enable_gives_pytorchs_values_types_and_strides(kernels, name, last, dtype):
    ours = randomised(NORMS[name](), kernels).to(dtype)
    theirs, wide = copy.deepcopy(ours), copy.deepcopy(ours).double()
    for _ in range(2):
        x = (kernels.image if last else kernels.randn)(2, 8, 3, 4, dtype=dtype)
        expected = zip(step(theirs, theirs, x), step(wide, wide, x.double()), strict=True)
        with enabled():
            found = step(ours, ours, x)
        assert ran_on_ours() == 2
        for actual, (model, exact) in zip(found, expected, strict=True):
            assert (actual.dtype, actual.stride()) == (model.dtype, model.stride())
            assert (actual - exact).double().norm() <= 2 * TOLERANCES[dtype] * exact.double().norm()


def test_enable_leaves_what_we_do_not_cover(kernels):
    x = kernels.randn(2, 4, 3, dtype=torch.float32)
    with enabled():
        for each in (x.double(), x[:, :, 0], x[:0]):
            assert F.group_norm(each, 2).shape == each.shape
        with pytest.raises(RuntimeError, match="running_mean"):
            torch.batch_norm(x, None, None, None, None, False, 0.1, 1e-5, False)
    assert {each.why for each in tw.report()} == {"it is in float64", "it has no pixels", "it is empty"}


def test_warmup_compiles_norms_and_puts_their_statistics_back(kernels):
    model, x = nn.BatchNorm1d(4).to(kernels.device), kernels.randn(2, 4, 3, dtype=torch.float32) + 1
    with enabled():
        tw.warmup(model, x)
        assert not model.running_mean.any()
        model(x)
    assert ran_on_ours() == 1
    torch.testing.assert_close(model.running_mean, 0.1 * x.mean((0, 2)))


def norm_calls():
    norms = (each for each in tw.report() if "norm" in each.operation)
    return sorted(" ".join([each.operation, each.layout, *each.fused]) for each in norms for _ in range(each.count))


class Blocks(nn.Module):
    """A MobileNet's stem, a ResNet's block, a U-Net's, and a diffusion model's with its time embedding."""

    def __init__(self):
        super().__init__()
        self.convolutions = nn.ModuleList(nn.Conv2d(8, 8, 3, padding=1, bias=False) for _ in range(5))
        self.stem, self.block = nn.BatchNorm2d(8), nn.BatchNorm2d(8, momentum=0.5)
        self.instance, self.group = nn.InstanceNorm2d(8, affine=True), nn.GroupNorm(2, 8)
        self.embedding = nn.Parameter(torch.randn(2, 8, 1, 1))

    def diffusion(self, x):
        return self.convolutions[4](F.silu(self.group(self.convolutions[3](x) + self.embedding)))

    def forward(self, x):
        x = F.relu6(self.stem(self.convolutions[0](x)), inplace=True)
        y = self.block(F.conv2d(F.pad(x, (1, 1, 1, 1)), self.convolutions[1].weight))
        y += x
        x = F.leaky_relu(self.instance(self.convolutions[2](y.relu_())), 0.1)
        return checkpoint(self.diffusion, x, use_reentrant=False)


def test_the_backend_fuses_what_surrounds_a_norm_in_both_passes(rewritten):
    ours, x = randomised(Blocks(), rewritten), rewritten.randn(2, 8, 5, 6, dtype=torch.float32)
    wide = copy.deepcopy(ours).double()
    found, (forward, _) = run_and_get_code(step, torch.compile(ours, backend="tilewright", fullgraph=True), ours, x)
    for actual, exact in zip(found, step(wide, wide, x.double()), strict=True):
        assert (actual - exact).double().norm() <= 1e-5 * exact.double().norm()
        assert actual.squeeze().stride() == exact.squeeze().stride()
    assert norm_calls() == [
        "batch_norm channels-last activation",
        "batch_norm channels-last residual activation",
        "batch_norm_backward channels-last activation",
        "batch_norm_backward channels-last residual activation",
        *["group_norm channels-last activation"] * 3,
        *["group_norm_backward channels-last activation"] * 2,
    ]
    assert sum(each.count for each in tw.report() if "statistics" in each.fused) >= 4
    assert [each.fused for each in tw.report() if each.operation == "conv2d_input"].count(("residual",)) == 1
    assert "native_batch_norm" not in "".join(line for line in forward.splitlines() if "fused" in line)


def test_a_convolutions_loader_applies_the_norm_before_it(rewritten, dear_passes):
    layers = nn.Conv2d(8, 64, 1), nn.GroupNorm(4, 64), nn.SiLU(), nn.Conv2d(64, 64, 3, padding=1)
    ours = randomised(nn.Sequential(*layers), rewritten).half().requires_grad_(False)
    compiled = torch.compile(ours, backend="tilewright", dynamic=True)
    for samples, size in ((3, 6), (2, 9)):
        x = rewritten.randn(samples, 8, size, 10)
        y, exact = compiled(x), copy.deepcopy(ours).double()(x.double())
        assert_close(y, exact)
    assert sum(each.count for each in tw.report() if "prologue" in each.fused) == 2


def test_an_input_gradient_gives_a_norm_its_sums(rewritten, dear_passes):
    layers = nn.Conv2d(8, 128, 1), nn.BatchNorm2d(128), nn.SiLU(), nn.Conv2d(128, 16, 1)
    ours, x = randomised(nn.Sequential(*layers), rewritten), rewritten.randn(4, 8, 9, 7, dtype=torch.float32)
    wide, autocast = copy.deepcopy(ours).double(), torch.autocast(rewritten.device, torch.bfloat16)
    twin, compiled = copy.deepcopy(ours), autocast(torch.compile(ours, backend="tilewright"))
    results = step(compiled, ours, x), step(autocast(twin), twin, x), step(wide, wide, x.double())
    for actual, eager, exact in zip(*results, strict=True):
        assert (actual - exact).double().norm() <= 2 * (eager - exact).double().norm()
    assert ("norm sums",) in [each.fused for each in tw.report()]


class GroupNormAsOnGpu(nn.GroupNorm):
    """Autocast widens its input there, and PyTorch then copies that to channels-first."""

    def forward(self, x):
        return super().forward(x if x.is_cuda else x.to(self.weight.dtype).contiguous())


def test_the_backend_under_autocast_with_dynamic_shapes(rewritten):
    layers = nn.Conv2d(4, 8, 1), GroupNormAsOnGpu(4, 8), nn.GELU(), nn.Conv2d(8, 4, 1)
    ours = randomised(nn.Sequential(*layers), rewritten).to(memory_format=torch.channels_last)
    wide, autocast = copy.deepcopy(ours).double(), torch.autocast(rewritten.device, torch.bfloat16)
    compiled = autocast(torch.compile(ours, backend="tilewright", dynamic=True))
    for size in (5, 7):
        x = rewritten.image(size - 3, 4, size, 6, dtype=torch.float32)
        results = step(compiled, ours, x), step(autocast(ours), ours, x), step(wide, wide, x.double())
        for actual, eager, exact in zip(*results, strict=True):
            assert actual.dtype == eager.dtype
            assert (actual - exact).norm() <= 2 * (eager - exact).norm()
        assert results[0][0].stride() == results[1][0].stride()
    assert {each.removeprefix("group_norm").removeprefix("_backward") for each in norm_calls()} == {
        " channels-last activation"
    }

"""`tw.rewrite` and `tw.freeze`. tests/torch/test_backend_differential.py draws further programs."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_close
from torch import nn

import tilewright as tw

BATCH = ({0: torch.export.Dim("batch", max=64)},)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(8, 8, 3, bias=False), nn.Conv2d(8, 8, 3, padding=1)
        self.batch_norm, self.group_norm = nn.BatchNorm2d(8), nn.GroupNorm(2, 8)
        self.batch_norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        y = (self.batch_norm(self.first(F.pad(x, (1, 1, 1, 1), "reflect"))) + x).relu()
        y = self.second(F.interpolate(F.silu(self.group_norm(y)), scale_factor=2))
        return tw.conv2d(y, self.second.weight)


@pytest.fixture(params=DEVICES)
def block(request):
    """A model, an input, and their program."""
    torch.manual_seed(0)
    model, x = Block().eval().to(request.param), torch.randn(3, 6, 6, 8, device=request.param).movedim(-1, 1)
    # On the GPU, PyTorch's reflecting pad makes any image channels-first. A pad that changes the layout is not folded.
    x = x.contiguous() if x.is_cuda else x
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield model, x, torch.export.export(model, (x[:2],), dynamic_shapes=BATCH)


def operators(program):
    return {str(node.target) for node in program.graph.nodes if node.op == "call_function"}


def test_a_program_is_fused_and_then_frozen_and_is_itself_left_alone(block):
    model, x, program = block
    before, rewritten = str(program), tw.rewrite(program)
    frozen, expected = tw.freeze(rewritten), model(x).double()
    assert str(program) == before
    assert all(each.requires_grad for each in model.parameters())
    assert not any(name in str(operators(rewritten)) for name in ("aten.conv", "relu", "silu", "upsample", "pad"))
    copies = {"aten.clone.default"} if x.is_contiguous() else set()
    assert {each for each in operators(frozen) if each.startswith("aten")} == {"aten.permute.default", *copies}
    assert frozen.range_constraints == program.range_constraints
    assert_close(rewritten.module()(x), expected)
    assert rewritten.module()(x[:1]).stride() == model(x[:1]).stride()
    # Only the frozen one has the norm's terms worked out.
    model.batch_norm.running_var.mul_(4)
    assert_close(rewritten.module()(x), model(x).double())
    assert_close(frozen.module()(x), expected)


def test_it_goes_through_aotinductor(block, tmp_path):
    model, x, program = block
    quickly = {"aot_inductor.compile_wrapper_opt_level": "O0", "aot_inductor.precompile_headers": False}
    package = torch._inductor.aoti_compile_and_package(
        tw.freeze(tw.rewrite(program)), package_path=str(tmp_path / "package.pt2"), inductor_configs=quickly
    )
    loaded = torch._inductor.aoti_load_package(package)
    with torch.profiler.profile() as profile:
        results = [loaded(x[:batch]) for batch in (1, 3)]
    assert {"tilewright::conv2d", "tilewright::norm"} <= {each.name for each in profile.events()}
    for y in results:
        assert_close(y, model(x[: len(y)]).double())


def test_a_layer_that_stays_with_pytorch_is_named():
    program = torch.export.export(nn.Conv1d(2, 2, 3).double(), (torch.ones(1, 2, 5).double(),))
    with pytest.warns(UserWarning, match="leaves some layers with PyTorch: .*float64"):
        tw.rewrite(program)
    with pytest.raises(TypeError, match="export gives, not Conv1d"):
        tw.rewrite(nn.Conv1d(2, 2, 3))

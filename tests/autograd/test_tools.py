"""PyTorch's tools on our own calls: the FLOP counter, the profiler, and `torch.func` under `torch.compile`."""

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, Place, assert_close, python
from torch.utils.flop_counter import FlopCounterMode

import tilewright as tw


@pytest.mark.parametrize(
    ("ours", "theirs", "shapes", "window"),
    [
        (tw.conv2d, F.conv2d, [(3, 8, 9, 5), (6, 8, 3, 2)], {"stride": 2, "padding": 1}),
        (tw.conv_transpose1d, F.conv_transpose1d, [(2, 4, 5), (4, 6, 3)], {"stride": 2}),
        (tw.matmul, torch.matmul, [(2, 3, 4, 5), (5, 6)], {}),
    ],
)
def test_flops_are_counted_as_pytorchs(ours, theirs, shapes, window):
    def flops(function):
        with FlopCounterMode(display=False) as counter:
            function(*(torch.ones(shape, requires_grad=True) for shape in shapes), **window).sum().backward()
        return counter.get_total_flops()

    assert flops(ours) == flops(theirs) > 0


def test_flops_are_counted_in_a_processs_first_call(tmp_path):
    code = """import torch, tilewright as tw
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    tw.conv2d(torch.ones(3, 8, 5, 5), torch.ones(8, 8, 3, 3))
print(counter.get_total_flops())"""
    assert python("-c", code, cwd=tmp_path).stdout == "31104\n"


def test_the_profiler_names_each_call(anywhere):
    x, w, _ = anywhere.layer(1, 8, 4, 4, 8, 2, 2)
    with torch.profiler.profile(record_shapes=True) as profile:
        tw.matmul(x, x)
        tw.conv2d(x, w.requires_grad_()).sum().backward()
    events = {each.name: each for each in profile.events() if each.name.startswith("tilewright::")}
    assert list(events) == ["tilewright::matmul", "tilewright::conv2d", "tilewright::conv2d_weight"]
    assert events["tilewright::conv2d"].input_shapes == [[1, 8, 4, 4], [8, 8, 2, 2]]
    assert anywhere.name != "gpu" or events["tilewright::conv2d"].device_time_total > 0


def loss(convolve):
    return lambda w, x: convolve(x, w).square().sum()


TRANSFORMS = {
    "grad": lambda convolve: torch.func.grad(loss(convolve)),
    "per-sample gradients": lambda convolve: torch.func.vmap(torch.func.grad(loss(convolve)), (None, 0)),
    "jvp": lambda convolve: lambda w, x: torch.func.jvp(lambda w: convolve(x, w), (w,), (w.cos(),))[1],
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_compile(name):
    x, w, _ = Place("host").layer(2, 4, 5, 5, 4, 3, 3, dtype=torch.float32)
    compiled = torch.compile(TRANSFORMS[name](tw.conv2d), backend="aot_eager", fullgraph=True)
    assert_close(compiled(w, x), TRANSFORMS[name](F.conv2d)(w.double(), x.double()))


def test_functionalize():
    x, w, _ = Place("host").layer(2, 4, 5, 5, 4, 3, 3, dtype=torch.float32)
    assert_close(torch.func.functionalize(tw.conv2d)(x, w), F.conv2d(x.double(), w.double()))


@pytest.mark.skipif(torch.__version__ < (2, 13), reason="PyTorch 2.13 wrote the file")
def test_a_program_exported_in_version_1_runs():
    import tilewright.torch  # noqa: F401

    x, w, bias = Place("host").layer(2, 4, 5, 5, 4, 3, 3, dtype=torch.float32)
    program = torch.export.load(ROOT / "tests/stored/program_v1.pt2").module()
    assert_close(
        program(x, w, bias), (2 * F.conv2d(x.double(), w.double(), padding=1) + bias[:, None, None] + x).relu()
    )

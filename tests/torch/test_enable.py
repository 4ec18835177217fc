"""`enable` and `report`, on plain calls and small modules."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from support import Place, assert_close, enabled, ran_on_ours
from torch import nn
from torch.utils.checkpoint import checkpoint

import tilewright as tw
from tilewright import records
from tilewright.torch.eager import override, route_table


def with_gradients(function, *tensors):
    leaves = [each.detach().requires_grad_() for each in tensors]
    result = function(*leaves)
    return result, *torch.autograd.grad(result.square().sum(), leaves)


@pytest.mark.parametrize(
    ("function", "input", "weight", "options"),
    [
        (F.conv1d, (2, 4, 9), (4, 1, 4), {"padding": 3, "groups": 4}),
        (F.conv2d, (2, 4, 5, 6), (4, 4, 3, 3), {"padding": 1, "stride": 2}),
        (F.conv2d, (2, 4, 1, 1), (4, 4, 1, 1), {}),
        (F.conv2d, (4, 5, 6), (4, 4, 2, 3), {"padding": "same"}),
        (F.conv3d, (1, 3, 3, 4, 4), (4, 3, 2, 2, 2), {"dilation": (1, 2, 1)}),
        (F.conv_transpose1d, (1, 4, 5), (4, 4, 2), {"stride": 2, "dilation": 4, "output_padding": 3}),
        (F.conv_transpose2d, (1, 4, 3, 3), (4, 2, 2, 2), {"stride": 2, "groups": 2}),
    ],
)
@pytest.mark.parametrize("channels_last", ["", "input", "weight"])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_values_gradients_and_strides_are_pytorchs(kernels, function, input, weight, options, channels_last):
    shapes = {"input": input, "weight": weight, "bias": (4,)}
    tensors = [
        (kernels.image if name == channels_last else kernels.randn)(*shape, dtype=torch.float32)
        for name, shape in shapes.items()
    ]
    call = lambda *tensors: function(*tensors, **options)  # noqa: E731
    exact, theirs = with_gradients(call, *(each.double() for each in tensors)), with_gradients(call, *tensors)
    with enabled():
        ours = with_gradients(call, *tensors)
    assert ran_on_ours() == 2
    for actual, expected, model in zip(ours, exact, theirs, strict=True):
        assert_close(actual, expected)
        assert actual.squeeze().stride() == model.squeeze().stride()
    assert ours[0].stride() == theirs[0].stride()


def test_what_we_do_not_cover_goes_to_pytorch_and_the_report_says_why(kernels):
    x, w = kernels.randn(1, 2, 4, dtype=torch.float32), kernels.randn(2, 2, 3, dtype=torch.float32)
    with warnings.catch_warnings(action="error"), enabled():
        for dtype in (torch.float64, torch.float64, torch.complex64, torch.float32):
            assert torch.allclose(F.conv1d(x.to(dtype), w.to(dtype)).real.double(), tw.conv1d(x, w).double(), atol=1e-5)
        assert F.conv1d(x[:0], w).shape == (0, 2, 2)
        with pytest.raises(RuntimeError, match="Kernel size can't be greater"):
            F.conv1d(x[..., :2], w)
        with pytest.raises(RuntimeError, match=r"type|Type"):
            F.conv1d(x, w.half())
    F.conv1d(x, w)
    rows = {each.why.split(":")[0]: (each.count, each.ran_on) for each in tw.report() if each.ran_on == "PyTorch"}
    assert rows.pop("it is in float64") == (2, "PyTorch")
    assert set(rows) == {"it is empty", "its input is bad", "its operands differ in device or type"}
    assert "2 conv1d 1x2x4 2x2x3 float64 channels-first PyTorch it is in float64" in " ".join(str(tw.report()).split())


def shifted(tensor):
    """The same values, one element past an aligned address."""
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)


def test_calls_on_one_input_shape_each_find_their_own_route_again(kernels):
    x, w, (a, b, c) = kernels.randn(2, 8, 3, 8), kernels.randn(8, 8, 3, 3), kernels.randn(3, 8).abs() + 0.5
    last, conv, norm = x.contiguous(memory_format=torch.channels_last), F.conv2d, F.batch_norm
    calls = [
        *((conv, each, w) for each in (x, last, shifted(x))),
        *((conv, x, each) for each in (shifted(w), w.transpose(2, 3), w[:4], x)),
        (conv, x.bfloat16(), w.bfloat16()),
        *((conv, x, w, *rest) for rest in ([a], [None, 2], [None, 1, 1])),
        *((norm, x, a, b, *terms) for terms in ([c, None], [None, c], [a, b], [c, None, False, 0.1, 0.5])),
    ]
    with enabled():
        results = [[function(*arguments) for function, *arguments in calls] for _ in range(2)]
    assert ran_on_ours() == 2 * len(calls)
    for (function, *arguments), first, again in zip(calls, *results, strict=True):
        assert_close(again, function(*(each.double() if torch.is_tensor(each) else each for each in arguments)))
        assert torch.equal(first, again)


def test_a_known_call_whose_weight_has_been_freed_goes_to_pytorch(kernels):
    x, w = kernels.randn(1, 2, 4), kernels.randn(2, 2, 3)
    kernel = override._kernel("convolution", lambda *_: "PyTorch's")
    arguments = x, w, None, [1], [0], [1], False, [0], 1
    with enabled():
        assert all(torch.is_tensor(kernel(*arguments)) for _ in range(2))
        w.untyped_storage().resize_(0)
        assert kernel(*arguments) == "PyTorch's"


def test_host_tensors_stay_with_pytorch_outside_the_emulator():
    with enabled():
        tw.enable()
        assert F.conv1d(torch.ones(1, 2, 4), torch.ones(2, 2, 3)).eq(6).all()
    assert [(each.ran_on, each.why) for each in tw.report()] == [("PyTorch", "it is on the CPU")]


def penalty(model, x):
    (gradient,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), model[0].weight)[0]


def under_autocast(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        y = model(x)
    assert y.dtype == torch.bfloat16
    return torch.autograd.grad(y.float().sum(), model[0].weight)[0]


USES = {
    "second derivatives": penalty,
    "autocast": under_autocast,
    "checkpointing": lambda model, x: torch.autograd.grad(
        checkpoint(model, x, use_reentrant=False).sum(), model[0].weight
    )[0],
    "vmap of grad": lambda model, x: torch.func.vmap(torch.func.grad(lambda each: model(each).sum()))(x),
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x.cos(),))[1],
    "torch.compile": lambda model, x: torch.compile(model, backend="inductor" if x.is_cuda else "aot_eager")(x),
}


@pytest.mark.parametrize("use", USES)
def test_with_the_rest_of_pytorch(kernels, use):
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Tanh()).to(kernels.device)
    x = kernels.randn(2, 3, 4, 5, dtype=torch.float32)
    with enabled():
        ours = USES[use](model, x)
        tw.disable()
        theirs = USES[use](model, x)
    assert ran_on_ours()
    assert (ours - theirs).norm() < (2e-2 if use == "autocast" else 1e-5) * theirs.norm()


@pytest.mark.gpu
def test_cudnns_flag_turns_tuning_on(empty_cache, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    x, w, _ = Place("gpu").layer(1, 8, 6, 7, 8, 1, 2)
    with enabled():
        assert_close(F.conv2d(x, w), F.conv2d(x.double(), w.double()))
    assert len(list(empty_cache.glob("tuning/*/*.json"))) == 1


def test_the_report_does_not_grow_for_ever(monkeypatch):
    monkeypatch.setattr(records, "MOST_RECORDS", 3)
    with enabled():
        for length in (1, 2, 3, 4, 5, 5, 1):
            torch.conv1d(torch.ones(1, 1, length), torch.ones(1, 1, 1))
    assert ([each.count for each in tw.report()], tw.report().unlisted) == ([2, 1, 1], 3)
    assert str(tw.report()).endswith("and 3 calls with other shapes")


def test_routes_and_their_shortcuts_do_not_grow_for_ever(monkeypatch):
    monkeypatch.setattr(route_table, "MOST_ROUTES", 3)
    table = override._tables["convolution"]
    with enabled():
        for length in range(1, 9):
            assert torch.conv1d(torch.ones(1, 1, length), torch.ones(1, 1, 1)).shape == (1, 1, length)
            assert len(table._shortcuts) <= len(table._routes) <= 3

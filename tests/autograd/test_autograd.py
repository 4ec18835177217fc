"""Derivatives through PyTorch's autograd, its transforms and its tracers, against the same formula in float64."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from fusion import ACTIVATIONS, snake
from support import ROOT, Place, assert_close, exact_conv, exact_transposed

import tilewright as tw


def leaves(place, *shapes, dtype=torch.float32):
    return [place.randn(*shape, dtype=dtype, scale=0.5).requires_grad_() for shape in shapes]


def widened(tensors):
    return [tensor.detach().double().requires_grad_() for tensor in tensors]


def derivatives(function, tensors, order):
    """The value, and then each order's gradients of a fixed function of the order before."""
    found = results = [function(*tensors)]
    for _ in range(order):
        loss = sum(each.double().sin().sum() for each in results)
        results = list(torch.autograd.grad(loss, tensors, create_graph=True, materialize_grads=True))
        found = found + results
    return found


def check(ours, exact, tensors, order=1, tolerance=1e-4):
    found = derivatives(ours, tensors, order)
    assert [each.dtype for each in found[1:]] == [each.dtype for each in tensors] * order
    for actual, expected in zip(found, derivatives(exact, widened(tensors), order), strict=True):
        assert actual.shape == expected.shape
        assert (actual.double() - expected).norm() <= tolerance * expected.norm()


def fused(activation="silu", **window):
    def ours(x, w, bias, alpha, residual):
        keywords = {"alpha": alpha, "residual": residual, "beta": 0.5, "activation": activation, "precision": "ieee"}
        return tw.conv2d(x, w, bias, **keywords, **window)

    def exact(x, w, bias, alpha, residual):
        total = alpha.reshape(-1, 1, 1) * exact_conv(x, w, **window) + bias[:, None, None] + 0.5 * residual
        return ACTIVATIONS[activation](total)

    return ours, exact


FUSED_SHAPES = (2, 3, 5, 6), (4, 3, 3, 3), (4,), (4,), (2, 4, 1, 1)


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def place(request):
    return Place(request.param)


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda each: getattr(each, "__name__", str(each)))
def test_two_orders_through_each_activation(place, activation):
    check(*fused(activation, padding=1), leaves(place, *FUSED_SHAPES), order=2)


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
def test_two_orders_through_each_padding(place, mode):
    window = {"padding": ((2, 1), (0, 3)), "padding_mode": mode, "stride": (2, 1), "dilation": (1, 2)}
    check(*fused(**window), leaves(place, *FUSED_SHAPES), order=2)


def test_the_kernels_themselves_do_the_work(kernels):
    tensors = leaves(kernels, (2, 8, 5, 6), (8, 8, 3, 3), (8,), (), (2, 8, 3, 3), dtype=torch.float16)
    check(*fused("tanh", padding=1, stride=2), tensors, tolerance=5e-3)


@pytest.mark.parametrize(
    "window", [{"stride": 2, "padding": 1, "output_padding": 1}, {"stride": 3, "output_padding": 2, "groups": 2}]
)
def test_two_orders_through_a_transposed_convolution(place, window):
    check(
        lambda x, w: tw.conv_transpose2d(x, w, precision="ieee", **window),
        lambda x, w: exact_transposed(x, w, **window),
        leaves(place, (2, 4, 3, 4), (4, 3, 3, 2)),
        order=2,
    )


@pytest.mark.parametrize(
    ("a", "b"), [((5, 4), (4, 3)), ((4,), (2, 4, 3)), ((2, 1, 5, 4), (3, 4, 3)), ((2, 5, 4), (4,)), ((4,), (4,))]
)
def test_two_orders_through_a_product(place, a, b):
    check(
        lambda a, b, bias: tw.matmul(a, b, bias, alpha=2.0, activation="gelu"),
        lambda a, b, bias: F.gelu(2 * a @ b + (bias if b.dim() > 1 else bias[0])),
        leaves(place, a, b, b[-1:] if b[1:] else (1,)),
        order=2,
    )


def test_named_layouts_and_a_wider_output(place):
    def ours(x, w, residual):
        x, residual = tw.to_layout(x, "NC4HW4"), tw.to_layout(residual, "NC8HW8")
        keywords = {"in_layout": "NC4HW4", "out_layout": "NC8HW8", "out_dtype": torch.float32}
        return tw.from_layout(tw.conv2d(x, w, residual=residual, activation="silu", **keywords), "NC8HW8", 5)

    tensors = leaves(place, (2, 6, 4, 4), (5, 6, 2, 2), (2, 5, 3, 3), dtype=torch.float16)
    check(ours, lambda x, w, residual: F.silu(F.conv2d(x, w) + residual), tensors, tolerance=5e-3)


def test_a_residual_that_is_turned_off_gets_zeros(place):
    x, w, residual = leaves(place, (1, 2, 4), (2, 2, 1), (1, 2, 4))
    tw.conv1d(x, w, residual=residual, beta=0).sum().backward()
    assert not residual.grad.any()


def test_autocast(place):
    x, w, bias = leaves(place, *FUSED_SHAPES[:3])
    with torch.autocast(place.device, torch.bfloat16):
        y = tw.conv2d(x, w, bias)
        assert y.dtype == F.conv2d(x, w, bias).dtype == torch.bfloat16
        check(tw.conv2d, F.conv2d, [x, w, bias], tolerance=3e-2)


def test_an_operand_that_was_overwritten_is_noticed():
    x, w = torch.ones(1, 2, 4), torch.ones(2, 2, 1, requires_grad=True)
    y = tw.conv1d(x, w)
    tw.conv1d(x.clone(), w.detach(), out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"out": torch.empty(1, 2, 4)}, "none through out="),
        ({"out_dtype": torch.int8}, "the output is torch.int8"),
        ({"out_dtype": torch.float8_e5m2}, "the output is torch.float8_e5m2"),
        (
            {"input": torch.ones(1, 2, 4, dtype=torch.int8), "weight": torch.ones(2, 2, 1, dtype=torch.int8)},
            "input is torch.int8",
        ),
    ],
)
def test_a_gradient_is_never_dropped_silently(changes, message):
    given = {"input": torch.ones(1, 2, 4), "weight": torch.ones(2, 2, 1), "bias": torch.ones(2, requires_grad=True)}
    given |= {"out_dtype": torch.float32} | changes
    with pytest.raises(NotImplementedError, match=message):
        tw.conv1d(**given)
    with torch.no_grad():
        assert (tw.conv1d(**given).float() == 3).all()


def each_sample(function):
    def loss(w, sample, rest):
        return function(sample[None], w, *rest).sum()

    return lambda x, w, *rest: torch.func.vmap(torch.func.grad(loss), (None, 0, None))(w, x, rest)


def through_duals(function):
    def tangent(*tensors):
        with torch.autograd.forward_ad.dual_level():
            duals = [torch.autograd.forward_ad.make_dual(each, each.cos()) for each in tensors]
            return torch.autograd.forward_ad.unpack_dual(function(*duals)).tangent

    return tangent


TRANSFORMS = {
    "grad": lambda function: torch.func.grad(lambda *tensors: function(*tensors).sum(), 1),
    "vmap of grad": each_sample,
    "jvp": lambda function: lambda *tensors: torch.func.jvp(function, tensors, tuple(t.cos() for t in tensors))[1],
    "dual numbers": through_duals,
    "hessian": lambda function: torch.func.hessian(lambda *tensors: function(*tensors).sum(), 3),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(place, name):
    tensors = [each.detach() for each in leaves(place, *FUSED_SHAPES[:4], (4, 1, 1))]
    ours, exact = map(TRANSFORMS[name], fused(stride=2))
    assert_close(ours(*tensors), exact(*(each.double() for each in tensors)))


@pytest.mark.parametrize("activation", ["relu", ("leaky_relu", 0.2), snake], ids=["relu", "leaky_relu", "snake"])
def test_compiling_with_dynamic_shapes(place, activation):
    torch.compiler.reset()
    ours, exact = fused(activation, padding=1, stride=2)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=activation is not snake, dynamic=True)
    check(compiled, exact, leaves(place, (5, 3, 7, 9), (4, 3, 3, 3), (4,), (4,), (4, 1, 1)))
    with torch.compiler.set_stance("fail_on_recompile"):
        check(compiled, exact, leaves(place, (6, 3, 11, 8), (4, 3, 3, 3), (4,), (4,), (4, 1, 1)))


def test_dynamo_does_not_look_through_the_imported_modules():
    """It fails if a module is imported meanwhile."""
    torch.compiler.reset()
    explanation = torch._dynamo.explain(lambda x: tw.conv1d(x, x))(torch.ones(1, 1, 3))
    assert explanation.graph_count == 1
    assert not [guard.name for guard in explanation.out_guards if "sys" in guard.name and "modules" in guard.name]


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(4, 3, 2, 2))

    def forward(self, x):
        y = tw.conv2d(x, self.weight, activation=lambda value: value * abs(value), padding="same")
        return tw.matmul(tw.conv_transpose2d(y, self.weight, stride=2).movedim(1, -1), self.weight[:3, :, 0, 0])


def test_an_exported_model_is_saved_and_takes_other_sizes(tmp_path):
    model, free = Block(), torch.export.Dim.DYNAMIC
    program = torch.export.export(model, (torch.randn(2, 3, 5, 6),), dynamic_shapes=[{0: free, 2: free}])
    assert "tilewright.conv_transpose2d" in str(program.graph)
    torch.export.save(program, tmp_path / "model.pt2")
    x = torch.randn(3, 3, 7, 6)
    assert torch.equal(torch.export.load(tmp_path / "model.pt2").module()(x), model(x))


def test_opcheck(place):
    def step(x, w, *rest):
        y = fused("silu", padding=1)[0](x, w, *rest)
        y = tw.matmul(tw.conv_transpose2d(y, w, stride=2, precision="ieee"), w.flatten()[:13])
        return torch.autograd.grad(y.sum(), (x, w))

    calls = {}

    class Recording(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            if operator.namespace == "tilewright":
                calls.setdefault(operator, arguments)
            return operator(*arguments, **keywords or {})

    with Recording():
        step(*leaves(place, *FUSED_SHAPES))
    assert len(calls) == 5
    for operator, arguments in calls.items():
        own = [each.detach().requires_grad_() if torch.is_tensor(each) else each for each in arguments]
        torch.library.opcheck(operator, own)


@pytest.mark.parametrize("steps", ["3", pytest.param("200", marks=pytest.mark.gpu)])
def test_the_training_example(steps):
    subprocess.run([sys.executable, ROOT / "examples/train.py", "--steps", steps], check=True)

"""PyTorch's own samples and shape errors. Importing them locks PyTorch's flags, so they get a process of their own."""

import contextlib
import itertools
import os
import subprocess
import sys

import pytest
import torch
from support import TOLERANCES, Place, enabled
from torch.utils._pytree import tree_leaves, tree_map

import tilewright as tw

NAMES = [*(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)), "matmul"]
NORMS = ["batch_norm", "group_norm", "instance_norm"]
DTYPES = ["float16", "bfloat16", "float32"]


def with_gradients(function, tensors, sample):
    leaves = [None if each is None else each.detach().requires_grad_() for each in tensors]
    result = function(*leaves, *sample.args[2:], **sample.kwargs)
    gradient = torch.arange(result.numel(), device=result.device).view(result.shape) % 7 - 2
    return result, *torch.autograd.grad(result, [each for each in leaves if each is not None], gradient.to(result))


def check_sample(ours, theirs, sample, dtype):
    tensors = [None if each is None else each.to(dtype) for each in (sample.input, *sample.args[:2])]
    wide = [None if each is None else each.double() for each in tensors]
    sizes = with_gradients(theirs, [None if each is None else each.abs() for each in wide], sample)
    results = with_gradients(ours, tensors, sample), with_gradients(theirs, wide, sample), sizes
    for actual, exact, size in zip(*results, strict=True):
        assert (actual.shape, actual.dtype) == (exact.shape, dtype)
        # A sum of a few terms may cancel, so the error is measured against their sizes too.
        assert (actual.double() - exact).norm() <= TOLERANCES[dtype] * max(exact.norm(), size.norm() / 8), sample


def check_errors(ours, operation):
    for error in operation.error_inputs("cpu") if operation.error_inputs_func else ():
        sample = error.sample_input
        about_types = "should be the same" in error.error_regex
        with contextlib.nullcontext() if "strided" in error.error_regex else pytest.raises((ValueError, TypeError)):
            ours(*(each if about_types else each.float() for each in (sample.input, *sample.args)), **sample.kwargs)


def check_norm(operation, where, dtypes):
    """Through `enable`: results, gradients and running statistics, with PyTorch's types and strides."""

    def run(sample, dtype):
        def converted(each):
            return (
                each.detach().to(dtype, copy=True).requires_grad_(each.requires_grad) if torch.is_tensor(each) else each
            )

        arguments, keywords = tree_map(converted, ((sample.input, *sample.args), sample.kwargs))
        result, tensors = (
            operation.op(*arguments, **keywords),
            [*filter(torch.is_tensor, tree_leaves((arguments, keywords)))],
        )
        gradient = (torch.arange(result.numel(), device=result.device).view(result.shape) % 7 - 2).to(result)
        return (
            result,
            *tensors,
            *torch.autograd.grad(result, [each for each in tensors if each.requires_grad], gradient),
        )

    with Place(where) as place:
        samples = operation.sample_inputs(place.device, torch.float32, requires_grad=True)
        cases, taken = [*itertools.product(samples, dtypes)], 0
        for sample, dtype in cases[:: 11 if where == "emulator" else 1]:
            with enabled():
                ours = run(sample, dtype := getattr(torch, dtype))
            taken += any(each.ran_on == "tilewright" for each in tw.report())
            for actual, theirs, exact in zip(ours, run(sample, dtype), run(sample, torch.float64), strict=True):
                assert (actual.dtype, actual.stride()) == (theirs.dtype, theirs.stride()), sample
                own, bound = ((each - exact).norm() for each in (actual, theirs))
                assert own <= 2 * bound + TOLERANCES[dtype] * (exact.norm() + ours[0].numel() ** 0.5), sample
        assert taken


def check_all(where, names, dtypes):
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    from torch.testing._internal.common_methods_invocations import op_db

    operations = {each.name.removeprefix("nn.functional."): each for each in op_db}
    for name in names:
        if name in NORMS:
            check_norm(operations[name], where, dtypes)
            continue
        ours, operation = getattr(tw, name), operations[name]
        check_errors(ours, operation)
        with Place(where) as place:
            cases = list(itertools.product(operation.sample_inputs(place.device, torch.float32), dtypes))
            assert cases
            for sample, dtype in cases[:: 31 if where == "emulator" else 1]:
                check_sample(ours, operation.op, sample, getattr(torch, dtype))


def in_own_process(where, names, dtypes):
    words = [sys.executable, "-Xfaulthandler", __file__, where, ",".join(names), ",".join(dtypes)]
    subprocess.run(words, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}, check=True)


@pytest.mark.parametrize("where", ["host", "emulator"])
def test_on_the_host(where):
    in_own_process(where, NAMES + NORMS if where == "emulator" else NAMES, DTYPES)


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES + NORMS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_on_the_gpu(name, dtype):
    in_own_process("gpu", [name], [dtype])


if __name__ == "__main__":
    # Autograd's own thread can abort a process that ends just after a backward pass: pytorch/pytorch#190489.
    with torch.autograd.set_multithreading_enabled(False):
        check_all(sys.argv[1], *(each.split(",") for each in sys.argv[2:]))

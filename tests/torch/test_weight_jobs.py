"""Arithmetic on weights, read from a graph as jobs and run in one launch, against PyTorch's own results."""

import math

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tilewright.kernels.passes import many_jobs
from tilewright.problem import Tensor, channels_last, round_up, row_major
from tilewright.runtime import emulation
from tilewright.runtime.engines import engine_for
from tilewright.targets import named_chip
from tilewright.targets.toolchains import source_of, toolchain
from tilewright.torch.inductor.formulas import as_job

CONVERT = torch.ops.prims.convert_element_type


def job_of(function, inputs, order=row_major):
    """The job with its sources' addresses, or None."""
    graph = make_fx(function, tracing_mode="fake")(*inputs).graph
    result, given = graph.output_node().args[0], dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    if found := as_job(result, order(result.meta["val"].dim())):
        return found[0], [given[node].data_ptr() + offset * given[node].itemsize for node, offset in found[1]]
    return None


def check_in_one_launch(place, cases):
    """Each case is a function, its inputs, and the order in which its result is to lie."""
    jobs, addresses, end = [], [], 0
    for case in cases:
        job, own = job_of(*case)
        jobs.append(job._replace(offset_bytes=end))
        addresses, end = addresses + own, round_up(end + job.bytes + 1, 16)
    engine = engine_for(0 if place.device == "cuda" else None, emulation.chip)
    batch, buffer = many_jobs.Batch(jobs, engine.chip), torch.full([end], 255, dtype=torch.uint8, device=place.device)
    engine.starter(batch.launches, *batch.arrays)([*addresses, buffer.data_ptr()], 0)
    for job, (function, inputs, order) in zip(jobs, cases, strict=True):
        expected, memory = function(*inputs), buffer[job.offset_bytes :][: job.bytes]
        strides = Tensor.dense("result", "uint8", expected.shape, order(expected.dim())).strides
        actual = memory.view(expected.dtype).as_strided(expected.shape, strides)
        torch.testing.assert_close(actual, expected, rtol=1e-6, atol=0, equal_nan=True)
        memory.fill_(255)
    assert (buffer == 255).all()
    return batch


def frozen_norm(weight, bias, mean, variance):
    return bias - mean * (weight * (variance + 1e-5).rsqrt())


def test_views_types_and_layouts(kernels):
    def wide(*shape):
        return kernels.randn(*shape, dtype=torch.float32)

    edges = torch.tensor([0, -0.0, 1e-42, -1e-42, 1e-38, 3e38, math.inf, math.nan, 2], device=kernels.device)
    check_in_one_launch(
        kernels,
        [
            (lambda w: w.clone(), [kernels.randn(5, 8, 3, 4)], channels_last),
            (lambda w: CONVERT(w, torch.bfloat16), [wide(3, 16, 2, 2, 3)], channels_last),
            (lambda w: CONVERT(w, torch.float16), [wide(32, 16, 1, 1)], row_major),
            (lambda v, g: v * g.view(-1, 1, 1), [wide(6, 8, 3), wide(6)], channels_last),
            (lambda w: -w.permute(1, 0)[2:, 1], [wide(4, 7)[1:]], row_major),
            (lambda s: s.unsqueeze(0).expand(130) * 2, [wide()], row_major),
            (lambda w: CONVERT(CONVERT(w * 1e5, torch.float16), torch.float32) / 3, [wide(40)], row_major),
            (frozen_norm, [wide(9).abs(), -wide(9).abs(), wide(9).abs(), wide(9).abs()], row_major),
            (lambda x: x.sqrt(), [edges], row_major),
            (lambda x, y: x[:, None] / y, [edges, edges.clone()], row_major),
        ],
    )


def test_a_full_table(kernels):
    def case(size):
        return torch.neg, [kernels.randn(size)], row_major

    count = many_jobs.capacity([job_of(*case(2))[0].formula])
    check_in_one_launch(kernels, [case(129 if index % 40 == 0 else 3) for index in range(count)])


def written(w):
    w.add_(1)
    return w * 2


@pytest.mark.parametrize(
    "function",
    [
        lambda w: w.sum(0),
        lambda w: w.exp(),
        lambda w: torch.add(w, w, alpha=2),
        lambda w: torch.div(w, 2, rounding_mode="floor"),
        lambda w: CONVERT(CONVERT(w, torch.int32), torch.float32),
        lambda w: CONVERT(CONVERT(w, torch.float64) + 1, torch.float32),
        lambda w: w.view(torch.float16) * 2,
        lambda w: w.permute(3, 2, 1, 0) * 2,
        lambda w: w.permute(1, 0, 2, 3).clone(memory_format=torch.contiguous_format).view(-1),
        written,
    ],
)
def test_what_is_no_job(function):
    assert job_of(function, [torch.ones(2, 3, 4, 5)]) is None


@pytest.mark.nvrtc
@pytest.mark.parametrize("target", ["sm75", "sm90"])
def test_the_tables_fit_and_are_not_copied_to_the_stack(target):
    jobs = [job_of(frozen_norm, [torch.ones(4) for _ in range(4)])[0], job_of(torch.neg, [torch.ones(4)])[0]]
    (launch,) = many_jobs.Batch(jobs, named_chip(target)).launches
    assert " 0 bytes stack frame" in toolchain(target).compile(source_of(launch.kernel, target), target).log

"""What only a GPU can show: streams, graphs, CuPy and tuning."""

import json

import pytest
import torch
import torch.nn.functional as F
from support import Place, assert_close, check_conv, check_matmul

import tilewright as tw

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpu():
    return Place("gpu")


def test_only_our_kernels_run(gpu):
    x, w, bias = gpu.layer(2, 64, 20, 20, 64, 3, 3)
    w = w.contiguous()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        tw.conv2d(x, w, bias)
        torch.cuda.synchronize()
    names = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    assert len(names) == 2
    assert all(name.startswith("tw_") for name in names)


def test_calls_follow_earlier_work_on_the_current_stream(gpu):
    x, w, _ = gpu.layer(2, 64, 20, 20, 64, 3, 3)
    expected, late = tw.conv2d(x, w), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        assert torch.equal(tw.conv2d(late.copy_(x), w), expected)


@pytest.mark.parametrize("own_stream", [False, True])
@pytest.mark.parametrize("has_context", [False, True])
def test_a_thread_may_have_another_context_or_none(gpu, has_context, own_stream):
    """A second context on this GPU stands in for another GPU's. A launch in it would not wait for the copy."""
    cu = pytest.importorskip("cuda.bindings.driver")
    x, w, _ = gpu.layer(2, 64, 20, 20, 64, 3, 3)
    expected, late = tw.conv2d(x, w), torch.zeros_like(x)
    out, ours = tw.conv2d(x, w, out=torch.empty_like(expected)).zero_(), cu.cuCtxGetCurrent()[1]
    status, other = (0, cu.CUcontext(0))
    if has_context:
        status, other = cu.cuCtxCreate(*[None] * (cu.CUDA_VERSION >= 13000), 0, 0)
        cu.cuCtxPopCurrent()
    assert not status
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        torch.cuda._sleep(50_000_000)
        late.copy_(x)
        cu.cuCtxSetCurrent(other)
        try:
            tw.conv2d(late, w, out=out)
            assert int(cu.cuCtxGetCurrent()[1]) == int(other)
        finally:
            cu.cuCtxSetCurrent(ours)
        assert torch.equal(out, expected)
    if has_context:
        cu.cuCtxDestroy(other)


def test_a_chain_of_calls_each_sees_the_whole_of_the_last(gpu):
    x, w, _ = gpu.layer(8, 64, 56, 56, 64, 3, 3)

    def chain(between):
        y = x
        for _ in range(30):
            y = tw.conv2d(y, w.contiguous(), padding=1)
            between()
        return y

    expected = chain(torch.cuda.synchronize)
    torch.cuda._sleep(50_000_000)
    assert torch.equal(chain(lambda: None), expected)


def test_a_first_call_can_be_captured_and_is_not_tuned(gpu, empty_cache):
    x, w, bias = gpu.layer(2, 24, 21, 23, 48, 3, 4)
    w, graph = w.contiguous(), torch.cuda.CUDAGraph()
    with tw.tuning(), torch.cuda.graph(graph):
        y = tw.conv2d(x, w, bias)
    assert not (empty_cache / "tuning").exists()
    for _ in range(2):
        x.normal_()
        w.neg_()
        graph.replay()
        assert_close(y, F.conv2d(x.double(), w.double(), bias.double()))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_cupy(gpu, dtype):
    cupy = pytest.importorskip("cupy")
    operands = gpu.layer(2, 32, 9, 11, 40, 3, 3, dtype=dtype)
    expected = check_conv(*operands, padding=1)
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        y = tw.conv2d(*map(cupy.from_dlpack, operands), padding=1)
        stream.synchronize()
    assert isinstance(y, cupy.ndarray)
    assert torch.equal(torch.from_dlpack(y), expected)
    assert torch.from_dlpack(y).stride() == expected.stride()


def test_tuning_stores_a_winner_that_later_calls_use(gpu, empty_cache):
    operands = gpu.layer(4, 64, 24, 24, 64, 3, 3)
    before = [operand.clone() for operand in operands]
    assert tw.explain(tw.conv2d, *operands)[0].measured_us is None
    with tw.tuning():
        tuned = check_conv(*operands)
    assert all(map(torch.equal, operands, before))

    (file,) = empty_cache.glob("tuning/*/*.json")
    winner, best = json.loads(file.read_text())["winner"], tw.explain(tw.conv2d, *operands)[0]
    assert winner == {"kernel": best.kernel, "config": best.config, "measured_us": best.measured_us}
    assert torch.equal(tw.conv2d(*operands), tuned)
    with tw.tuning():
        tw.conv2d(*operands)
    assert json.loads(file.read_text())["winner"] == winner


def test_a_forced_winner_is_not_stored(gpu, empty_cache):
    with tw.tuning(), tw.force("im2col", pixels=64):
        check_conv(*gpu.layer(2, 64, 12, 12, 64, 3, 3))
    assert not (empty_cache / "tuning").exists()


@pytest.mark.parametrize("kernel", ["portable", "im2col", "halo", "gather"])
def test_many_tiles_for_each_block(gpu, kernel):
    x, w, bias = gpu.layer(12, 136, 61, 67, 264, 3, 3)
    exact = F.conv2d(x.double(), w.double(), bias.double(), padding=1)
    with tw.force(kernel):
        plans = tw.explain(tw.conv2d, x, w, bias, padding=1)
    for plan in plans[::7]:
        with tw.force(plan.kernel, **plan.config):
            assert_close(tw.conv2d(x, w, bias, padding=1), exact)


def test_a_large_ragged_product(gpu):
    check_matmul(gpu.randn(3000, 1000), gpu.randn(1000, 5000), gpu.randn(5000))


def test_operands_on_different_devices(gpu):
    x, w, _ = gpu.layer(1, 8, 4, 4, 8, 1, 1)
    with pytest.raises(ValueError, match="weight is on device cpu, but input is on device cuda:0"):
        tw.conv2d(x, w.cpu())

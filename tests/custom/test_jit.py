"""A kernel as an object: its arguments, its table of traces, PyTorch's view of it, and the autotuner."""

import ctypes
import json
import runpy
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import ROOT, Place, assert_close

import tilewright as tw
from tilewright import lang
from tilewright.custom import binding
from tilewright.ops.execute import call
from tilewright.runtime.engines import CudaEngine, Emulator

GPU = pytest.param("gpu", marks=pytest.mark.gpu)
softmax = runpy.run_path(str(ROOT / "examples/softmax.py"))["softmax"]


def new_axpy():
    """A kernel, and the list of its traces."""
    traces = []

    @tw.jit
    def axpy(chip, x, y, a, count, bias=None, *, warps: lang.constexpr = 1):
        """y += a * x + bias, for the first `count` elements."""
        traces.append(warps)
        threads = warps * chip.lanes
        lang.grid(lang.cdiv(count, threads), threads)
        index = lang.block_index() * threads + lang.thread_index()
        total = y.load(index, inside := index < count) + a.to(lang.f32) * x.load(index, inside).to(lang.f32)
        y.store(index, total if bias is None else total + bias.load(()), inside)

    return axpy, traces


def test_a_kernel_is_traced_once_for_each_signature(kernels):
    (axpy, traces), y = new_axpy(), torch.zeros(200, device=kernels.device)
    x, expected = kernels.randn(200, dtype=torch.float32), torch.zeros_like(y)
    for a, count, size in ((2.0, 200, 200), (np.float32(-0.5), np.int64(70), 200), (1.5, 0, 200), (4.0, 96, 96)):
        axpy(x[:size], y[:size], a, count=count)
        expected[:count] += float(a) * x[:count]
    assert traces == [1]
    axpy(x, y, 3, 200)
    axpy(x.half(), y, True, 200, torch.ones((), device=kernels.device), warps=2)
    assert traces == [1, 1, 2]
    torch.testing.assert_close(y, expected + 3 * x + x.half() + 1)
    assert (axpy.__name__, axpy.__doc__[:6]) == ("axpy", "y += a")


def test_bad_calls():
    (axpy, _), x = new_axpy(), np.ones(8, np.float32)
    with pytest.raises(ValueError, match=r"only inside tilewright\.emulate"):
        axpy(x, x, 1.0, 8)
    frozen = np.broadcast_to(x, 8)
    with tw.emulate("vortex8"):
        for arguments, keywords, message in [
            ((x, x, 1.0), {}, r"axpy\(\) missing 1 required positional argument: 'count'"),
            ((x, x, "1", 8), {}, "a must be an array or a number, not str"),
            ((x, x, 1.0, 2**64), {}, "count must fit 64 bits"),
            ((x, x, 1.0, 8), {"warps": [1]}, "warps is compiled in, so it must be hashable"),
            ((x, torch.ones(8), 1.0, 8), {}, "all PyTorch, all CuPy or all NumPy"),
            ((x.astype(np.float16), x, 1.0, 8), {}, "x is float16, which vortex8 lacks"),
            ((x, x.astype(np.int32), 1.0, 8), {}, "expected i32 but got f32"),
            ((x, frozen, 1.0, 8), {}, "y is read-only"),
            ((x, x, 1.0, 8), {"warps": 17}, "a multiple of 8 up to 128"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                axpy(*arguments, **keywords)
        assert (x == 1).all()
        axpy(frozen, y := x.copy(), 1.0, 8)
        assert (y == 2).all()
        with pytest.raises(ValueError, match="timed only on an NVIDIA GPU"):
            axpy.time_us(x, x, 1.0, 8)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda axpy: tw.jit(lambda chip, *arrays: None), "only parameters that have names"),
        (lambda axpy: tw.autotune([{"warps": 1}])(axpy.function), "goes above @tilewright.jit"),
        (lambda axpy: tw.autotune([]), "one or more dicts"),
        (lambda axpy: tw.autotune([{"warps": 1}, {}]), "the same constants"),
        (lambda axpy: tw.autotune([{"count": 1}])(axpy), "count, which is no lang.constexpr of axpy"),
        (lambda axpy: tw.jit(lambda chip, x: x.load(0)).compile("sm80", np.ones(1, "f")), "can only store its results"),
    ],
)
def test_bad_definitions(make, message):
    with pytest.raises(TypeError, match=message):
        make(new_axpy()[0])


def test_a_host_functions_mistake_points_at_its_declaration():
    for function, message in ((lambda arrays: arrays["z"], "KeyError"), (lambda arrays: 2**31, "which is no i32")):

        def kernel(chip, function=function):
            lang.grid(1, 32)
            lang.parameter("n", function)

        with tw.emulate("sm80"), pytest.raises(TypeError, match=f'{message}(?s:.*)lang.parameter\\("n"'):
            tw.launch(kernel, x=np.ones(1))


def test_autograd_learns_of_writes_and_of_nothing_else(kernels):
    axpy, leaf = new_axpy()[0], torch.ones(8, device=kernels.device, requires_grad=True)
    read, written = leaf.exp(), leaf.exp()
    axpy(read, written, 1.0, 8)
    read.sum().backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        written.sum().backward()


def test_inside_torch_compile(kernels):
    axpy = new_axpy()[0]

    def function(x, y, a):
        doubled = x * 2
        axpy(x, doubled, a, x.numel(), warps=2)
        axpy(doubled, y, 1.0, 3)
        return doubled

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager" if kernels.run else "inductor")
    for size, a in ((8, 0.5), (12, 0.5), (70, 2.0)):
        x, y = kernels.randn(size, dtype=torch.float32), torch.zeros(size, device=kernels.device)
        torch.testing.assert_close(compiled(x, y, a), (2 + a) * x)
        torch.testing.assert_close(y, torch.cat([(2 + a) * x[:3], y.new_zeros(size - 3)]))

    @tw.jit
    def mapped(chip, x, function: lang.constexpr):
        lang.grid(1, chip.lanes)
        x.store(0, function(x.load(0)), lang.thread_index() == 0)

    # A graph cannot hold such a constant, so it breaks there.
    torch.compile(lambda x: mapped(x.fill_(16), lang.sqrt), backend="eager")(x)
    assert x[:2].tolist() == [4, 16]
    with pytest.raises(RuntimeError, match="traced in another process"):
        torch.ops.tilewright.launch([x], [y], [], [], "axpy 0123")


@pytest.mark.parametrize(("dtype", "columns"), [(torch.float16, 2048), (torch.bfloat16, 77)], ids=str)
@pytest.mark.parametrize("where", ["sm75", "gfx90a", GPU])
def test_the_softmax(where, dtype, columns):
    with Place(where) as place:
        x = place.randn(2, columns, dtype=dtype, scale=4) + 100
        softmax(x, y := torch.empty_like(x), columns)
    assert_close(y, x.double().softmax(1))


@pytest.mark.nvrtc
def test_a_kernel_shows_its_code_with_no_gpu():
    x = np.empty((8192, 4096), np.float16)
    compiled = softmax.compile("sm90", x, x, width=4096)
    assert "void tw_softmax(" in compiled.source
    assert compiled.assembly.count("ld.global.v4") == compiled.assembly.count("st.global.v4") == 4
    assert (compiled.registers <= 64, compiled.spilled_bytes, compiled.shared_bytes) == (True, 0, 32)


@pytest.mark.parametrize(("name", "most"), [("softmax", 40), ("hopper_gemm", 110)])
def test_the_examples_are_short(name, most):
    assert len((ROOT / f"examples/{name}.py").read_text().splitlines()) <= most


class EmulatedCuda(CudaEngine):
    """The emulator in an NVIDIA GPU's place. A launch takes as many microseconds as it has blocks."""

    def __init__(self, run):
        self._run, self.timings, self.is_capturing = run, 0, False
        self.chip, self.device = run.chip, SimpleNamespace(is_capturing=lambda stream: self.is_capturing)
        self.load, self.starter = Emulator(run.chip).load, Emulator(run.chip).starter
        self.stopwatch = SimpleNamespace(copy=lambda _, *copy: ctypes.memmove(*copy[:3]), median_times_us=self._times)

    def _times(self, device, contenders, rounds, after):
        self.timings += 1
        return [self._blocks(each) for each in contenders]

    def _blocks(self, contender):
        before = len(self._run.launches)
        contender(0)
        return sum(each.blocks for each in self._run.launches[before:])


@pytest.fixture
def card(monkeypatch, empty_cache):
    monkeypatch.setattr("tilewright.runtime.rotation.MOST_SETS", 2)
    monkeypatch.setattr("tilewright.runtime.rotation.LEAST_LAUNCHES", 2)
    with tw.emulate("sm80") as run:
        engine = EmulatedCuda(run)
        for module in (binding, call):
            monkeypatch.setattr(module, "engine_for", lambda *_: engine)
        yield engine


def test_the_autotuner_keeps_its_winner_and_writes_only_to_copies(card, empty_cache):
    def tuned_anew():
        return tw.autotune([{"warps": count} for count in (1, 4, 2)])(new_axpy()[0])

    axpy, x, y = tuned_anew(), torch.ones(256), torch.zeros(256)
    for card.is_capturing, warps in ((True, 1), (False, 4), (False, 4)):
        axpy(x, y, 1.0, 256)
        assert axpy.best_config == {"warps": warps}
    assert (card.timings, y.unique().tolist()) == (1, [3])
    (file,) = empty_cache.glob("kernels/v1/*.json")
    stored = json.loads(file.read_text())
    assert (stored["version"], stored["winner"], stored["measured_us"]) == (1, 1, [8, 2, 4])

    (axpy := tuned_anew())(x, y, 1.0, 256)
    assert (card.timings, axpy.best_config) == (1, {"warps": 4})
    assert (axpy.time_us(x, y, 1.0, 256), y.unique().tolist()) == (2, [4])
    with torch.backends.cudnn.flags(deterministic=True):
        axpy(x, y, 1.0, 256)
    assert axpy.best_config == {"warps": 1}
    file.write_text('{"winner": 3}')
    tuned_anew()(x, y, 1.0, 256)
    assert json.loads(file.read_text()) == stored


def test_our_own_operations_are_tuned_by_the_same_stopwatch(card, empty_cache, monkeypatch):
    monkeypatch.setattr("tilewright.planning.autotune.contenders", lambda plans: plans[:2])
    a, b = torch.ones(2, 8, 8, dtype=torch.float16)
    with tw.tuning():
        assert (tw.matmul(a, b, alpha=0.5) == 4).all()
    assert tw.explain(tw.matmul, a, b, alpha=0.5)[0].measured_us == 1


@pytest.mark.gpu
def test_a_repeated_call_is_quick_and_can_be_captured():
    x = torch.randn(4, 256, device="cuda").half()
    softmax(x, y := torch.empty_like(x), 256)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        softmax(x, y, 256)
    x.normal_()
    graph.replay()
    assert_close(y, x.double().softmax(1))
    assert 0.5 < softmax.time_us(x, y, 256) < 20

    def call_us():
        start = time.perf_counter()
        for _ in range(200):
            softmax(x, y, 256)
        return (time.perf_counter() - start) / 200 * 1e6

    assert min(call_us() for _ in range(20)) < 12

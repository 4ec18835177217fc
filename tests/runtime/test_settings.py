"""Settings and surroundings: blocks on several threads, flags, the environment, and a compiler that cannot serve."""

import contextlib
import os
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import Place, assert_close, enabled

import tilewright as tw
from tilewright.ops.execute import kernel_call
from tilewright.planning import preferences, store
from tilewright.runtime import cache, emulation, engines
from tilewright.targets import H100
from tilewright.targets.nvidia import compiler
from tilewright.torch import layer

BLOCKS = {"force": lambda: tw.force("portable"), "tuning": tw.tuning, "emulate": tw.emulate}


def settings():
    return preferences.current.tuning, preferences.current.forced, emulation.chip


@pytest.mark.parametrize("name", BLOCKS)
def test_blocks_may_end_in_any_order(name):
    """As they do on two threads."""
    before, first, second = settings(), contextlib.ExitStack(), contextlib.ExitStack()
    first.enter_context(BLOCKS[name]())
    inside = settings()
    second.enter_context(BLOCKS[name]())
    first.close()
    assert settings() == inside != before
    second.close()
    assert settings() == before


def test_plans_outlast_their_blocks():
    a = np.ones((8, 8), np.float16)
    with mock.patch.object(kernel_call, "candidates", wraps=kernel_call.candidates) as planning:
        for _ in range(3):
            with tw.emulate() as run:
                tw.matmul(a, a)
                with tw.force("portable"), tw.tuning():
                    tw.matmul(a, a)
            assert len(run.launches) == 2
    assert planning.call_count == 2


@pytest.mark.parametrize(
    "set_flag", [torch.use_deterministic_algorithms, partial(setattr, torch.backends.cudnn, "deterministic")]
)
@pytest.mark.parametrize("convolve", [tw.conv2d, F.conv2d], ids=["direct", "enable"])
def test_a_new_winner_is_taken_except_in_deterministic_mode(empty_cache, set_flag, convolve, request):
    with Place("emulator") as place, enabled():
        x, w, _ = place.layer(1, 16, 5, 5, 16, 3, 3)

        def kernel():
            convolve(x, w)
            return place.run.launches[-1].kernel

        untuned = kernel()
        winner = next(plan for plan in tw.explain(tw.conv2d, x, w) if f"tw_{plan.kernel}" != untuned)
        store.save(winner.problem, winner.chip, store.Winner(winner.kernel, winner.config, 1.0))
        assert kernel() == f"tw_{winner.kernel}"
        request.addfinalizer(partial(set_flag, False))
        set_flag(True)
        with tw.tuning():
            assert kernel() == untuned
            assert tw.explain(tw.conv2d, x, w)[0].measured_us is None


def allows_tf32(**keywords):
    return tw.explain(tw.conv2d, torch.ones(1, 8, 4, 4), torch.ones(8, 8, 3, 3), **keywords)[0].problem.allows_tf32


def test_nvidias_switch_turns_tf32_off(monkeypatch):
    assert allows_tf32()
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert (allows_tf32(), allows_tf32(precision="tf32")) == (False, False)


def test_without_cudnn_the_matmul_flag_decides():
    with torch.backends.cudnn.flags(enabled=False):
        assert not allows_tf32()
        torch.set_float32_matmul_precision("high")
        try:
            assert allows_tf32()
        finally:
            torch.set_float32_matmul_precision("highest")


def test_a_user_with_no_home_gets_a_private_temporary_folder(monkeypatch, tmp_path):
    for name in ("HOME", "XDG_CACHE_HOME", "TILEWRIGHT_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", mock.Mock(side_effect=KeyError))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert cache.write("binaries/one", b"1")
    assert (cache.read("binaries/one"), cache.folder()) == (b"1", tmp_path / f"tilewright-{os.geteuid()}")
    assert cache.folder().stat().st_mode & 0o777 == 0o700


@pytest.fixture
def nvrtc_12_8(monkeypatch):
    monkeypatch.setattr(compiler, "_known_generations", lambda: [75, 80, 86, 87, 89, 90, 100, 101, 120])
    monkeypatch.setattr(compiler, "version", lambda: (12, 8))


@pytest.mark.parametrize(("target", "architecture"), [("sm90", "sm_90a"), ("sm103", "sm_100"), ("sm121", "sm_120")])
def test_a_chip_that_nvrtc_does_not_know_runs_an_earlier_ones_code(nvrtc_12_8, target, architecture):
    assert f"--gpu-architecture={architecture}" in compiler.options(target)


@pytest.fixture
def forgetful():
    """What has been found out about the GPU holds only for this test."""
    engines.why_no_kernels.cache_clear()
    yield
    engines.why_no_kernels.cache_clear()


def test_a_gpu_that_nothing_compiles_for_is_left_with_pytorch(nvrtc_12_8, forgetful, monkeypatch):
    monkeypatch.setattr(engines, "gpu", lambda index: engines.GpuEngine(None, replace(H100, target="sm110")))
    tensor = SimpleNamespace(is_cuda=True, device=torch.device("cuda", 0))
    with pytest.warns(UserWarning, match="leaves the layers on cuda:0 with PyTorch: NVRTC 12.8 cannot compile"):
        assert "sm110" in layer.why_not_there(tensor)


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["enable", "backend"])
def test_without_nvrtc_a_model_still_runs(forgetful, monkeypatch, way):
    monkeypatch.setattr(compiler, "version", mock.Mock(side_effect=compiler.CompileError("NVRTC could not be loaded")))
    monkeypatch.setattr(engines.gpu(0), "_functions", {})
    x, w, _ = Place("gpu").layer(1, 8, 6, 7, 8, 3, 2)
    convolve = torch.compile(lambda x, w: F.conv2d(x, w), backend="tilewright") if way == "backend" else F.conv2d
    with (
        pytest.warns(UserWarning, match="NVRTC could not be loaded"),
        enabled() if way == "enable" else contextlib.nullcontext(),
    ):
        assert_close(convolve(x, w), F.conv2d(x.double(), w.double()))


def test_datacentre_blackwell_holds_2048_threads():
    assert [replace(H100, target=each).threads for each in ("sm100", "sm103", "sm120")] == [2048, 2048, 1536]

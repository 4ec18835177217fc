import functools
import gc
import os
import random
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import Place, forget_calls, ieee_convolutions

from tilewright.cli.gpus import why_no_gpu
from tilewright.kernels.core.cost import rates_of
from tilewright.ops.execute import call, norm_call
from tilewright.records import seen
from tilewright.runtime.engines import gpu
from tilewright.targets.nvidia import compiler

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--draws", type=int, default=1, help="Draw so many times as many random problems.")
    parser.addoption("--hard", action="store_true", help="Take the hard test's counts, and any kind of GPU.")


def pytest_configure(config):
    # Parallel workers inherit the first process's folder.
    if hasattr(config, "workerinput"):
        return
    folder = tempfile.TemporaryDirectory(prefix="tilewright-tests-")
    config.add_cleanup(folder.cleanup)
    os.environ["TILEWRIGHT_CACHE"] = folder.name
    # Inductor's own code for the CPU is not what is tested, and without vectors it compiles in half the time.
    os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"


def pytest_collection_finish():
    # Tracing makes millions of small objects, and to walk them as often as Python would takes a tenth of the run.
    # A GPU's memory is too scarce to wait for rarer collections.
    if not torch.cuda.is_available():
        gc.set_threshold(200_000, 10, 50)


@functools.cache
def why_no_nvrtc():
    try:
        compiler.version()
    except compiler.CompileError as error:
        return str(error)
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        hard = item.config.getoption("hard")
        if reason := why_no_gpu("torch") or (not hard and gpu(0).chip.target != "sm90" and "the GPU is not a Hopper"):
            (pytest.fail if hard else pytest.skip)(reason)
    if item.get_closest_marker("nvrtc") and (reason := why_no_nvrtc()):
        # CI installs the compiler, so its absence there is a failure.
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(autouse=True)
def no_kept_calls():
    """Calls outlast the blocks that they were made in, and some hold a test's own allocator or cache."""
    forget_calls()


@pytest.fixture
def hard(pytestconfig):
    return pytestconfig.getoption("hard")


@pytest.fixture
def sample(request, hard):
    """Takes a seeded few of many slow cases: `count` times `--draws`. The GPU and the hard test take them all."""

    def take(cases, count):
        cases, count = list(cases), count * request.config.getoption("draws")
        if hard or request.node.get_closest_marker("gpu") or count >= len(cases):
            return cases
        return random.Random(request.node.name).sample(cases, count)

    return take


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def dear_passes(monkeypatch):
    """Planning then fuses whatever a kernel can, however small the layer."""
    for name in ("sum_parts", "prologue"):
        monkeypatch.setitem(vars(rates_of("passes", "sm90")), f"{name}_launch_us", 1e3)


KERNEL_PLACES = ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)]


@pytest.fixture(params=KERNEL_PLACES)
def kernels(request):
    """Each place where the kernels themselves run."""
    with Place(request.param) as place:
        yield place


@pytest.fixture(params=["emulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def rewritten(request, monkeypatch):
    """A place for the backend's graphs."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    if request.param == "emulator":
        # The rewrites are what is tested, so their calls may take the host path, which is far quicker.
        for module in (call, norm_call):
            monkeypatch.setattr(module, "engine_for", lambda *_: None)
    torch.compiler.reset()
    seen.clear()
    with Place(request.param) as place, ieee_convolutions():
        yield place


@pytest.fixture(params=["host", *KERNEL_PLACES])
def anywhere(request):
    with Place(request.param) as place:
        yield place

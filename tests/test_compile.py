"""The shipped kernels under the real compiler, and the cache of binaries."""

import re
import stat

import pytest
import torch
from support import ROOT, Place

import tilewright as tw
from tilewright.runtime import binaries
from tilewright.runtime.engines import source_of
from tilewright.targets.nvidia import compiler

pytestmark = pytest.mark.nvrtc


def hungriest(plans):
    """For each combination of the settings that choose code paths, the plan with the most sums in registers."""
    kinds = {}
    for plan in sorted(plans, key=lambda plan: plan.config["pixels"]):
        kinds[plan.kernel, *(v for k, v in plan.config.items() if k not in ("pixels", "stages", "patches"))] = plan
    return kinds.values()


def convolution(channels, taps, dtype):
    x, w, bias = Place("host").layer(1, channels, 9, 9, 512, taps, taps, dtype)
    return tw.explain(tw.conv2d, x, w.contiguous(), bias)


def product(a_transposed, b_transposed, depth):
    place = Place("host")
    a = place.randn(depth, 8).T if a_transposed else place.randn(8, depth)
    return tw.explain(
        tw.matmul, a, place.randn(512, depth).T if b_transposed else place.randn(depth, 512), place.randn(512)
    )


FORMS = {
    "3x3": lambda: convolution(64, 3, torch.float16),
    "thin 5x5 in bf16": lambda: convolution(16, 5, torch.bfloat16),
    "long sums": lambda: convolution(2048, 3, torch.float16),
    "a @ b.T": lambda: product(False, True, 64),
    "a.T @ b with long sums": lambda: product(True, False, 20000),
}


@pytest.mark.parametrize("form", FORMS)
def test_no_kernel_spills_or_loses_its_pipelining(form):
    plans = hungriest(FORMS[form]())
    sources = {source_of(launch.kernel): plan for plan in plans for launch in plan.launches}
    assert sources
    for source, plan in sources.items():
        binary = compiler.compile_source(source, "sm90")
        assert "spill stores" in binary.log
        assert binary.spilled_bytes == 0, plan
        assert not re.search("warning|Performance Loss", binary.log), (plan, binary.log)
        assert "#include" not in source


def test_no_kernel_holds_ptx_or_cpp():
    for path in [*ROOT.glob("src/tilewright/kernels/*.py"), *ROOT.glob("src/tilewright/tiles/*.py")]:
        assert not re.search(
            r"\basm\b|__device__|\.sync\.|::|Instruction\(|@instruction", path.read_text().replace("::-1", "")
        ), path


SOURCE = 'extern "C" __global__ void tw_empty() {}'


@pytest.fixture
def compilations(monkeypatch):
    sources, compile_source = [], compiler.compile_source
    monkeypatch.setattr(compiler, "compile_source", lambda *args: sources.append(args[0]) or compile_source(*args))
    return sources


def test_the_cache_is_keyed_by_source_and_compiler(empty_cache, compilations, monkeypatch):
    assert binaries.binary(SOURCE, "sm90") == binaries.binary(SOURCE, "sm90")
    assert len(compilations) == 1
    assert stat.S_IMODE(empty_cache.stat().st_mode) == 0o700
    binaries.binary(SOURCE + "\n", "sm90")
    monkeypatch.setattr(compiler, "version", lambda: (13, 99))
    binaries.binary(SOURCE, "sm90")
    assert len(compilations) == 3


def test_a_truncated_binary_is_compiled_again(empty_cache, compilations):
    code = binaries.binary(SOURCE, "sm90")
    (file,) = empty_cache.glob("binaries/*")
    file.write_bytes(file.read_bytes()[:-9])
    assert binaries.binary(SOURCE, "sm90") == code
    assert len(compilations) == 2


def test_a_cache_that_cannot_be_written_is_only_a_warning(empty_cache):
    empty_cache.write_text("a file where the folder should be")
    with pytest.warns(UserWarning, match="cannot write to its cache"):
        assert binaries.binary(SOURCE, "sm90").startswith(b"\x7fELF")


def test_a_compile_error_has_the_log():
    with pytest.raises(compiler.CompileError, match="nonsense"):
        compiler.compile_source("nonsense x;", "sm90")

"""Hopper's public parts, through the manual's product; and trying one of our kernels only where it applies."""

import importlib.util
import runpy
import sys

import numpy as np
import pytest
import torch
from support import ROOT, assert_close, check_conv

import tilewright as tw
from tilewright import lang, tiles
from tilewright.kernels import ALGORITHMS

EXAMPLE = runpy.run_path(str(ROOT / "examples/hopper_gemm.py"))
gemm, CONFIGS = EXAMPLE["gemm"], EXAMPLE["CONFIGS"]


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_each_config_of_the_product(kernels, config):
    dtype = torch.bfloat16 if config["columns"] == 192 else torch.float16
    m, n, k = (264, 200, 136) if kernels.run else (3000, 2504, 1000)
    a, b, c = kernels.randn(m, k, dtype=dtype), kernels.randn(n, k, dtype=dtype), kernels.randn(m, n + 8, dtype=dtype)
    margin = c[:, n:].clone()
    tw.autotune([config])(gemm)(a, b, c[:, :n])
    assert_close(c[:, :n], a.double() @ b.double().T)
    assert torch.equal(c[:, n:], margin)


@pytest.mark.nvrtc
def test_the_product_compiles_with_no_spill():
    a = np.empty((4096, 4096), np.float16)
    compiled = gemm.compile("sm90", a, a, a)
    assert "wgmma.mma_async.sync.aligned.m64n256k16" in compiled.assembly
    assert (compiled.registers, compiled.spilled_bytes) == (168, 0)


@tw.jit
def one_tile(chip, a, c, sums, fault: lang.constexpr = None):
    """Stores a @ a.T twice: as it is by plain stores, and by TMA with its row and twice its column added."""
    roles = tiles.CooperativeRoles()
    lang.grid(1, 256 if fault == "threads" else roles.threads)
    loader = tiles.TmaLoader(a, 64 if fault == "rows" else 128, 24 if fault == "columns" else 16)
    pipeline, output = (
        tiles.Pipeline("tile", 64 if fault == "stages" else 1, [loader], roles.readers),
        tiles.TmaStore(roles, c),
    )
    if fault == "early":
        a.load((0, 0))
    roles.start()
    with roles.producers(), roles.producer(), pipeline.producer_acquire() as stage:
        loader.load(stage, 0, 0)
    with roles.consumers():
        product = tiles.WarpgroupProduct(roles, pipeline, loader, loader)
        product.accumulate()
        if fault != "unfinished":
            product.finish()
        for row, column, total in product:
            sums.store((row, column), total)
        output.store(product, 0, 0, lambda row, column, total: total + (row + 2 * column).to(lang.f32))
        output.finish()


def test_a_products_sums_and_their_places(kernels):
    a, places = kernels.randn(128, 16), torch.arange(128, device=kernels.device)
    one_tile(a, c := a.new_empty(128, 128), sums := a.new_empty(128, 128, dtype=torch.float32))
    assert_close(sums, exact := a.double() @ a.double().T)
    assert_close(c, exact + places[:, None] + 2 * places)


@pytest.mark.parametrize(
    ("target", "shape", "fault", "message"),
    [
        ("sm80", (128, 16), None, "needs Hopper"),
        ("sm90", (128, 12), None, "multiples of 16 bytes, which a lacks"),
        ("sm90", (0, 16), None, "TMA cannot describe a"),
        ("sm90", (128, 16), "threads", "the roles' 384 threads"),
        ("sm90", (128, 16), "rows", "needs 128 or 256 rows"),
        ("sm90", (128, 16), "columns", "32, 64 or 128 bytes"),
        ("sm90", (128, 16), "stages", "one_tile needs .* bytes of shared memory"),
        ("sm90", (128, 16), "early", "race: global memory is touched before the wait"),
        ("sm90", (128, 16), "unfinished", "race: registers are used with no wait"),
    ],
)
def test_mistakes_with_the_parts(target, shape, fault, message):
    arrays = np.ones(shape, np.float16), np.ones((128, 128), np.float16), np.ones((128, 128), np.float32)
    with tw.emulate(target), pytest.raises((TypeError, ValueError, tw.KernelFault), match=message):
        one_tile(*arrays, fault)


def test_an_edited_copy_is_preferred_where_it_applies(kernels, tmp_path, monkeypatch):
    source = sys.modules[ALGORITHMS["halo"].function.__module__].__loader__.get_source(None)
    (path := tmp_path / "my_halo.py").write_text(source.replace("def halo(", "def my_halo("))
    spec = importlib.util.spec_from_file_location("my_halo", path)
    monkeypatch.setitem(sys.modules, "my_halo", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    layer = kernels.layer(1, 16, 8, 8, 8, 3, 3)

    def planned(stride):
        return tw.explain(tw.conv2d, *layer, stride=stride)[0].kernel

    usual = planned(1), planned(2)
    with tw.prefer(module.my_halo):
        assert (planned(1), planned(2)) == ("my_halo", usual[1])
        check_conv(*layer)
    with tw.prefer(module.my_halo, depth=3):
        assert (planned(1), planned(2)) == usual
    with tw.prefer("halo", dept=16), pytest.raises(ValueError, match="its settings are"):
        planned(1)

"""Kernels of a user's own: `launch`, the public parts, and the tutorial's product."""

import runpy
from functools import partial

import numpy as np
import pytest
import torch
from support import ROOT, Place, assert_close

import tilewright as tw
from tilewright import lang, tiles
from tilewright.targets import named_chip
from tilewright.targets.toolchains import toolchain

TUTORIAL = ROOT / "examples/gemm.py"
gemm = runpy.run_path(str(TUTORIAL))["gemm"]


def test_the_tutorials_product_is_short():
    assert len(TUTORIAL.read_text().splitlines()) < 80


@pytest.mark.parametrize("where", ["sm75", "sm90", "gfx942", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("m", "n", "k"), [(70, 130, 72), (1, 1, 8), (0, 5, 8)])
def test_the_tutorials_product(where, m, n, k):
    with Place(where) as place:
        a, b, c = place.randn(m, k), place.randn(n, k), place.randn(m, n)
        tw.launch(gemm, a=a, b=b, c=c)
    torch.testing.assert_close(c, (a.double() @ b.double().T).half())


def compiled(function, target):
    tools = toolchain(target)
    return tools.compile(tools.source(lang.trace(function, named_chip(target)), target), target)


@pytest.mark.parametrize(
    "target", [*(pytest.param(each, marks=pytest.mark.nvrtc) for each in ("sm75", "sm90")), "gfx942"]
)
def test_the_tutorials_product_compiles(target):
    binary = compiled(gemm, target)
    assert b"tw_gemm" in binary.code
    assert not binary.spilled_bytes


def square(type, size, columns, swizzle, chip):
    """One warp multiplies a matrix by its own transpose."""
    lang.grid(lambda _: 1, chip.lanes)
    matrix = tiles.SharedMatrix("matrix", type, size, columns, swizzle)
    product, x, y = tiles.WarpProduct(chip, matrix, matrix, (size, size), (0, 0)), lang.pointer("x"), lang.pointer("y")
    for index in lang.loop(lang.thread_index(), size * columns, chip.lanes):
        lang.store(
            matrix.address(index // columns, index % columns), lang.load(type, x + index.to(lang.i64) * type.bytes)
        )
    lang.sync_block()
    product.accumulate()
    for row, column, total in product:
        lang.store(y + (row * size + column).to(lang.i64) * 4, total)


@pytest.mark.parametrize("swizzle", [True, False])
@pytest.mark.parametrize(
    ("target", "type", "dtype"),
    [
        ("sm80", lang.bf16, torch.bfloat16),
        ("sm80", lang.f32, torch.float32),
        ("gfx90a", lang.f32, torch.float32),
        ("vortex8", lang.f32, torch.float32),
    ],
)
def test_the_parts_take_other_types_and_targets(target, type, dtype, swizzle):
    with Place(target) as place:
        x, y = place.randn(16, 32, dtype=dtype), torch.empty(16, 16)
        tw.launch(partial(square, type, 16, 32, swizzle), x=x, y=y)
    assert_close(y, x.double() @ x.double().T)
    assert place.run.launches[0].kernel == "tw_square"


@pytest.mark.parametrize(
    ("target", "arguments", "message"),
    [
        ("sm80", (lang.f16, 16, 24), "a row of matrix must take 32, 64 or 128 bytes, not 48"),
        ("sm80", (lang.f16, 24, 32), r"size must be a multiple of \(16, 16\)"),
        ("sm80", (lang.i32, 16, 32), "sm80 has no instruction that multiplies i32"),
        ("sm75", (lang.bf16, 16, 32), "sm75 has no instruction that multiplies bf16"),
        ("vortex8", (lang.f16, 16, 32), "vortex8 has no instruction that multiplies f16"),
        ("gfx942", (lang.f16, 16, 16), "rows of at least 64 bytes"),
    ],
)
def test_the_parts_refuse_what_they_cannot_do(target, arguments, message):
    with tw.emulate(target), pytest.raises(TypeError, match=message):
        tw.launch(partial(square, *arguments, True), x=np.zeros(1), y=np.zeros(1))


def test_launch_checks_its_arrays():
    a, c = np.ones((8, 8), np.float16), np.zeros((8, 8), np.float16)
    with pytest.raises(ValueError, match=r"only inside tilewright\.emulate"):
        tw.launch(gemm, a=a, b=a, c=c)
    with tw.emulate("sm80"):
        with pytest.raises(TypeError, match="'b': 'Tensor'"):
            tw.launch(gemm, a=a, b=torch.ones(8, 8), c=c)
        with pytest.raises(TypeError, match="points to y, but was given only x"):
            tw.launch(partial(square, lang.f16, 16, 32, True), x=a)
        c.flags.writeable = False
        with pytest.raises(tw.KernelFault, match="out of bounds"):
            tw.launch(gemm, a=a, b=a, c=c)
    assert not c.any()


@pytest.mark.parametrize("target", [pytest.param("sm90", marks=pytest.mark.nvrtc), "gfx942", "vortex8"])
def test_any_name_compiles(target):
    def body(chip):
        lang.grid(lambda _: 1, chip.lanes)
        total = lang.Variable("2nd sum", lang.parameter("int", lambda _: 1))
        for index in lang.loop(0, lang.parameter("min", lambda _: 4), name="i32"):
            total.set(lang.minimum(total + index, 9))
        lang.store(lang.pointer("größe"), total)

    assert compiled(lambda chip: body(chip), target).code.startswith(b"\x7fELF")

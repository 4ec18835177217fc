"""Arrays, reductions and printing, on every target. Whatever the emulator runs must also compile."""

import contextlib
import itertools
import operator

import numpy as np
import pytest
import torch
from support import Place

import tilewright as tw
from tilewright import lang
from tilewright.custom.binding import traced_for
from tilewright.lang import bf16, f16, f32, i32, i64, u32x4
from tilewright.targets import named_chip
from tilewright.targets.toolchains import source_of, toolchain

GPU = pytest.param("gpu", marks=pytest.mark.gpu)
COMPILED = [pytest.param("sm75", marks=pytest.mark.nvrtc), "gfx942", "vortex8"]


@tw.jit
def reductions(chip, x, y):
    """Twice, so that the second turn must not overwrite what the first still reads."""
    lang.grid(1, 3 * chip.lanes)
    thread = lang.thread_index()
    for row in lang.loop(0, x.shape[0]):
        for index, reduce in enumerate((lang.warp_sum, lang.warp_max, lang.block_sum, lang.block_max)):
            y.store((index, row, thread), reduce(x.load((row, thread))))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
@pytest.mark.parametrize("where", ["sm80", "gfx90a", "vortex8", "vortex8 binary", GPU])
def test_reductions(where, dtype, monkeypatch):
    if where.endswith("binary"):
        # Only here, so that the GPU's tests need no Unicorn.
        from vortex_model import as_binaries

        as_binaries(monkeypatch)
    with Place(where.split()[0]) as place:
        lanes = place.run.chip.lanes if place.run else 32
        x = place.randn(2, 3 * lanes, dtype=dtype)
        if dtype.is_floating_point:
            x[1, 5] = torch.nan
        y = x.new_zeros(4, *x.shape)
        reductions(x, y)
    groups = x.view(2, 3, lanes), x.view(2, 1, -1)
    exact = [reduce(each, -1, True).expand_as(each) for each in groups for reduce in (torch.sum, torch.amax)]
    torch.testing.assert_close(y, torch.stack([each.reshape(2, -1).to(dtype) for each in exact]), equal_nan=True)
    assert y[2, 0].unique().numel() == 1


@tw.jit
def shifted(chip, x, y, count: lang.constexpr):
    """y = x + 1, through shared memory. The columns that x lacks count as 7."""
    lang.grid(y.shape[0], chip.lanes)
    row, column = lang.block_index(), lang.thread_index() * count
    staged = lang.SharedArray("staged", x.dtype, (2, chip.lanes * count))
    staged.store_vector((1, column), x.load_vector((row, column), count, other=7))
    lang.sync_warp()
    values = [staged.load((1, column + each)) for each in range(count)]
    y.store_vector((row, column), [(each.to(f32) + 1).to(y.dtype) for each in values])


VIEWS = {
    "dense": (lambda x: x[:, :16], 16),
    "ragged": (lambda x: x[:, :14], 4),
    "off by one": (lambda x: x[:, 1:17], 2),
    "strided": (lambda x: x[:, ::2][:, :16], 2),
}


@pytest.mark.parametrize("name", VIEWS)
def test_vectors_are_as_wide_as_an_array_allows(kernels, name):
    view, width_bytes = VIEWS[name]
    x, memory = view(kernels.randn(3, 32)), kernels.randn(3, 24, dtype=torch.float32)
    expected = memory.clone()
    expected[:, :19] = torch.nn.functional.pad(x.float(), (0, 19 - x.shape[1]), value=7) + 1
    shifted(x, memory[:, :19], count=8)
    assert torch.equal(memory, expected)
    if kernels.run:
        assert kernels.run.instructions["load_global"] == 3 * 16 // width_bytes


@pytest.mark.parametrize(
    ("access", "report"),
    [
        (lambda x, t: x.load((0, t)), "out of bounds: index 16 is outside dimension 1 of x, whose size is 16"),
        (lambda x, t: x.load((t - 1, 0), t < 2), "out of bounds: index -1 is outside dimension 0 of x"),
        (lambda x, t: x.load_vector((0, t), 2), "misaligned: a vector of 2 elements starts at 1"),
    ],
)
def test_an_index_must_lie_in_its_own_dimension(access, report):
    @tw.jit
    def kernel(chip, x):
        lang.grid(1, 32)
        access(x, lang.thread_index())

    with tw.emulate("sm80"), pytest.raises(tw.KernelFault, match=report):
        kernel(np.zeros((4, 16), np.float32))


PREFIX = 'größe "%s" {0}\\'


@tw.jit
def talker(chip, x):
    lang.grid(1, chip.lanes)
    with lang.when((thread := lang.thread_index()) == 2):
        lang.device_print(PREFIX, x.load(thread), thread.to(i64) << 33, thread > 1, 0.5)


def test_printing(kernels, capfd):
    talker(torch.arange(4, device=kernels.device).half() / 8)
    if not kernels.run:
        torch.cuda.synchronize()
    assert capfd.readouterr().out == f"block 0, thread 2: {PREFIX} 0.25 {2**34} 1 0.5\n"
    with tw.emulate("gfx942"), pytest.raises(TypeError, match="needs an NVIDIA chip"):
        talker(torch.zeros(4))


TYPES = i32, i64, f32, f16, bf16, u32x4, lang.boolean
BINARY = [
    getattr(operator, name)
    for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "and_", "xor", "lshift", "rshift", "lt", "eq"]
]
BINARY += [lang.maximum, lang.minimum, lang.cdiv, lambda a, b: lang.select(lang.thread_index() > 1, a, b)]
UNARY = [
    getattr(lang, name)
    for name in [
        "abs",
        "exp",
        "exp2",
        "log",
        "log2",
        "sqrt",
        "rsqrt",
        "sin",
        "cos",
        "tanh",
        "floor",
        "block_sum",
        "warp_max",
    ]
]
UNARY += [operator.neg, operator.invert, lambda a: lang.Variable("v", a), lambda a: lang.constant(1, a.type)]
UNARY += [lambda a: lang.device_print(PREFIX, a) or a, *(operator.methodcaller("to", each) for each in TYPES)]


@pytest.mark.parametrize("target", COMPILED)
def test_all_that_is_accepted_compiles(target):
    """Each operation is tried on each type alone. Those that are not refused are then compiled as one kernel."""
    chip = named_chip(target)

    def kernel_of(uses):
        def kernel(chip):
            lang.grid(1, 2 * chip.lanes)
            p = lang.pointer("p")
            for index, ((function, count), type) in enumerate(uses):
                place = p + 32 * index
                loaded = (lang.load(i32 if type == lang.boolean else type, place + 16 * each) for each in range(count))
                result = function(*(each.to(type) for each in loaded))
                lang.store(place, result.to(i32) if result.type == lang.boolean else result)

        return traced_for(chip, kernel)

    accepted = []
    for use in itertools.product([*((each, 1) for each in UNARY), *((each, 2) for each in BINARY)], TYPES):
        with contextlib.suppress(TypeError):
            kernel_of([use])
            accepted.append(use)
    assert len(accepted) > 70
    assert toolchain(target).compile(source_of(kernel_of(accepted), target), target).code.startswith(b"\x7fELF")

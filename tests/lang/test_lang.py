"""The language: that the emulator and the compiled source mean the same, and what tracing refuses."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tilewright as tw
from tilewright import lang
from tilewright.lang import bf16, f16, f32, i32, i64, u32, u64
from tilewright.targets import H100
from tilewright.targets.nvidia import compiler
from tilewright.targets.nvidia.dialect import cuda_source
from tilewright.tiles.core.divide import magic_numbers


def divergent_loop(t):
    total = lang.Variable("total", 0)
    for index in lang.loop(1, t, 3):
        with lang.when(index % 2 == 0):
            total.set(total + index)
        with lang.otherwise():
            total.set(total - 1)
    return total


def assigned_in_place(t):
    total = lang.Variable("total", 0)
    for index in lang.loop(0, t):
        total += index
    total *= 2
    return total


def read_before_assignment(t):
    variable = lang.Variable("variable", t)
    before = variable + 0
    doubled = variable * 2
    variable.set(1000)
    return before + doubled + variable


def bound_is_read_once(t):
    bound, turns = lang.Variable("bound", t), lang.Variable("turns", 0)
    for _ in lang.loop(0, bound):
        bound.set(bound - 1)
        turns.set(turns + 1)
    return turns


def registers_under_a_mask(t):
    registers = lang.Registers("registers", i32, 2)
    registers[0], registers[1] = t, 5
    with lang.when(~(t < 40)):
        registers[0], registers[1] = registers[1], registers[0]
    return registers[0] - registers[1]


PROGRAMS = [
    (lambda t: 7 - (t - 3) * -2 - (t >> 1 ^ 5), lambda t: 7 - (t - 3) * -2 - (t >> 1 ^ 5)),
    (lambda t: -(t // 3) + 100 % (t + 1), lambda t: -(t // 3) + 100 % (t + 1)),
    (
        lambda t: lang.select((t > 3) & (t != 9), lang.minimum(t, 20), -1) * 2,
        lambda t: 2 * min(t, 20) if 9 != t > 3 else -2,
    ),
    (lambda t: lang.multiply_high(t.to(u32) << 20, 0xF0000000).to(i32), lambda t: (t << 20) * 0xF0000000 >> 32),
    (lambda t: (t.to(i64) * 2**40 >> 39).to(i32), lambda t: 2 * t),
    (lambda t: (t + 2040).to(f16).to(i32), lambda t: int(np.float16(t + 2040))),
    (lambda t: (t.to(f32) * 9.0).to(bf16).to(i32), lambda t: int(torch.tensor(9.0 * t).bfloat16())),
    (lambda t: lang.maximum(t.to(f32) - 1.5, -np.inf).to(i32), lambda t: int(t - 1.5)),
    (lambda t: lang.multiply_high(t.to(u64) << 50, 2**63 + 2**20).to(i32), lambda t: t << 6),
    (lambda t: lang.multiply_add(t.to(f32), 3.0, 2.0).to(i32), lambda t: 3 * t + 2),
    (lambda t: lang.unpack(lang.pack([(t + i).to(f16) for i in range(8)]), f16)[5].to(i32), lambda t: t + 5),
    (lambda t: lang.unpack(lang.pack([(t * i).to(f32) for i in range(4)]), f32)[3].to(i32), lambda t: 3 * t),
    (lambda t: (1 / (t.to(f32) + 1) * np.float32(64.5)).to(i32), lambda t: int(64.5 / (t + 1))),
    (lambda t: (t & 6).to(lang.boolean).to(i32) + lang.cdiv(t, 5), lambda t: bool(t & 6) + math.ceil(t / 5)),
    (assigned_in_place, lambda t: 2 * sum(range(t))),
    (divergent_loop, lambda t: sum(-1 if index % 2 else index for index in range(1, t, 3))),
    (read_before_assignment, lambda t: 3 * t + 1000),
    (bound_is_read_once, lambda t: t),
    (registers_under_a_mask, lambda t: t - 5 if t < 40 else 5 - t),
]


def programs(chip):
    lang.grid(lambda _: 1, 64)
    thread, result = lang.thread_index(), lang.pointer("result")
    for row, (traced, _) in enumerate(PROGRAMS):
        lang.store(result + ((row * 64 + thread) * 4).to(i64), traced(thread))


def test_programs_compute_what_python_does(kernels):
    result = torch.zeros(len(PROGRAMS), 64, dtype=torch.int32, device=kernels.device)
    tw.launch(programs, result=result)
    assert result.tolist() == [[expected(t) for t in range(64)] for _, expected in PROGRAMS]


@pytest.mark.nvrtc
def test_programs_compile():
    assert compiler.compile_source(cuda_source(lang.trace(programs, H100)), "sm90").code.startswith(b"\x7fELF")


def test_a_python_bool_in_arithmetic_is_printed_as_a_number():
    def kernel():
        lang.grid(lambda _: 1, 32)
        lang.store(lang.pointer("y"), lang.thread_index() * False + True)

    assert "* 0) + 1" in cuda_source(lang.trace(kernel))


def test_the_source_reads_like_the_python():
    def scale():
        lang.grid(lambda _: 1, 32)
        x, count = lang.pointer("x"), lang.parameter("count", len)
        for index in lang.loop(lang.thread_index(), count, 32, "index"):
            address = (x + index.to(i64) * 4).named("address")
            lang.store(address, lang.load(f32, address) * 2.0 + 1.0)

    assert cuda_source(lang.trace(scale)).endswith("""void tw_scale(
        const i64 x,
        const i32 count) {
    #pragma unroll 1
    for (i32 index = i32(threadIdx.x); index < count; index += 32) {
        const i64 address = x + (i64(index) * 4ll);
        const f32 t0 = load_global<f32>(address, true);
        store_global(address, (t0 * 2.0f) + 1.0f, true);
    }
}
""")


def escapes_its_branch(t):
    with lang.when(t > 0):
        inner = t + 1
    return inner + 1


def breaks_out(t):
    for _ in lang.loop(0, t):
        break


def otherwise_alone(t):
    with lang.otherwise():
        pass


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda t: t > 0 and t < 3, r"use when\(\)"),
        (range, r"use loop\(\)"),
        (lambda t: t + t.to(f32), r"expected i32 but got f32"),
        (lambda t: t * 0.5, "0.5 is no i32"),
        (lambda t: t + 2**31, "is no i32"),
        (lambda t: t.to(f16) * 2, "only holds values"),
        (escapes_its_branch, "keep it in a Variable"),
        (breaks_out, "left with break"),
        (otherwise_alone, r"straight after a when\(\)"),
        (lambda t: lang.store(lang.pointer("p"), 0.0), r"give it one with lang.constant\(0.0, type\)"),
        (lambda t: lang.store(4, t), "an address is a traced i64"),
        (lambda t: lang.load("f32", t), "none of the language's types"),
        (lambda t: lang.load(lang.u32x4, t).to(f32), "cannot be converted"),
        (lambda t: lang.maximum(t.to(f16), 0), "only holds values"),
        (lambda t: (t > 0) + (t > 1), "conditions only join"),
        (lambda t: t / 2, "divide integers with //"),
        (lambda t: t.to(f32) + "1", "is no f32"),
        (lambda t: math.exp(t.to(f32)), "use lang's functions"),
        (lambda t: list(lang.loop(0, 2.5)), "counts in integers"),
        (lambda t: lang.Variable(0.0, "total"), "name first"),
        (lambda t: lang.parameter("n", 3), "a name and a function"),
        (lambda t: lang.grid(t, 32), "only on the kernel's arguments"),
        (lambda t: lang.grid(1, 2048), "from 1 to 1024"),
        (lambda t: lang.block_sum(t), r"after grid\(\)"),
        (lambda t: lang.warp_max(1.0), "one f32 or i32 from each thread"),
        (lambda t: lang.device_print(t), "a text first"),
        (lambda t: lang.SharedArray("s", f32, t), "positive Python numbers"),
        (lambda t: lang.SharedArray("s", f32, (4, 4)).load(t), "has 2 dimensions, but is given 1"),
        (lambda t: lang.SharedArray("s", f32, 4).load(0.5), "must be an i32 or an i64"),
        (lambda t: lang.SharedArray("s", f32, 4).store(0, t), "s holds f32, not i32"),
        (lambda t: lang.SharedArray("s", f32, 4).load_vector(0, t), "a Python number of elements"),
    ],
)
def test_what_cannot_be_traced_is_refused_at_the_users_line(body, message):
    with pytest.raises(TypeError, match=message) as caught:
        lang.trace(lambda chip: body(lang.thread_index()), H100)
    assert f'File "{__file__}"' in str(caught.value)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: x.shape[2], "index out of range"),
        (lambda x: x.load(0).set(1), "no attribute 'set'"),
        (lambda x: tw.tiles.SharedMatrix("m", "f16", 16, 16), "no attribute 'bytes'"),
        (lambda x: lang.when(x.load(0) > 0), "write `with lang.when"),
        (lambda x: x.load(0).to(f16), "Vortex has only fp32"),
    ],
)
def test_other_mistakes_are_type_errors_at_the_users_line_too(body, message):
    @tw.jit
    def kernel(chip, x):
        lang.grid(1, chip.lanes)
        if isinstance(result := body(x), lang.Value):
            lang.store(lang.pointer("x"), result)

    with tw.emulate("vortex8"), pytest.raises(TypeError, match=message) as caught:
        kernel(np.zeros(1, np.float32))
    assert ": (lambda x: " in str(caught.value)


def test_a_kernel_needs_a_grid():
    with pytest.raises(TypeError, match=r"never calls grid\(\)"):
        lang.trace(lambda: None)


@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_magic_numbers_divide_exactly(divisor, dividend):
    multiplier, shift = magic_numbers(divisor)
    assert multiplier < 2**32
    for n in (dividend, max(dividend // divisor * divisor - 1, 0), 2**31 - 1):
        assert ((n * multiplier >> 32) + n) % 2**32 >> shift == n // divisor

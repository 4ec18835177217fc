"""Vortex: the emulator against the RTL's results, and the binaries against the emulator."""

import json
import struct

import numpy as np
import pytest
import torch
from fusion import check_fused
from support import SHARED, Place, channels_first, check_gradients, check_matmul, exact_conv
from vortex_model import FORMATS, Core, Divergence, as_binaries

import tilewright as tw
from tilewright import lang
from tilewright.cli import problems
from tilewright.cli.compile.command import run_compile
from tilewright.targets import named_chip
from tilewright.targets.vortex.dialect import Vortex

ORIGINAL = {"filters": 32, "pixels": 32, "depth": 8, "warp_filters": 8, "warp_pixels": 16}


def operands(place, m, n, k):
    return place.randn(m, k, dtype=torch.float32), place.randn(k, n, dtype=torch.float32)


def same_bits_both_ways(monkeypatch, run, **size):
    """`run` is called in the emulator, and then on the binaries. Gives what those did."""
    torch.manual_seed(0)
    emulated = run()
    counts = as_binaries(monkeypatch, **size)
    torch.manual_seed(0)
    torch.testing.assert_close(run(), emulated, rtol=0, atol=0)
    return counts


@pytest.mark.parametrize("name", ["normal", "wide_range", "subnormal"])
@pytest.mark.parametrize("as_binary", [False, True], ids=["emulated", "binary"])
def test_the_rtls_results_bit_for_bit(monkeypatch, name, as_binary):
    if not (path := SHARED / "targets/vortex8_rtl.npz").exists():
        pytest.skip(f"the RTL's results are not at {path}")
    a, b, expected = (np.load(path)[f"{name}_{each}"] for each in "abc")
    if as_binary:
        as_binaries(monkeypatch)
    with tw.emulate("vortex8"), tw.force("specialised", **ORIGINAL, instruction="wmma"):
        assert tw.matmul(a, b).tobytes() == expected.tobytes()


@pytest.mark.parametrize("target", ["vortex8", "vortex32"])
@pytest.mark.parametrize(
    ("kernel", "instruction"), [("specialised", "wmma"), ("portable", "wmma"), ("portable", "fma")]
)
def test_each_form_at_both_lane_counts(monkeypatch, target, kernel, instruction):
    with Place(target) as place, tw.force(kernel, instruction=instruction):
        counts = same_bits_both_ways(monkeypatch, lambda: check_matmul(*operands(place, 21, 19, 27)))
    assert (counts["wmma.f16"] == counts["wmma.f24"] > 0) == (instruction == "wmma")


@pytest.mark.parametrize("sizes", [(48, 32, 32), (32, 48, 32), (48, 64, 32), (32, 32, 48), (32, 32, 16), (33, 17, 1)])
def test_sizes_that_the_original_kernel_got_wrong(monkeypatch, sizes):
    as_binaries(monkeypatch)
    with Place("vortex8") as place, tw.force("specialised", **ORIGINAL):
        check_matmul(*operands(place, *sizes))


@pytest.mark.parametrize("size", [{"warps": 16}, {"warps": 9, "cores": 2}], ids=str)
def test_resident_blocks_keep_apart(monkeypatch, size):
    with Place("vortex8") as place, tw.force("specialised", filters=8):
        counts = same_bits_both_ways(monkeypatch, lambda: check_matmul(*operands(place, 64, 24, 64)), **size)
    assert sum(name.startswith("barrier") for name in counts) == size["warps"] // 4


def test_a_chip_with_too_few_warps_is_refused_and_does_not_hang(monkeypatch):
    as_binaries(monkeypatch, warps=8)
    with Place("vortex8") as place, tw.force("specialised", **ORIGINAL), pytest.raises(RuntimeError, match="refused"):
        tw.matmul(*operands(place, 32, 32, 8))


@pytest.mark.parametrize("warp_tile", [(16, 8), (16, 16)])
def test_any_shape_of_warp_tile(monkeypatch, warp_tile):
    with Place("vortex8") as place, tw.force("portable", depth=8, warp_filters=warp_tile[0], warp_pixels=warp_tile[1]):
        same_bits_both_ways(monkeypatch, lambda: check_matmul(*operands(place, 20, 30, 17)))


@pytest.mark.parametrize("groups", [1, 4])
@pytest.mark.parametrize("first", [False, True], ids=["channels-last", "channels-first"])
def test_convolution_with_its_epilogue_and_gradients(monkeypatch, groups, first):
    """With groups, the input gradient's phases share a launch under the stride of 2, and not under that of 3."""
    window = {"stride": (1, 3), "padding_mode": "reflect"} if first else {"stride": (1, 2)}
    window |= {"padding": 1, "groups": groups}

    def run():
        x, w = place.image(1, 4, 4, 5, dtype=torch.float32), place.image(4, 4 // groups, 2, 2, dtype=torch.float32)
        x, w = channels_first(x, w) if first else (x, w)
        y = check_fused(place, x, w, bias=True, alpha="number", residual="whole", activation="relu6", **window)
        return y, check_gradients(x, w, exact_conv(x, w, **window).float(), **window)

    with Place("vortex8") as place:
        counts = same_bits_both_ways(monkeypatch, run)
    assert counts["divergent splits"] or groups == 1


def test_split_sums(monkeypatch):
    with Place("vortex32") as place, tw.force("specialised", splits=2):
        same_bits_both_ways(monkeypatch, lambda: check_matmul(*operands(place, 3, 5, 520)))


def test_the_series_for_functions_that_the_chip_lacks(monkeypatch):
    functions = np.exp2, np.log2, np.sin, np.cos, np.floor, np.rint, np.sqrt
    x = np.float32([*np.linspace(-40, 40, 55), 0.5, 1.5, 1e-30, 0, 100, -200, np.inf, -np.inf, np.nan])
    y = np.empty((len(functions), len(x)), np.float32)

    def series(chip):
        lang.grid(lambda _: 1, len(x))
        at = (lang.thread_index() * 4).to(lang.i64)
        value = lang.load(lang.f32, lang.pointer("x") + at)
        for row, function in enumerate(functions):
            lang.store(lang.pointer("y") + at + row * x.nbytes, getattr(lang.maths, function.__name__)(value))

    as_binaries(monkeypatch)
    with tw.emulate("vortex8"), np.errstate(all="ignore"):
        tw.launch(series, x=x, y=y)
        np.testing.assert_allclose(y, [function(x) for function in functions], rtol=1e-6, atol=5e-7)


def test_64_bit_division_uses_every_bit(monkeypatch):
    pairs = [(7, 2), (2**32 - 1, 3), (2**32, 1), (2**32 + 5, 7), (5, 2**32), (0, 2**40), (2**63 - 1, 2**62 + 1)]
    generator = np.random.default_rng(0)
    drawn = generator.integers(2**62, 2**63, (25, 2)) >> generator.integers(0, 63, (25, 2))
    a, b = np.concatenate([pairs, drawn]).T.copy()

    @tw.jit
    def divide(chip, a, b, quotients, remainders):
        lang.grid(1, 32)
        at = lang.thread_index()
        quotients.store(at, a.load(at) // b.load(at))
        remainders.store(at, a.load(at) % b.load(at))

    quotients, remainders = np.empty_like(a), np.empty_like(a)
    as_binaries(monkeypatch)
    with tw.emulate("vortex8"):
        divide(a, b, quotients, remainders)
    np.testing.assert_array_equal([quotients, remainders], np.divmod(a, b))


def unguarded(chip):
    lang.grid(lambda _: 1, 8)
    with lang.when(lang.thread_index() < 3):
        lang.sync_warp()


def test_a_branch_that_no_split_guards_fails_the_run(monkeypatch):
    as_binaries(monkeypatch)
    monkeypatch.setattr(Vortex, "condition", lambda self, text: text)
    with tw.emulate("vortex8"), pytest.raises(Divergence):
        tw.launch(unguarded, x=np.zeros(1))


def test_a_loop_whose_lanes_disagree_is_a_fault():
    def uneven(chip):
        lang.grid(lambda _: 1, 8)
        for _ in lang.loop(0, lang.thread_index()):
            pass

    with tw.emulate("vortex8"), pytest.raises(tw.KernelFault, match="equally often"):
        tw.launch(uneven, x=np.zeros(1))


@pytest.mark.parametrize("depth", [8, 16])
@pytest.mark.parametrize("transposed", [False, True])
def test_the_main_loop_has_no_bank_conflicts(monkeypatch, depth, transposed):
    conflicts = []
    for terms in (16, 48):
        counts = as_binaries(monkeypatch)
        with Place("vortex8") as place, tw.force("specialised", **ORIGINAL | {"depth": depth}):
            a, b = operands(place, 32, 32, terms)
            check_matmul(a.T.contiguous().T if transposed else a, b)
        conflicts.append(counts["bank conflicts"])
    assert conflicts[0] == conflicts[1]


@pytest.mark.parametrize(("depth", "most_for_wmma"), [(8, 19), (16, 16.5)])
def test_how_many_instructions_a_warp_runs(monkeypatch, depth, most_for_wmma):
    """The original kernel has 13 for each wmma. docs/targets.md has these counts."""

    def counted(terms):
        counts = as_binaries(monkeypatch)
        with Place("vortex8") as place, tw.force("specialised", **ORIGINAL | {"depth": depth}):
            check_matmul(*operands(place, 32, 32, terms))
        return np.reshape([counts[f"instructions of warp {warp}"] for warp in range(16)], (2, 8)).sum(axis=1)

    # 16 terms take 32 wmma.
    short, long = counted(16), counted(32)
    (loading, multiplying), outside = (long - short) / 32, (2 * short - long).sum()
    assert 13 < multiplying < most_for_wmma
    assert loading < 53
    assert outside < 5200


def test_a_program_can_run_what_compile_writes(tmp_path):
    cases = problems.read(["conv_transpose1d c=3 k=5 size=7 taps=3 stride=2 dtype=fp32 bias=yes"])
    run_compile(cases, named_chip("vortex8"), tmp_path)
    described, core, addresses, values = json.loads((tmp_path / "launches.json").read_text()), Core(8), {}, {}
    for name, array in described["arrays"].items():
        memory = torch.randn(np.prod(array["shape"]))
        values[name] = memory.as_strided(array["shape"], array["strides"])
        addresses[name] = core.place(memory.numpy().tobytes())
    addresses |= {name: core.place(bytes(size)) for name, size in described["workspace_bytes"].items()}

    def packed(argument):
        value = (
            argument["value"] if "value" in argument else addresses[argument["array"]] + argument["array_offset_bytes"]
        )
        return struct.pack(FORMATS[argument["type"]], value)

    for each in described["launches"]:
        assert not core.launch(
            (tmp_path / each["binary"]).read_bytes(), {one["offset"]: packed(one) for one in each["arguments"]}
        )
    output = values.pop("output")
    result = torch.frombuffer(core.cpu.mem_read(addresses["output"], output.nbytes), dtype=torch.float32)
    expected = torch.nn.functional.conv_transpose1d(*values.values(), stride=2)
    torch.testing.assert_close(result.as_strided(output.shape, output.stride()), expected)


def test_the_arguments_begin_as_the_originals_do(tmp_path):
    run_compile(problems.read(["matmul m=3 n=5 k=7 dtype=fp32"]), named_chip("vortex32"), tmp_path)
    (launch,) = json.loads((tmp_path / "launches.json").read_text())["launches"]
    first = [(each["offset"], each.get("value", each.get("array"))) for each in launch["arguments"][:6]]
    assert first == [(0, 3), (4, 5), (8, 7), (16, "a"), (24, "b"), (32, "output")]


def test_other_types_are_refused():
    with tw.emulate("vortex8"), pytest.raises(TypeError, match="a is float16, which vortex8 lacks: use float32"):
        tw.matmul(torch.ones(2, 2).half(), torch.ones(2, 2).half())

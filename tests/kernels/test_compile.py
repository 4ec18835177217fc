"""The shipped kernels under the real compiler, and the cache of binaries."""

import itertools
import re
from dataclasses import replace

import pytest
import torch
from support import ROOT, Place, by_kind, channels_first, convolution

import tilewright as tw
from tilewright.cli import problems
from tilewright.ops.execute import call
from tilewright.planning.candidates import candidates
from tilewright.runtime import binaries
from tilewright.targets import H100, named_chip
from tilewright.targets.nvidia import compiler
from tilewright.targets.toolchains import source_of
from tilewright.torch.layer import Layer

pytestmark = pytest.mark.nvrtc

LAYERS = problems.read([str(problems.SUITE)])

# The two kernels whose threads transpose a channels-first input still spill in their largest tiles (docs/limits.md).
MOST_TRANSPOSING_SPILL_BYTES = 160


def layer(*sizes, dtype=torch.float16, first=False, residual=None, groups=1, **keywords):
    place = Place("host")
    x, w, bias = place.layer(*sizes, dtype=dtype)
    w, keywords["groups"] = w[:, : w.shape[1] // groups].clone(), groups
    keywords |= {"bias": bias if dtype.itemsize > 1 else bias.float(), "residual": residual and place.image(*residual)}
    return tw.explain(convolution(w), *(channels_first(x, w) if first else (x, w)), **keywords)


def weight_gradient(channels, filters, taps, groups=1, last=True):
    x, gradient = (torch.empty(64, 56, 56, each, dtype=torch.float16).movedim(-1, 1) for each in (channels, filters))
    x, gradient = (x, gradient) if last else channels_first(x, gradient)
    shape = filters, channels // groups, taps, taps
    return tw.explain(tw.grad.conv2d_weight, x, shape, gradient, padding="same", groups=groups)[:6]


def upsampling():
    x, w = (torch.empty(shape, dtype=torch.float16) for shape in ((4, 256, 512), (256, 128, 16)))
    return tw.explain(tw.conv_transpose1d, x, w, stride=8, padding=4)


def weight_and_bias(channels, filters, taps, groups=1):
    x, gradient = (torch.empty(64, 56, 56, each, dtype=torch.bfloat16).movedim(-1, 1) for each in (channels, filters))
    weight, ones = x.new_empty(filters, channels // groups, taps, taps), [1, 1]
    both = Layer(x, weight, ones, [taps // 2] * 2, ones, False, [0, 0], groups).weight_and_bias_call(last=True)
    structure, _, arrays, _ = both.request([gradient, x])
    return call.plans(structure, arrays, None)[:6]


def phases_of_groups(groups, last):
    gradient, w = Place("host").image(64, 192, 28, 28), torch.empty(192, 192 // groups, 3, 3, dtype=torch.float16)
    gradient = gradient if last else gradient.contiguous()
    return tw.explain(tw.grad.conv2d_input, (64, 192, 56, 56), w, gradient, stride=2, padding=1, groups=groups)[:6]


def product(a_transposed, b_transposed, depth, *batch):
    place = Place("host")
    a = place.randn(*batch, depth, 8).mT if a_transposed else place.randn(*batch, 8, depth)
    b = place.randn(*batch, 512, depth).mT if b_transposed else place.randn(*batch, depth, 512)
    return tw.explain(tw.matmul, a, b, place.randn(512))


FORMS = {
    "3x3": lambda: layer(1, 64, 9, 9, 256, 3, 3),
    "bias gradient by TMA": lambda: weight_and_bias(256, 512, 3) + weight_and_bias(64, 256, 1),
    "bias gradient by patches": lambda: weight_and_bias(32, 32, 3) + weight_and_bias(96, 96, 7, groups=96),
    "depthwise phases": lambda: phases_of_groups(192, last=True) + phases_of_groups(192, last=False),
    "narrow phases": lambda: phases_of_groups(8, last=True) + phases_of_groups(24, last=False),
    "3x3 channels-first": lambda: layer(1, 128, 9, 9, 256, 3, 3, first=True),
    "3-D in bf16": lambda: layer(1, 32, 4, 9, 9, 96, 3, 3, 3, dtype=torch.bfloat16),
    "stem": lambda: layer(1, 3, 20, 20, 64, 7, 7, stride=2, padding=3),
    "reflected fp32": lambda: layer(
        1, 520, 9, 9, 128, 3, 3, dtype=torch.float32, precision="ieee", padding=1, padding_mode="reflect"
    ),
    "TF32 channels-first": lambda: layer(1, 32, 40, 128, 3, dtype=torch.float32, first=True),
    "long sums": lambda: [plan for plan in layer(1, 2048, 9, 9, 128, 3, 3) if plan.config["splits"] == 1],
    "fused": lambda: layer(1, 128, 9, 9, 256, 3, 3, residual=(1, 256, 7, 7), activation="gelu", alpha=2.0),
    "statistics": lambda: (
        layer(8, 128, 34, 34, 256, 3, 3, statistics="sample")[:40]
        + layer(8, 32, 34, 34, 32, 3, 3, statistics="channel")[:20]
    ),
    "prologue": lambda: [
        plan
        for plan in layer(
            8,
            128,
            34,
            34,
            256,
            3,
            3,
            in_scale=torch.ones(128).half(),
            in_shift=torch.ones(8, 128),
            in_activation="silu",
        )
        if plan.config["prologue_in_loader"]
    ],
    "two stages": lambda: [
        plan
        for filters, activation in ((128, "silu"), (96, "rms_norm"))
        for plan in layer(
            8, 32, 34, 34, filters, 3, 3, residual=(8, filters, 32, 32), activation=activation, preactivation=True
        )
        if plan.kernel == "halo" and plan.config["activation_in_epilogue"]
    ],
    "winograd": lambda: [
        plan
        for filters, keywords in (
            (128, {"in_activation": "silu", "statistics": "sample"}),
            (128, {"out_dtype": torch.float32}),
        )
        for plan in layer(8, 64, 34, 34, filters, 3, 3, residual=(8, filters, 32, 32), winograd=True, **keywords)
        if plan.kernel == "winograd"
    ],
    "fp16 sums": lambda: [
        plan
        for first in (False, True)
        for plan in layer(1, 128, 9, 9, 256, 3, 3, first=first, accumulate="fp16")
        if "instruction" in plan.config
    ],
    "int8": lambda: layer(1, 128, 9, 9, 160, 3, 3, dtype=torch.int8, out_dtype=torch.int8, activation="relu"),
    "fp8": lambda: layer(1, 128, 9, 9, 128, 3, 3, dtype=torch.float8_e4m3fn, out_dtype=torch.float16),
    "depthwise": lambda: layer(1, 64, 28, 28, 64, 7, 7, groups=64, padding=3),
    "depthwise channels-first": lambda: layer(
        1, 64, 28, 28, 64, 5, 5, first=True, groups=64, padding=2, accumulate="fp16"
    ),
    "large depthwise": lambda: layer(2, 64, 56, 56, 64, 31, 31, groups=64, padding=15),
    "narrow groups": lambda: [plan for plan in layer(1, 64, 28, 28, 64, 3, 3, groups=16) if plan.kernel == "narrow"],
    "interleaved phases": upsampling,
    "dense gradient": lambda: weight_gradient(128, 128, 3),
    "channels-first gradient": lambda: weight_gradient(96, 128, 3, last=False),
    "stem gradient": lambda: weight_gradient(3, 64, 7),
    "depthwise gradient": lambda: weight_gradient(96, 96, 3, groups=96),
    "large depthwise gradient": lambda: weight_gradient(64, 64, 31, groups=64),
    "batched a @ b.T": lambda: product(False, True, 64, 2),
    "a.T @ b with long sums": lambda: [plan for plan in product(True, False, 20000) if plan.config["splits"] == 1],
}


def largest_of_each_kind(plans):
    """The largest tile has the most sums in registers."""
    return [alike[-1] for alike in by_kind(plans, ignoring=("multicast", "resident", "shared_dimensions"))]


def check_compiles_cleanly(plans, target):
    sources = {source_of(launch.kernel, target): plan for plan in plans for launch in plan.launches}
    assert sources
    for source, plan in sources.items():
        binary = compiler.compile_source(source, target)
        assert "spill stores" in binary.log
        assert binary.spilled_bytes == 0, plan
        assert "waiting_sums" in source or " 0 bytes stack frame" in binary.log, plan
        assert not re.search("warning|Performance Loss", binary.log), (plan, binary.log)
        assert "#include" not in source


@pytest.mark.parametrize("form", FORMS)
def test_no_kernel_spills_or_loses_its_pipelining(form, sample):
    check_compiles_cleanly(sample(largest_of_each_kind(FORMS[form]()), 1), "sm90")


@pytest.mark.parametrize("family", dict.fromkeys(case.family for case in LAYERS))
def test_the_plans_that_the_suite_gets_do_not_spill(family, sample):
    """Register counts are estimates, and the direct kernels' are the tightest. So all their forward plans are taken."""
    forward = [case.text for case in LAYERS if case.family == family]
    others = [
        text.replace(" ", f"{gradient} ", 1) + f" layout={layout}"
        for text, gradient, layout in itertools.product(
            forward, ("", "_input", "_weight"), ("channels-first", "channels-last")
        )
        if family != "gemm"
    ]
    texts = forward + sample(others, 1) if "depthwise" in family or family == "grouped" else sample(forward + others, 1)
    for case in problems.read(texts):
        for plan, *_ in case.plans(H100):
            if case.layout == "channels-first" and plan.kernel in ("gather", "patch_gradient"):
                assert compiler.compile_source(plan.source, "sm90").spilled_bytes <= MOST_TRANSPOSING_SPILL_BYTES, plan
            else:
                check_compiles_cleanly([plan], "sm90")


@pytest.mark.parametrize(
    ("target", "form"),
    [
        *(("sm75", form) for form in ("3x3", "3-D in bf16", "int8", "fp8")),
        ("sm75", "depthwise"),
        ("sm86", "narrow groups"),
        ("sm80", "3x3"),
        ("sm80", "int8"),
        ("sm86", "TF32 channels-first"),
        ("sm89", "3-D in bf16"),
        ("sm89", "fp8"),
        ("sm89", "fp16 sums"),
        ("sm100", "3x3"),
        ("sm120", "3x3"),
    ],
)
def test_the_other_targets_compile_cleanly(target, form, sample):
    with tw.emulate(target):
        check_compiles_cleanly(sample(largest_of_each_kind(FORMS[form]()), 1), target)


@pytest.mark.parametrize("target", ["sm80", "sm86", "sm89", "sm120"])
def test_the_plans_that_other_cards_get_for_the_suite_fit_and_do_not_spill(target, sample):
    chip, layouts = named_chip(target), ("channels-first", "channels-last")
    texts = [case.text + f" layout={each}" * (case.operation.rank > 1) for case in LAYERS for each in layouts]
    plans = [plans[0] for case in problems.read(sample(texts, 1)) for plans in case.plans(chip)]
    assert all(launch.kernel.shared_bytes <= chip.shared_bytes for plan in plans for launch in plan.launches)
    check_compiles_cleanly(plans, target)


def test_a_newer_chip_takes_the_portable_kernel():
    problem = FORMS["3x3"]()[0].problem
    plans = candidates(problem, replace(named_chip("sm120"), target="sm121"))
    assert {plan.kernel for plan in plans} == {"portable"}
    check_compiles_cleanly(plans[:1], "sm121")


def test_spilled_bytes_count_once():
    with tw.force("portable"):
        plan = max(FORMS["3x3"](), key=lambda each: each.config["warp_filters"] * each.config["warp_pixels"])
    binary = compiler.compile_source(re.sub(r"(__launch_bounds__\(\d+), 1", r"\1, 4", plan.source), "sm90")
    assert f" {binary.spilled_bytes} bytes spill stores" in binary.log
    assert binary.spilled_bytes > 0


def test_no_kernel_holds_ptx_or_cpp():
    paths = [*ROOT.glob("src/tilewright/kernels/**/*.py"), *ROOT.glob("src/tilewright/tiles/**/*.py")]
    assert len(paths) > 50
    for path in paths:
        assert not re.search(r"\basm\b|__device__|\.sync\.|\bInstruction\(|@instruction|Spelling", path.read_text()), (
            path
        )


SOURCE = 'extern "C" __global__ void tw_empty() {}'


@pytest.fixture
def compilations(monkeypatch):
    sources, compile_source = [], compiler.compile_source
    monkeypatch.setattr(compiler, "compile_source", lambda *args: sources.append(args[0]) or compile_source(*args))
    return sources


def test_the_cache_is_keyed_by_source_and_compiler(empty_cache, compilations, monkeypatch):
    assert binaries.binary(SOURCE, "sm90") == binaries.binary(SOURCE, "sm90")
    assert len(compilations) == 1
    binaries.binary(SOURCE + "\n", "sm90")
    monkeypatch.setattr(compiler, "version", lambda: (13, 99))
    binaries.binary(SOURCE, "sm90")
    assert len(compilations) == 3


def test_a_cache_that_cannot_be_written_is_only_a_warning(empty_cache):
    empty_cache.write_text("a file where the folder should be")
    with pytest.warns(UserWarning, match="cannot write to its cache"):
        assert binaries.binary(SOURCE, "sm90").startswith(b"\x7fELF")


def test_a_compile_error_has_the_log():
    with pytest.raises(compiler.CompileError, match="nonsense"):
        compiler.compile_source("nonsense x;", "sm90")

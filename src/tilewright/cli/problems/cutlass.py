"""Reads a `cutlass_profiler` line. Its padding is 1 by default, and its --p and --q are the output's size."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

from tilewright.cli.problems import values
from tilewright.cli.problems.settings import Given
from tilewright.cli.problems.values import quoted

_DEFAULTS = {
    "conv2d": {"n": "1", "h": "16", "w": "16", "c": "64", "k": "64", "r": "3", "s": "3"},
    "conv3d": {"n": "1", "d": "8", "h": "14", "w": "14", "c": "32", "k": "32", "t": "3", "r": "3", "s": "3"},
    "gemm": {"m": "1024", "n": "1024", "k": "1024"},
}
_PASSES = {"fprop": "", "dgrad": "_input", "wgrad": "_weight"}
_DTYPES = {"f16": "fp16", "bf16": "bf16", "f32": "fp32", "tf32": "fp32", "s8": "int8", "s32": "int32"}
_DTYPES |= {"fe4m3": "e4m3fn", "fe5m2": "e5m2", "e4m3": "e4m3fn", "e5m2": "e5m2"}
_ORDERS = dict.fromkeys(("row", "t"), "row-major") | dict.fromkeys(("column", "col", "n"), "column-major")

# For each axis: its letter, and those of its taps and of its outputs.
_AXES = ("d", "t", "z"), ("h", "r", "p"), ("w", "s", "q")

# These choose among CUTLASS's kernels, or say how to run, check and report them.
_RUNNING = re.compile(
    r"iterator_algo(rithm)?|split_k_(mode|slices)|op(code)?_class|(cta|warps|inst|cluster)_[mnk](_fallback)?|stages"
    r"|(cta_tile|(threadblock|cluster|instruction)_shape(_fallback)?|warp_count)_[mnk]|threadblock_stages"
    r"|(min|max)_cc|(minimum_|maximum_)?compute_capability|raster_order|swizzle_size|use_(pdl|cuda_graphs)"
    r"|ignore_kernels|enable_(kernel_performance_search|best_kernel_for_fixed_shape)|mode|devices?|llc_capacity"
    r"|allocations|initialization(_provider)?|dist|seed|library_algo(s|_mode)|workspace_count|(profiling|warmup)_\w+"
    r"|min_iterations|sleep_duration|verification_\w+|epsilon|nonzero_floor|save_workspace|eq_gemm_provider|providers"
    r"|append|(junit_)?output|report_not_run|tags|verbose|sort_results\w*|print_kernel_before_running"
)

# What a flag's long spelling puts before its short one.
_LONG_PREFIX = re.compile(r"^(problem_size|input|filter|output|epilogue)_(?=([a-z]|alpha|beta)$)")

# The parts of a kernel's name that say nothing about the problem.
_TUNING_WORD = re.compile(r"|cutlass(3x)?|sm\d+|simt|tensorop|optimized|analytic|nhwc|align\d+|\d+(x\d+)+")

# The parts that do, as flags.
_KERNEL_WORDS = {
    "gemm": {"operation": "gemm"},
    "sgemm": {"operation": "gemm", "A": "f32"},
    "fprop": {"conv_kind": "fprop"},
    "sfprop": {"conv_kind": "fprop", "Activation": "f32"},
    **{a + b: {"A": f":{a}", "B": f":{b}"} for a, b in itertools.product("nt", repeat=2)},
}


def _flags(words: list[str]) -> Given:
    flags: Given = {}
    for word in words:
        match = re.fullmatch(r"--([\w:-]+)(?:=(.+))?", word)
        name = _LONG_PREFIX.sub("", re.sub("::|-", "_", match[1])) if match else ""
        if _RUNNING.fullmatch(name):
            continue
        if not match or not match[2]:
            raise ValueError(f"cutlass_profiler's flags are written as --name=value, not {quoted(word)}")
        if flags.setdefault("groups" if name == "g" else name, match[2].lower()) != match[2].lower():
            raise ValueError(f"cutlass_profiler's --{name} is given twice, with different values")
    return flags


def _kernel_flags(pattern: str) -> Given:
    """What --kernels says of the problem, through the names of the kernels that it chooses."""
    flags: Given = {}
    for word in re.split("[_*]", pattern):
        if word not in _KERNEL_WORDS and not _TUNING_WORD.fullmatch(word):
            raise ValueError(f"{quoted(word)} in --kernels is not known here, and might change the problem")
        for name, text in _KERNEL_WORDS.get(word, {}).items():
            # A tensor's type comes before its layout.
            flags[name] = flags.get(name, "") + text if text.startswith(":") else text
    return flags


def _swept(text: str) -> Iterator[str]:
    """Each value of a list such as 8,16, or of an inclusive range such as 8:64:8."""
    for each in text.split(","):
        if match := re.fullmatch(r"(\d{1,10}):(\d{1,10})(?::([1-9]\d{0,9}))?", each):
            yield from map(str, range(int(match[1]), int(match[2]) + 1, int(match[3] or 1)))
        else:
            yield each


def _sweep(flags: Given) -> Iterator[Given]:
    """Every combination of the flags' values. A reader stops at its limit on problems, so none is listed ahead."""
    name = next((name for name, text in flags.items() if next(_swept(text), None) != text), None)
    if name is None:
        yield dict(flags)
        return
    if next(_swept(flags[name]), None) is None:
        raise ValueError(f"cutlass_profiler's --{name}={flags[name]} is a range with no value")
    for value in _swept(flags[name]):
        yield from _sweep(flags | {name: value})


def _types_and_layouts(flags: Given, tensors: tuple[str, str, str]) -> tuple[Given, list[str]]:
    """Of the two operands and the output. This and the functions below take what they read out of `flags`."""
    types, _, layouts = zip(*(flags.pop(name, "").replace("*", "").partition(":") for name in tensors), strict=True)
    first, second, output = (
        text and values.one_of(*_DTYPES)(f"--{name}'s type", text) for name, text in zip(tensors, types, strict=True)
    )
    if first and second and first != second:
        raise ValueError(f"--{tensors[0]} and --{tensors[1]} must have one type, not {first} and {second}")
    dtype = _DTYPES[first or second or "f16"]
    given = {"dtype": dtype, "precision": "tf32" if "tf32" in (first, second) else "ieee"}
    if output and (_DTYPES[output] != dtype or dtype not in ("fp16", "bf16", "fp32")):
        given["out_dtype"] = _DTYPES[output]
    sums = ["s32"] if dtype == "int8" else ["f32", "f16"] if dtype == "fp16" else ["f32"]
    if values.one_of(*sums)("--accumulator-type", flags.pop("accumulator_type", flags.pop("accum", sums[0]))) == "f16":
        given["accumulate"] = "fp16"
    return given, list(layouts)


def _padding(flags: Given, axis: str, taps: str, outputs: str) -> str:
    """An output size of the user's own is reached by padding more or less at the end."""
    before = flags.pop(f"pad_{axis}", "1")
    if outputs not in flags:
        return before
    names = axis, taps, f"stride_{axis}", f"dilation_{axis}", outputs
    size, count, stride, dilation, wanted = (values.positive(f"--{name}", flags.get(name, "1")) for name in names)
    pad, _ = values.whole(f"--pad_{axis}", before), flags.pop(outputs)
    needed = (wanted - 1) * stride + (count - 1) * dilation + 1 - size - pad
    if needed + stride <= 0:
        raise ValueError(
            f"--{outputs} is an output's size, not padding, and {wanted} would leave out some of the input"
        )
    return before if needed <= pad < needed + stride else f"{before}+{max(needed, 0)}"


def _convolution(flags: Given, operation: str) -> Given:
    given, layouts = _types_and_layouts(flags, ("Activation", "Filter", "Output"))
    for role, layout in zip(("input", "weight", "output"), layouts, strict=True):
        if layout and values.layout(f"the {role}'s layout", layout) != "channels-last":
            given[f"{role}_layout"] = layout
    if "input_layout" in given or "weight_layout" in given:
        given.setdefault("output_layout", layouts[2] or given.get("input_layout", "channels-last"))
    if values.one_of("cross", "conv")("--conv_mode", flags.pop("conv_mode", "cross")) == "conv":
        raise ValueError("--conv_mode=conv flips the filter, which no operation here does: use --conv_mode=cross")
    given["op"] = operation + _PASSES[values.one_of(*_PASSES)("--conv_kind", flags.pop("conv_kind", "fprop"))]
    for axis, taps, outputs in _AXES[-int(operation[4]) :]:
        given[f"pad_{axis}"] = _padding(flags, axis, taps, outputs)
        names = axis, taps, f"stride_{axis}", f"dilation_{axis}"
        given |= {name: flags.pop(name) for name in names if name in flags}
    return given | {name: flags.pop(name) for name in ("n", "c", "k", "groups") if name in flags}


def _product(flags: Given) -> Given:
    values.one_of("universal", "gemm")("--gemm_kind", flags.pop("gemm_kind", "universal"))
    if "D" in flags:
        # C is then only what beta multiplies.
        flags["C"] = flags.pop("D")
    given, layouts = _types_and_layouts(flags, ("A", "B", "C"))
    for name, layout in zip(("a", "b", "output_layout"), layouts, strict=True):
        given[name] = _ORDERS[values.one_of(*_ORDERS)("a matrix's layout", layout or "row")]
    values.one_of("1")("--batch_count", flags.pop("batch_count", "1"))
    return given | {"op": "matmul"} | {name: flags.pop(name) for name in "mnk" if name in flags}


def _problem(flags: Given) -> Given:
    flags = _kernel_flags(flags.pop("kernels", "")) | flags
    # With no --operation the profiler runs every kind, but sizes say which one was meant.
    implied = (
        "gemm" if "m" in flags else "conv3d" if flags.keys() & "dt" else "conv2d" if flags.keys() & "hwcrs" else ""
    )
    operation = values.one_of(*_DEFAULTS)("cutlass_profiler's --operation", flags.pop("operation", implied))
    flags = _DEFAULTS[operation] | flags
    given = _product(flags) if operation == "gemm" else _convolution(flags, operation)
    given |= {name: flags.pop(name) for name in ("alpha", "beta") if name in flags}
    for name in flags:
        raise ValueError(f"cutlass_profiler's {quoted('--' + name)} is not known here, and might change the problem")
    return given


def problems(words: list[str]) -> Iterator[Given]:
    """`words` follow the program's name."""
    return map(_problem, _sweep(_flags(words)))

"""Reads a `MIOpenDriver conv...` line. Its -p and -q are padding, and with no -F it means all three passes."""

from __future__ import annotations

from collections.abc import Iterator

from tilewright.cli.problems import values
from tilewright.cli.problems.settings import Given
from tilewright.cli.problems.values import quoted
from tilewright.ops.operation import OpKind

_DTYPES = {"conv": "fp32", "convfp16": "fp16", "convbfp16": "bf16", "convint8": "int8"}

# By a flag's short and long spelling: our name for it, and its default.
_FLAGS = {
    ("-n", "--batchsize"): ("n", "100"),
    ("-c", "--in_channels"): ("c", "3"),
    ("-k", "--out_channels"): ("k", "32"),
    ("-!", "--in_d"): ("d", ""),
    ("-H", "--in_h"): ("h", ""),
    ("-W", "--in_w"): ("w", ""),
    ("-@", "--fil_d"): ("t", ""),
    ("-y", "--fil_h"): ("r", ""),
    ("-x", "--fil_w"): ("s", ""),
    ("-$", "--pad_d"): ("pad_d", ""),
    ("-p", "--pad_h"): ("pad_h", ""),
    ("-q", "--pad_w"): ("pad_w", ""),
    ("-#", "--conv_stride_d"): ("stride_d", ""),
    ("-u", "--conv_stride_h"): ("stride_h", ""),
    ("-v", "--conv_stride_w"): ("stride_w", ""),
    ("-^", "--dilation_d"): ("dilation_d", ""),
    ("-l", "--dilation_h"): ("dilation_h", ""),
    ("-j", "--dilation_w"): ("dilation_w", ""),
    ("-%", "--trans_output_pad_d"): ("output_pad_d", ""),
    ("-Y", "--trans_output_pad_h"): ("output_pad_h", ""),
    ("-X", "--trans_output_pad_w"): ("output_pad_w", ""),
    ("-g", "--group_count"): ("groups", "1"),
    ("-b", "--bias"): ("bias", "0"),
    ("-I", "--in_layout"): ("input_layout", "nchw"),
    ("-f", "--fil_layout"): ("weight_layout", "nchw"),
    ("-O", "--out_layout"): ("output_layout", "nchw"),
    ("-_", "--spatial_dim"): ("--spatial_dim", "2"),
    ("-m", "--mode"): ("--mode", "conv"),
    ("-z", "--pad_mode"): ("--pad_mode", "default"),
    ("-F", "--forw"): ("--forw", "0"),
    ("-Z", "--tensor_vect"): ("--tensor_vect", "0"),
    ("-L", "--vector_length"): ("--vector_length", "1"),
}
_NAMES = {flag: name for flags, (name, _) in _FLAGS.items() for flag in flags}

# These say how MIOpen runs a problem, and not which.
_RUNNING = {"-i", "--iter", "-V", "--verify", "-t", "--time", "-w", "--wall", "-s", "--search", "-S", "--solution"}

_PASSES = {1: "", 2: "_input", 4: "_weight"}


def _flags(words: list[str]) -> Given:
    given: Given = {}
    for flag, text in zip(words[::2], [*words[1::2], ""], strict=False):
        if flag not in _NAMES and flag not in _RUNNING:
            raise ValueError(f"MIOpenDriver's {quoted(flag)} is not known here, and might change the problem")
        if not text or text in _NAMES or text in _RUNNING:
            raise ValueError(f"MIOpenDriver's {flag} needs a value")
        if flag in _NAMES and given.setdefault(_NAMES[flag], text.lower()) != text.lower():
            raise ValueError(f"MIOpenDriver's {flag} is given twice, with different values")
    return {name: default for name, default in _FLAGS.values() if default} | given


def _transposed_filters(given: Given, flags: list[str], is_logged: bool) -> str:
    """The driver's -k counts all of a layer's filters, but in a transposed layer MIOpen's logger writes one group's."""
    filters, groups = (values.positive(name, given[name]) for name in ("k", "groups"))
    logged_order = ["-W", "-k", "-m", "-g"]
    if groups == 1 or [flag for flag in flags if flag in logged_order] != logged_order:
        return given["k"]
    if not is_logged and filters % groups == 0:
        raise ValueError(
            f"-k {filters} is ambiguous in a transposed layer with -g {groups}: MIOpen logs one group's filters, "
            f"but its driver reads the total. Write --out_channels {filters * groups} if this line was logged, and "
            f"otherwise --out_channels {filters}"
        )
    return str(filters * groups)


def problems(words: list[str], is_logged: bool) -> Iterator[Given]:
    """`words` follow the program's name. A line `is_logged` if it still has the start that MIOpen's logger gave it."""
    command = values.one_of(*_DTYPES)("MIOpenDriver's command", "".join(words[:1]))
    given = {"size": "32", "taps": "3", "dtype": _DTYPES[command]} | _flags(words[1:])

    def take(flag: str, *choices: str) -> str:
        return values.one_of(*choices)(flag, given.pop(flag))

    mode, rank = take("--mode", "conv", "trans"), take("--spatial_dim", "2", "3")
    passes = int(take("--forw", *"01234567")) or sum(_PASSES)
    if (given.pop("--tensor_vect"), given.pop("--vector_length")) != ("0", "1"):
        raise ValueError("--tensor_vect and --vector_length ask for filters in blocks, and ours have plain strides")
    if (padding := take("--pad_mode", "default", "same", "valid")) != "default":
        if any(given.pop(f"pad_{axis}", "0") != "0" for axis in "dhw"):
            raise ValueError(f"--pad_mode {padding} contradicts the padding that is given in numbers")
        given["padding"] = "0" if padding == "valid" else padding
    layouts = [f"{role}_layout" for role in ("input", "weight", "output")]
    if len(distinct := {values.layout(name, given[name]) for name in layouts}) == 1:
        given = {name: text for name, text in given.items() if name not in layouts} | {"layout": distinct.pop()}

    if mode == "trans":
        given["k"] = _transposed_filters(given, words[1::2], is_logged)

    op = (OpKind.TRANSPOSED if mode == "trans" else OpKind.FPROP).named(int(rank))
    for bit, suffix in _PASSES.items():
        # The bias has no part in the other gradients, and int8 has none.
        if passes & bit and not (suffix and passes == sum(_PASSES) and command == "convint8"):
            yield given | {"op": op + suffix} | ({"bias": "0"} if suffix else {})

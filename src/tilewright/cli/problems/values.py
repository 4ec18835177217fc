"""The kinds of value that a setting can have: how each is read from text, and written back."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from tilewright.ops.describe import checks
from tilewright.problem import FNUZ_DTYPES, FP8_DTYPES, Ints

# From a setting's name and its text in lower case, to its value.
Reader = Callable[[str, str], Any]

TYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "int8": "int8", "int32": "int32"}
TYPES |= {name.removeprefix("float8_"): name for name in (*FP8_DTYPES, *FNUZ_DTYPES)}
SHORT_TYPES = {long: short for short, long in TYPES.items()}

_TYPE_ALIASES = SHORT_TYPES | {"fp8": "e4m3fn"}
_LAYOUT_ALIASES = dict.fromkeys(("channels_last", "nwc", "nhwc", "ndhwc"), "channels-last")
_LAYOUT_ALIASES |= dict.fromkeys(("channels_first", "ncw", "nchw", "ncdhw"), "channels-first")
_TRUTHS = dict.fromkeys(("yes", "true", "1", "1.0"), True) | dict.fromkeys(("no", "false", "0", "0.0"), False)


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def whole(name: str, text: str) -> int:
    # A spreadsheet may add decimal places. Three of them could be a thousands separator.
    if not (match := re.fullmatch(r"([0-9]+)([.,]00?)?", text)):
        raise ValueError(f"{name} must be a whole number in plain digits, not {quoted(text)}")
    if len(match[1]) > 20 or int(match[1]) >= checks.LIMIT:
        raise ValueError(f"{name} must be below 2^31, not {quoted(text)}")
    return int(match[1])


def positive(name: str, text: str) -> int:
    return checks.integer(name, whole(name, text), least=1)


def sides(name: str, text: str) -> tuple[int, int]:
    """One number for both, or before+after."""
    before, plus, after = text.partition("+")
    return whole(name, before), whole(name, after if plus else before)


def number(name: str, text: str) -> float:
    with suppress(ValueError):
        if math.isfinite(value := float(text)):
            return int(value) if value.is_integer() and abs(value) < checks.LIMIT else value
    raise ValueError(f"{name} must be a number such as 0.5, not {quoted(text)}")


def truth(name: str, text: str) -> bool:
    if text not in _TRUTHS:
        raise ValueError(f"{name} must be yes or no, not {quoted(text)}")
    return _TRUTHS[text]


def one_of(*choices: str, aliases: Mapping[str, str] | None = None) -> Reader:
    def read(name: str, text: str) -> str:
        if (choice := (aliases or {}).get(text, text)) not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}, not {quoted(text)}")
        return choice

    return read


dtype = one_of(*TYPES, aliases=_TYPE_ALIASES)
layout = one_of("channels-last", "channels-first", aliases=_LAYOUT_ALIASES)
order = one_of("row-major", "column-major")


def layout_or_strides(name: str, text: str) -> str | Ints:
    return tuple(map(int, text.split("x"))) if re.fullmatch(r"[0-9]{1,18}(x[0-9]{1,18})+", text) else layout(name, text)


def activation(name: str, text: str) -> str | tuple[str, float]:
    """A name, or name:parameter. The operation checks it."""
    function, colon, parameter = text.partition(":")
    return (function, number(f"{name}'s parameter", parameter)) if colon else function


def spelled(value: Any) -> str:
    """Of one axis, or of a setting that has no axes."""
    match value:
        case bool():
            return "yes" if value else "no"
        case (int(before), int(after)):
            return str(before) if before == after else f"{before}+{after}"
        case (str(function), parameter):
            return f"{function}:{parameter}"
        case tuple():
            return "x".join(map(str, value))
    return str(value)

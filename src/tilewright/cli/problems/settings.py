"""The settings that each operation has, read from text. Every way of giving a problem ends here."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tilewright.cli.problems import values
from tilewright.cli.problems.values import Reader, quoted
from tilewright.ops.operation import OpKind

# Settings as they were written, with the operation as "op".
Given = dict[str, str]


class Setting(NamedTuple):
    """With no default it must be given. With `axes`, it has a value for each, which may also go by these names."""

    read: Reader
    default: str | None = None
    axes: tuple[str, ...] = ()


def _axes(stem: str) -> tuple[str, ...]:
    return tuple(f"{stem}_{axis}" for axis in "dhw")


_COUNT, _ORDER = Setting(values.positive), Setting(values.order, "row-major")
_PRODUCT = {"m": _COUNT, "n": _COUNT, "k": _COUNT, "a": _ORDER, "b": _ORDER, "output_layout": _ORDER}
_CONVOLUTION = {
    "n": Setting(values.positive, "1"),
    "c": _COUNT,
    "k": _COUNT,
    "size": Setting(values.positive, None, ("d", "h", "w")),
    "taps": Setting(values.positive, None, ("t", "r", "s")),
    "stride": Setting(values.positive, "1", _axes("stride")),
    "padding": Setting(values.sides, "0", _axes("pad")),
    "dilation": Setting(values.positive, "1", _axes("dilation")),
    "groups": Setting(values.positive, "1"),
    "layout": Setting(values.layout, "channels-last"),
    **dict.fromkeys(("input_layout", "weight_layout", "output_layout"), Setting(values.layout_or_strides, "")),
    "winograd": Setting(values.truth, "no"),
}
_TRANSPOSED = {"output_padding": Setting(values.whole, "0", _axes("output_pad"))}
_PADDED = {"padding_mode": Setting(values.one_of("zeros", "reflect", "replicate", "circular"), "zeros")}
_TYPES = {"dtype": Setting(values.dtype, "fp16"), "precision": Setting(values.one_of("ieee", "tf32"), "ieee")}
_FORWARD = {
    "weight_dtype": Setting(values.dtype, ""),
    "out_dtype": Setting(values.dtype, ""),
    "accumulate": Setting(values.one_of("fp32", "fp16"), "fp32"),
    "alpha": Setting(values.number, "1"),
    "bias": Setting(values.truth, "no"),
    "beta": Setting(values.number, "0"),
    "activation": Setting(values.activation, ""),
}
_EVERY = _PRODUCT | _CONVOLUTION | _TRANSPOSED | _PADDED | _TYPES | _FORWARD
_BY_AXIS = {axis: name for name, setting in _EVERY.items() for axis in setting.axes}

ALIASES = {"operation": "op", "pad": "padding", "g": "groups", "batch": "n", "model": "family"}
LABELS = "name", "family"

# Marks a row of a saved report. No table or line can spell it.
REPORTED = "from a report"
NAMES = {"op", "arrays", "options", *_EVERY, *_BY_AXIS, *LABELS}

# What a setting decides anew, when it is laid over others.
_DEPENDENTS = {name: setting.axes for name, setting in _EVERY.items()} | {
    "layout": ("input_layout", "weight_layout", "output_layout"),
    "dtype": ("weight_dtype", "out_dtype"),
}


class OpName(NamedTuple):
    """An operation as a table names it: a forward `layer`, or the `gradient` of that one's "input" or "weight"."""

    layer: OpKind
    rank: int = 0
    gradient: str | None = None

    @property
    def is_transposed(self) -> bool:
        return self.layer is OpKind.TRANSPOSED

    @property
    def settings(self) -> dict[str, Setting]:
        if not self.rank:
            return _PRODUCT | _TYPES | _FORWARD
        own = _CONVOLUTION | (_TRANSPOSED if self.is_transposed else {} if self.gradient else _PADDED)
        if self.rank == 1:
            own["layout"] = Setting(values.layout, "channels-first")
        return own | _TYPES | ({} if self.gradient else _FORWARD)

    def __str__(self) -> str:
        return "_".join(filter(None, [self.layer.named(self.rank), self.gradient]))


MATMUL = OpName(OpKind.MATMUL)


def kind_named(op: str) -> OpName | None:
    if match := re.fullmatch(r"conv(_transpose)?([123])d(?:_(input|weight))?", op.lower()):
        return OpName(OpKind.TRANSPOSED if match[1] else OpKind.FPROP, int(match[2]), match[3])
    return MATMUL if op.lower() in ("matmul", "linear") else None


def name_of(text: str) -> str:
    name = re.sub(r"[\s-]+", "_", text.strip().lower())
    return ALIASES.get(name, name)


def from_words(words: list[str]) -> Given:
    given: Given = {}
    for word in words:
        key, _, value = word.partition("=")
        if not key or not value:
            raise ValueError(f"a setting is written as name=value, not {quoted(word)}")
        if given.setdefault(name_of(key), value) != value:
            raise ValueError(f"{name_of(key)} is given twice, with different values")
    return given


def _as_product(given: Given) -> Given:
    """The suite writes a product as a convolution, with n rows, c terms and k columns."""
    if given.get("op", "").lower() == "linear":
        given = {"b": "column-major"} | given
    if "c" in given and "m" not in given and kind_named(given.get("op", "")) == MATMUL:
        return {{"n": "m", "c": "k", "k": "n"}.get(name, name): text for name, text in given.items()}
    return given


def overlaid(given: Given, changes: Mapping[str, str]) -> Given:
    stale = {dependent for name in changes for dependent in _DEPENDENTS.get(name, ())}
    return {name: text for name, text in _as_product(given).items() if name not in stale} | dict(changes)


def _changes_nothing(name: str, text: str) -> bool:
    """For a setting or an axis that the operation lacks. Tables that mix operations are full of these."""
    setting = _EVERY.get(_BY_AXIS.get(name, name))
    if not setting or (neutral := "1" if setting.axes and not setting.default else setting.default) in (None, ""):
        return False
    parts = text.split("x") if setting.axes else [text]
    return all(setting.read(name, part) == setting.read(name, neutral) for part in parts)


def _each_axis(name: str, setting: Setting, rank: int, texts: Given) -> Any:
    """Takes what it reads out of `texts`."""
    text, axes = texts.pop(name, setting.default), setting.axes[-rank:]
    if name == "padding" and text in ("same", "valid") and not texts.keys() & axes:
        return text
    parts = text.split("x") if text else [""]
    if len(parts) not in (1, rank):
        allowed = f"one value, or {rank} joined by x" if rank > 1 else "one value"
        raise ValueError(f"{name} must be {allowed}, not {quoted(text or '')}")
    found = [
        (axis, texts.pop(axis)) if axis in texts else (name, part)
        for axis, part in zip(axes, parts * (rank // len(parts)), strict=True)
    ]
    return tuple(setting.read(*each) for each in found)


def read(given: Given) -> tuple[OpName, dict[str, Any]]:
    """The operation, and the value of each of its settings. Those that are left open are None."""
    texts = {
        name: text.lower().replace(" ", "")
        for name, text in _as_product(given).items()
        if name not in (*LABELS, REPORTED)
    }
    if not (kind := kind_named(op := texts.pop("op", ""))):
        raise ValueError(
            "op must be matmul, conv1d to conv3d, conv_transpose1d to conv_transpose3d, or a convolution with _input "
            f"or _weight after it, not {quoted(op)}"
        )
    if missing := [
        name
        for name, (_, default, axes) in kind.settings.items()
        if default is None and name not in texts and not (axes and texts.keys() >= set(axes[-kind.rank :]))
    ]:
        raise ValueError(f"{kind} needs {', '.join(f'{name}=' for name in missing)}")

    found = {}
    for name, setting in kind.settings.items():
        if setting.axes:
            found[name] = _each_axis(name, setting, kind.rank, texts)
        else:
            found[name] = setting.read(name, text) if (text := texts.pop(name, setting.default)) else None
    for name, text in texts.items():
        if not _changes_nothing(name, text):
            raise ValueError(f"{kind} cannot take {quoted(f'{name}={text}')}: it has {', '.join(kind.settings)}")
    return kind, found


def short_form(kind: OpName, found: Mapping[str, Any]) -> str:
    """With only the settings that are not at their defaults."""
    words = [str(kind)]
    for name, setting in kind.settings.items():
        value = found[name]
        parts = [*map(values.spelled, value if setting.axes and isinstance(value, tuple) else [value])]
        text = "x".join(parts if len(set(parts)) > 1 else parts[:1])
        if value is not None and text != setting.default:
            words.append(f"{name}={text}")
    return " ".join(words)

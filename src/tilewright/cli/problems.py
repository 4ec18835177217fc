"""Problems as the command takes them: a layer of the suite by name, or an operation with `key=value` settings."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from tilewright.cli import suite
from tilewright.ops import checks
from tilewright.ops.request import DEFAULTS, OPERATIONS, Operation
from tilewright.problem import Ints, Problem, Tensor, channels_last, row_major

TYPES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "int8": "int8"}
TYPES |= {name.removeprefix("float8_"): name for name in (*checks.FP8, *checks.FNUZ)}

# Each setting's default, or None if it must be given.
_COMMON = {"dtype": "fp16", "bias": "no", "activation": ""}
_PRODUCT = {"m": None, "n": None, "k": None, "b": "row-major"}
_IMAGES = {"n": "1", "c": None, "k": None, "size": None, "taps": None, "layout": "channels-last"}
_WINDOW = {"stride": "1", "padding": "0", "dilation": "1", "groups": "1"}


def _words_of(layer: suite.Layer) -> list[str]:
    if layer.op in ("matmul", "linear"):
        order = "column-major" if layer.op == "linear" else "row-major"
        return ["matmul", f"m={layer.n}", f"n={layer.k}", f"k={layer.c}", f"b={order}"]
    fields = {name: value for name, value in asdict(layer).items() if name in _IMAGES | _WINDOW}
    return [
        layer.op,
        *(f"{name}={'x'.join(map(str, each)) if type(each) is tuple else each}" for name, each in fields.items()),
    ]


class _Settings:
    def __init__(self, operation: Operation, words: list[str]) -> None:
        defaults: dict[str, str | None] = _COMMON | (_IMAGES | _WINDOW if operation.rank else _PRODUCT)
        if "output_padding" in operation.options:
            defaults["output_padding"] = "0"
        if "size" in operation.options:
            del defaults["bias"], defaults["activation"]
        given = {name: value for name, _, value in (word.partition("=") for word in words)}
        for name in given.keys() - defaults.keys():
            raise ValueError(f"{operation.name} has no setting {name!r}: its settings are {', '.join(defaults)}")
        if missing := [name for name, value in (defaults | given).items() if value is None]:
            raise ValueError(f"{operation.name} needs {', '.join(f'{name}=' for name in missing)}")
        self.text: dict[str, Any] = defaults | given

    def sizes(self, name: str, count: int = 1) -> Ints:
        parts = self.text[name].split("x")
        if len(parts) not in (1, count) or not all(part.isdecimal() for part in parts):
            form = "a whole number" + f", or {count} of them joined by x" * (count > 1)
            raise ValueError(f"{name} must be {form}, not {self.text[name]!r}")
        return tuple(map(int, parts)) * (count // len(parts))

    def choice(self, name: str, choices: dict[str, Any]) -> Any:
        checks.one_of(name, self.text[name], list(choices))
        return choices[self.text[name]]


def _product(settings: _Settings, dtype: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    (m,), (n,), (k,) = map(settings.sizes, "mnk")
    order = settings.choice("b", {"row-major": (1, 0), "column-major": (0, 1)})
    return {"a": Tensor.dense("a", dtype, (m, k), (1, 0)), "b": Tensor.dense("b", dtype, (k, n), order)}, {"filters": n}


def _convolution(operation: Operation, settings: _Settings, dtype: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    rank, ((n,), (c,), (k,), (groups,)) = operation.rank, map(settings.sizes, ("n", "c", "k", "groups"))
    order = settings.choice("layout", {"channels-last": channels_last, "channels-first": row_major})(rank + 2)
    names = [name for name in ("stride", "padding", "dilation", "output_padding") if name in settings.text]
    options: dict[str, Any] = DEFAULTS | {name: settings.sizes(name, rank) for name in names}
    options |= {"groups": checks.integer("groups", groups, least=1), "filters": k}
    if c % groups or k % groups:
        raise ValueError(f"groups={groups} must divide c={c} and k={k}")
    outer, inner = (c, k) if "output_padding" in options else (k, c)
    shapes = {
        "input": (n, c, *settings.sizes("size", rank)),
        "weight": (outer, inner // groups, *settings.sizes("taps", rank)),
    }
    tensors = {name: Tensor.dense(name, dtype, shape, order) for name, shape in shapes.items()}
    if "size" in operation.options:
        forward = OPERATIONS[f"conv{rank}d"]
        shape = forward.describe(tensors, None, *(options[name] for name in forward.options), None)[1].shape
        tensors["grad_output"] = Tensor.dense("grad_output", dtype, shape, order)
        options["size"] = tensors.pop(operation.name.rpartition("_")[2]).shape
    return tensors, options


def parse(text: str) -> tuple[list[Problem], list[Tensor]]:
    """The pieces that kernels take, in order, and the arrays that they work on. The result's comes last."""
    name, *words = text.split() or [""]
    if layers := [layer for layer in suite.layers() if layer.name == name]:
        name, *words = *_words_of(layers[0]), *words
    if name not in OPERATIONS:
        raise ValueError(
            f"a problem starts with a layer of the suite or one of {', '.join(sorted(OPERATIONS))}, not {name!r}"
        )
    operation = OPERATIONS[name]
    settings = _Settings(operation, words)
    dtype = settings.choice("dtype", TYPES)
    tensors, options = _convolution(operation, settings, dtype) if operation.rank else _product(settings, dtype)
    if "bias" in settings.text and settings.choice("bias", {"no": False, "yes": True}):
        wide = dtype if dtype in checks.FLOATS else "int32" if dtype == "int8" else "float32"
        tensors["bias"] = Tensor.dense("bias", wide, (options["filters"],), (0,))
    values = ((DEFAULTS | options)[option] for option in operation.options)
    problem, result = operation.describe(tensors, settings.text.get("activation") or None, *values, None)
    if not result.size:
        raise ValueError(f"the output, of shape {result.shape}, is empty")
    return list(operation.pieces(problem)), [*tensors.values(), result]

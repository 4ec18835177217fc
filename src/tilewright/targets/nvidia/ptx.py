"""Makes one PTX instruction into an operation that prints as a small inline function."""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from string import Template
from typing import Any

from tilewright.lang import Number, Registers, Type, Value, bf16, boolean, f16, f32, i32, i64, u16, u32, u32x4
from tilewright.lang.tree import Operation, Spelling
from tilewright.lang.values import compute, operand, perform

_CONSTRAINTS = {u16: "h", f16: "h", bf16: "h", i32: "r", u32: "r", i64: "l", f32: "f"}


@dataclass(frozen=True)
class InOut:
    """An operand that is a whole array of registers, read and written."""

    type: Type
    length: int


def _declaration(name: str, kind: Type | InOut) -> str:
    if isinstance(kind, InOut):
        return f"{kind.type.name} (&{name})[{kind.length}]"
    return f"{kind.name} {name}" if kind in _CONSTRAINTS or kind == boolean else f"const {kind.name}& {name}"


def _input(name: str, type: Type) -> str:
    if type == boolean:
        return f'"r"(i32({name}))'
    return f'"{_CONSTRAINTS[type]}"({name})' if type in _CONSTRAINTS else f'"l"(&{name})'


def _results(type: Type | None) -> list[str]:
    if type == u32x4:
        return [f'"=r"(result.word[{index}])' for index in range(4)]
    return [f'"={_CONSTRAINTS[type]}"(result)'] if type else []


def _inline_function(name: str, text: str, operands: dict[str, Type | InOut], result: Type | None, pure: bool) -> str:
    outputs = _results(result)
    numbers = {"result": "{%0, %1, %2, %3}" if result == u32x4 else "%0"}
    for key, kind in operands.items():
        if isinstance(kind, InOut):
            numbers[key] = "{" + ", ".join(f"%{len(outputs) + index}" for index in range(kind.length)) + "}"
            outputs += [f'"+{_CONSTRAINTS[kind.type]}"({key}[{index}])' for index in range(kind.length)]
    inputs = {key: _input(key, kind) for key, kind in operands.items() if isinstance(kind, Type)}
    numbers |= {key: f"%{len(outputs) + index}" for index, key in enumerate(inputs)}

    lines = [f'"{piece}"' for piece in textwrap.wrap(Template(text).substitute(numbers), 104, drop_whitespace=False)]
    lines += textwrap.wrap(
        f": {', '.join(outputs)} : {', '.join(inputs.values())}" + ("" if pure else ' : "memory"'), 108
    )
    body = [("asm(" if pure else "asm volatile(") + "\n        ".join(lines) + ");"]
    if result:
        body = [f"{result.name} result;", *body, "return result;"]
    parameters = ", ".join(_declaration(*each) for each in operands.items())
    head = f"__device__ __forceinline__ {result.name if result else 'void'} {name}({parameters}) {{"
    return "\n    ".join([head, *body]) + "\n}"


class Instruction:
    """PTX text, in which `$name` stands for an operand and `$result` for the result, beside its meaning."""

    def __init__(
        self,
        name: str,
        text: str,
        meaning: Callable[..., Any],
        operands: dict[str, Type | InOut],
        result: Type | None = None,
        mnemonic: str | None = None,
        pure: bool = False,
    ) -> None:
        self._types = [kind.type if isinstance(kind, InOut) else kind for kind in operands.values()]
        call = f"{name}({', '.join(f'{{{index}}}' for index in range(len(operands)))})"
        spelling = Spelling(call, _inline_function(name, text, operands, result, pure))
        self.operation = Operation(mnemonic or text.split()[0].rstrip(";"), result, meaning, spelling, pure)

    def __call__(self, *arguments: Number | Registers) -> Any:
        operands = [operand(argument, type) for argument, type in zip(arguments, self._types, strict=True)]
        result: Value | None = None
        if self.operation.result:
            result = compute(self.operation, *operands)
        else:
            perform(self.operation, *operands)
        return result


def instruction(
    text: str, *, result: Type | None = None, mnemonic: str | None = None, pure: bool = False, **operands: Type
) -> Callable[[Callable[..., Any]], Instruction]:
    """Defines an instruction from the decorated meaning, whose name it takes."""
    return lambda meaning: Instruction(meaning.__name__, text, meaning, dict(operands), result, mnemonic, pure)

"""Prints a kernel as C-family source with no header.

Each statement prints as itself. The one liberty is for the reader: an unnamed pure value that is used once, with no
effect in between, is printed where it is used.
"""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator

import numpy as np

from tilewright.lang.tracer import TraceError
from tilewright.lang.tree import (
    Assign,
    Constant,
    Declare,
    Do,
    Kernel,
    Loop,
    Operand,
    Operation,
    Spelling,
    Statement,
    Symbol,
    When,
    c_name,
    operands_of,
    walk,
)
from tilewright.lang.types import SCALARS, STORAGE_ONLY, WORDS, Type, boolean, f32, i64, u32, u64

INDENT = "    "

# The words of C++ and of the dialects that someone might well give a value.
_RESERVED = {each.name for each in (*SCALARS, *WORDS, boolean)} | set(
    "and asm auto break case char class const continue default delete do double else false float for if int long "  # noqa: SIM905
    "max maximum min minimum new not operator or register return short signed sizeof static switch template this true "
    "unsigned void while xor".split()
)


class Unspellable(Exception):
    """A target has no form of an operation. The message says why."""


class Dialect(ABC):
    """How one vendor's compiler wants things said."""

    # The line that keeps the compiler from unrolling a loop.
    keep_loop = "#pragma unroll 1"
    # Whether a warp's lanes may leave a loop at different turns.
    loops_diverge = True

    @abstractmethod
    def prelude(self, kernel: Kernel) -> str: ...

    @abstractmethod
    def signature(self, kernel: Kernel, names: list[str]) -> str: ...

    @abstractmethod
    def spell(self, operation: Operation, operands: tuple[Type, ...]) -> Spelling: ...

    def condition(self, text: str) -> str:
        """What stands in an `if`'s brackets."""
        return text

    @staticmethod
    def parameters(kernel: Kernel, names: list[str]) -> str:
        return ",".join(
            f"\n        const {each.symbol.type} {name}" for each, name in zip(kernel.parameters, names, strict=True)
        )

    @staticmethod
    def access(operation: Operation, helper: str) -> Spelling:
        """A load or a store, as a call of the template that `helper` defines under the operation's name."""
        arguments = f"<{operation.result}>({{0}}, {{1}})" if operation.result else "({0}, {1}, {2})"
        return Spelling(operation.name + arguments, helper)


def _literal(constant: Constant) -> str:
    type, value = constant.type, constant.value
    if type == boolean:
        return "true" if value else "false"
    if type == f32:
        with np.errstate(over="ignore"):
            single = np.float32(value)
        return f"{single!s}f" if np.isfinite(single) else f"__builtin_bit_cast(f32, {single.view('u4'):#x}u)"
    if type in STORAGE_ONLY:
        return f"{type.name}({int(type.numpy(value).view(f'u{type.bytes}')):#x})"
    return (f"{value:#x}" if abs(value) >= 1 << 18 else str(value)) + {u32: "u", i64: "ll", u64: "ull"}.get(type, "")


def _count_uses(kernel: Kernel) -> Counter[Operand]:
    uses: Counter[Operand] = Counter()
    for statement in reversed(list(walk(kernel.body))):
        if not (isinstance(statement, Do) and statement.operation.pure and statement.result not in uses):
            uses.update(operands_of(statement))
        if isinstance(statement, Loop):
            # The bound and the step count twice, so that they are computed before the loop and not in each turn.
            uses.update((statement.stop, statement.step))
    return uses


class _Printer:
    def __init__(self, kernel: Kernel, dialect: Dialect) -> None:
        self.dialect = dialect
        self.uses = _count_uses(kernel)
        self.helpers: dict[str, None] = {}
        self.names: dict[Symbol, str] = {}
        self.taken = set(_RESERVED)
        self.temporaries = itertools.count()
        self.deferred: dict[Symbol, tuple[str, bool]] = {}

    def name(self, symbol: Symbol) -> str:
        if symbol not in self.names:
            stem = c_name(symbol.name or "") or f"t{next(self.temporaries)}"
            options = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
            self.names[symbol] = next(option for option in options if option not in self.taken)
            self.taken.add(self.names[symbol])
        return self.names[symbol]

    def text(self, operand: Operand, bracket: bool = False) -> str:
        if isinstance(operand, Constant):
            return _literal(operand)
        if operand in self.deferred:
            text, infix = self.deferred.pop(operand)
            return f"({text})" if infix and bracket else text
        return self.name(operand)

    def expression(self, statement: Do) -> tuple[str, bool]:
        operation, types = statement.operation, tuple(operand.type for operand in statement.operands)
        try:
            spelling = self.dialect.spell(operation, types)
        except Unspellable as refusal:
            raise TraceError(str(refusal), statement.site) from None
        self.helpers[spelling.helper] = None
        bracket = spelling.infix or spelling.text == "{0}"
        return spelling.text.format(*(self.text(each, bracket) for each in statement.operands)), spelling.infix

    def definition(self, symbol: Symbol, text: str) -> str:
        return f"const {symbol.type.name} {self.name(symbol)} = {text};"

    def block(self, body: list[Statement]) -> Iterator[str]:
        for statement in body:
            if isinstance(statement, Do) and statement.operation.pure:
                if statement.result is None:
                    continue
                if self.uses[statement.result] == 1 and statement.result.name is None:
                    self.deferred[statement.result] = self.expression(statement)
                elif self.uses[statement.result]:
                    yield self.definition(statement.result, self.expression(statement)[0])
                continue
            lines = self.effect(statement)
            first = next(lines)
            # Whatever this statement did not use must be computed before its effect.
            yield from [self.definition(symbol, text) for symbol, (text, _) in self.deferred.items()]
            self.deferred.clear()
            if isinstance(statement, Loop):
                yield self.dialect.keep_loop
            yield first
            yield from lines
        self.deferred.clear()

    def nested(self, body: list[Statement]) -> Iterator[str]:
        return (INDENT + line for line in self.block(body))

    def effect(self, statement: Statement) -> Iterator[str]:
        match statement:
            case Do(result=None):
                yield self.expression(statement)[0] + ";"
            case Do(result=Symbol() as result):
                yield self.definition(result, self.expression(statement)[0])
            case Declare(symbol=symbol, value=None):
                yield f"{symbol.type.name} {self.name(symbol)}[{symbol.length}];"
            case Declare(symbol=symbol, value=Symbol() | Constant() as value):
                yield f"{symbol.type.name} {self.name(symbol)} = {self.text(value)};"
            case Assign(symbol=symbol, value=value):
                yield f"{self.name(symbol)} = {self.text(value)};"
            case When():
                yield f"if ({self.dialect.condition(self.text(statement.condition))}) {{"
                yield from self.nested(statement.body)
                if statement.otherwise:
                    yield "} else {"
                    yield from self.nested(statement.otherwise)
                yield "}"
            case Loop(index=index):
                i = self.name(index)
                start, stop, step = (self.text(bound) for bound in (statement.start, statement.stop, statement.step))
                early = f" && !{self.text(statement.done)}" if statement.done and self.dialect.loops_diverge else ""
                yield f"for ({index.type.name} {i} = {start}; {i} < {stop}{early}; {i} += {step}) {{"
                yield from self.nested(statement.body)
                yield "}"


def print_kernel(kernel: Kernel, dialect: Dialect) -> str:
    printer = _Printer(kernel, dialect)
    signature = dialect.signature(kernel, [printer.name(parameter.symbol) for parameter in kernel.parameters])
    function = "\n".join([signature + " {", *printer.nested(kernel.body), "}"])
    types = "\n".join(
        [*(f"using {scalar.name} = {scalar.c_type};" for scalar in SCALARS), *(each.c_type for each in WORDS)]
    )
    return "\n\n".join(filter(None, [types, dialect.prelude(kernel), *printer.helpers, function])) + "\n"

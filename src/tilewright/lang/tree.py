"""The statement tree that tracing builds, the printer prints and the emulator runs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from tilewright.lang.types import Type

# The (file, line) pairs that made a statement, from the innermost call out to the kernel function.
Site = tuple[tuple[str, int], ...]


def c_name(name: str) -> str:
    return re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)


@dataclass(eq=False, slots=True)
class Symbol:
    """Something a thread holds: one value, or `length` registers."""

    type: Type
    name: str | None = None
    length: int | None = None


@dataclass(eq=False, slots=True)
class Constant:
    type: Type
    value: int | float


Operand = Symbol | Constant


@dataclass(frozen=True)
class Spelling:
    """An operation in C: a format string over its operands, and the definition of any function that it calls."""

    text: str
    helper: str = ""
    infix: bool = False


@dataclass(frozen=True, eq=False)
class Operation:
    """An operator or instruction. With no spelling of its own, each target's dialect gives one.

    `meaning(machine, *operands)` is what the emulator runs. A pure operation has no effect, so the printer may move it.
    """

    name: str
    result: Type | None
    meaning: Callable[..., Any]
    spelling: Spelling | None = None
    pure: bool = False


@dataclass(eq=False, slots=True)
class Do:
    result: Symbol | None
    operation: Operation
    operands: tuple[Operand, ...]
    site: Site


@dataclass(eq=False, slots=True)
class Declare:
    """Introduces a variable, or registers, which have no first value."""

    symbol: Symbol
    value: Operand | None
    site: Site


@dataclass(eq=False, slots=True)
class Assign:
    symbol: Symbol
    value: Operand
    site: Site


@dataclass(eq=False)
class When:
    condition: Operand
    body: list[Statement]
    otherwise: list[Statement]
    site: Site


@dataclass(eq=False)
class Loop:
    index: Symbol
    start: Operand
    stop: Operand
    step: Operand
    body: list[Statement]
    site: Site
    # A lane may leave the loop once this variable is true.
    done: Operand | None = None


Statement = Do | Declare | Assign | When | Loop


def operands_of(statement: Statement) -> tuple[Operand, ...]:
    match statement:
        case Do():
            return statement.operands
        case When():
            return (statement.condition,)
        case Loop():
            return statement.start, statement.stop, statement.step
        case _:
            return () if statement.value is None else (statement.value,)


def walk(body: list[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, When):
            yield from walk(statement.body + statement.otherwise)
        elif isinstance(statement, Loop):
            yield from walk(statement.body)


@dataclass(frozen=True)
class Parameter:
    """A kernel argument, with the pure function that gets its value from a problem."""

    symbol: Symbol
    value: Callable[[Any], Any]
    site: Site = ()


@dataclass(frozen=True)
class Pointer:
    """An argument that stands for the address of the named operand's first element, or for the number that it is."""

    operand: str
    offset_bytes: int = 0

    def at(self, address: int) -> int:
        return address + self.offset_bytes if self.offset_bytes else address


@dataclass(frozen=True)
class Items:
    """An argument that is an array of numbers and addresses, all of one type."""

    type: Type
    values: tuple[int | Pointer, ...]


@dataclass(frozen=True)
class Grid:
    blocks: Callable[[Any], int]
    threads: int
    cluster: int = 1
    blocks_per_sm: int = 1
    site: Site = ()


@dataclass(eq=False)
class Kernel:
    name: str
    grid: Grid
    parameters: list[Parameter]
    shared_bytes: int
    body: list[Statement] = field(repr=False)

    @cached_property
    def operations(self) -> frozenset[Operation]:
        return frozenset(statement.operation for statement in walk(self.body) if isinstance(statement, Do))

    @cached_property
    def constants(self) -> dict[Operand, Any]:
        """Each one's value as a NumPy scalar."""
        operands = (each for statement in walk(self.body) for each in operands_of(statement))
        return {each: each.type.numpy(each.value) for each in operands if isinstance(each, Constant)}

    def bind(self, problem: Any) -> Launch:
        return Launch(self, self.grid.blocks(problem), tuple(each.value(problem) for each in self.parameters))


@dataclass(frozen=True)
class Launch:
    """A kernel with everything but the operands' addresses.

    An argument is a number, `Items`, or a record with `operand`, `offset_bytes` and `at(address)`, such as a `Pointer`.
    """

    kernel: Kernel
    blocks: int
    arguments: tuple[Any, ...]

    def moved(self, offsets_bytes: Mapping[str, int]) -> Launch:
        """The same on slices, which start so far into the operands of these names."""

        def argument(each: Any) -> Any:
            offset_bytes = offsets_bytes.get(getattr(each, "operand", ""))
            return replace(each, offset_bytes=offset_bytes) if offset_bytes else each

        return replace(self, arguments=tuple(map(argument, self.arguments)))

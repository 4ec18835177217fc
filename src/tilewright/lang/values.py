"""Traced values and their arithmetic. Python numbers are compile-time; a `Value` is run-time."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NoReturn, TypeAlias

import numpy as np

from tilewright.lang.machine import Machine, RegisterFile
from tilewright.lang.tracer import TraceError, site, tracer
from tilewright.lang.tree import Assign, Constant, Declare, Do, Operand, Operation, Spelling, Symbol
from tilewright.lang.types import STORAGE_ONLY, WORDS, Type, boolean, converted, f32, i32

Int: TypeAlias = "Value | int"
Number: TypeAlias = "Value | int | float"

_INTEGER = int, np.integer
_REAL = *_INTEGER, float, np.floating, np.bool_


def operand(value: Number | Registers, type: Type) -> Operand:
    """A value or Python number as an operand of exactly this type: nothing traced converts silently."""
    if isinstance(value, Value | Registers):
        if value.symbol.type != type:
            advice = "compare it with a number" if type == boolean else f"convert it with .to({type})"
            raise TraceError(f"expected {type} but got {value.symbol.type}: {advice}")
        tracer().check_visible(value.symbol)
        return value.symbol
    if type.is_integer:
        limits = np.iinfo(type.numpy)
        if not isinstance(value, _INTEGER) or not limits.min <= value <= limits.max:
            raise TraceError(f"{value!r} is no {type}")
        # A Python bool would be printed by its name.
        return Constant(type, int(value))
    if not isinstance(value, _REAL) or type in WORDS:
        raise TraceError(f"{value!r} is no {type}")
    return Constant(type, value)


def check_type(type: Type) -> None:
    if not isinstance(type, Type):
        raise TraceError(f"{type!r} is none of the language's types, such as lang.f32")


def type_of(*values: Number) -> Type:
    """The type of the first traced value; among Python numbers alone, bool, i32 or f32."""
    for value in values:
        if isinstance(value, Value):
            return value.type
    if all(isinstance(value, bool) for value in values):
        return boolean
    return f32 if any(isinstance(value, float | np.floating) for value in values) else i32


def perform(operation: Operation, *operands: Operand) -> None:
    tracer().add(Do(None, operation, operands, site()))


def compute(operation: Operation, *operands: Operand) -> Value:
    assert operation.result is not None
    result = tracer().define(Symbol(operation.result))
    tracer().add(Do(result, operation, operands, site()))
    return Value(result)


def _on_naturals(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """C rounds a quotient towards zero and Python rounds it down, so division is defined only where they agree."""

    def meaning(machine: Machine, dividend: Any, divisor: Any) -> Any:
        if (((dividend < 0) | (divisor <= 0)) & machine.active).any():
            machine.fault("illegal", "// and % need a dividend of at least 0 and a divisor of at least 1")
        return function(dividend, divisor)

    return meaning


def _within_width(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """C leaves any other shift undefined, and chips differ in what they make of it."""

    def meaning(machine: Machine, value: Any, count: Any) -> Any:
        outside = (count < 0) | (count >= 8 * value.itemsize)
        if (outside.ndim or outside) and (outside & machine.active).any():
            machine.fault("illegal", f"<< and >> need a count from 0 to {8 * value.itemsize - 1}")
        return function(value, count)

    return meaning


_DIVISIONS = {"/": operator.floordiv, "%": operator.mod}
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_COMPARISONS |= {"==": operator.eq, "!=": operator.ne}
_BITWISE = {"&": operator.and_, "|": operator.or_, "^": operator.xor, "<<": operator.lshift, ">>": operator.rshift}
_FUNCTIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul} | _COMPARISONS | _BITWISE
_RIGHT_IDENTITY = {"+": 0, "-": 0, "*": 1, "/": 1, "|": 0, "^": 0, "<<": 0, ">>": 0}
_LEFT_IDENTITY = {"+": 0, "*": 1, "|": 0, "^": 0}


def check_arithmetic(type: Type) -> None:
    if type in STORAGE_ONLY:
        raise TraceError(f"{type} only holds values: convert it with .to(f32) for arithmetic")


@cache
def _operator(sign: str, type: Type) -> Operation:
    check_arithmetic(type)
    if type == boolean and sign not in ("&", "|", "^", "==", "!="):
        raise TraceError("conditions only join by & | ^ and ~: convert one with .to(i32) for arithmetic")
    if type == f32 and (sign in _DIVISIONS or sign in _BITWISE):
        raise TraceError("//, % and the bitwise operators need integers, not f32")
    meaning = _on_naturals(_DIVISIONS[sign]) if sign in _DIVISIONS else lambda _, a, b: _FUNCTIONS[sign](a, b)
    meaning = _within_width(_FUNCTIONS[sign]) if sign in ("<<", ">>") else meaning
    result = boolean if sign in _COMPARISONS else type
    return Operation(sign, result, meaning, Spelling(f"{{0}} {sign} {{1}}", infix=True), pure=True)


def _binary(sign: str, left: Number, right: Number) -> Value:
    type = type_of(left, right)
    if type.is_integer:
        for kept, other, identities in ((left, right, _RIGHT_IDENTITY), (right, left, _LEFT_IDENTITY)):
            if isinstance(kept, Value) and isinstance(other, int) and identities.get(sign) == other:
                return kept.frozen()
    return compute(_operator(sign, type), operand(left, type), operand(right, type))


_TRUE_DIVIDE = Operation("/", f32, lambda _, left, right: left / right, Spelling("{0} / {1}", infix=True), pure=True)


def _true_divide(dividend: Number, divisor: Number) -> Value:
    """As IEEE has it."""
    if (type := type_of(dividend, divisor)) != f32:
        raise TraceError(f"/ divides f32, not {type}: convert with .to(f32), or divide integers with //")
    return compute(_TRUE_DIVIDE, operand(dividend, f32), operand(divisor, f32))


def _forward(sign: str) -> Callable[[Value, Number], Value]:
    return lambda self, other: _binary(sign, self, other)


def _reflected(sign: str) -> Callable[[Value, Number], Value]:
    return lambda self, other: _binary(sign, other, self)


@cache
def _convert(source: Type, result: Type) -> Operation:
    cast = Spelling(f"{result.name}({{0}})") if {source, result}.isdisjoint(STORAGE_ONLY) else None
    return Operation("convert", result, lambda _, value: converted(value, result), cast, pure=True)


@cache
def _copy(type: Type) -> Operation:
    return Operation("copy", type, lambda _, value: value, Spelling("{0}"), pure=True)


_NOT = Operation("!", boolean, lambda _, value: ~value, Spelling("!({0})"), pure=True)


class Value:
    """One number in each thread."""

    # NumPy's scalars then leave arithmetic to this class, and its functions refuse it.
    __array_ufunc__ = None

    def __init__(self, symbol: Symbol) -> None:
        self.symbol = symbol

    @property
    def type(self) -> Type:
        return self.symbol.type

    def named(self, name: str) -> Value:
        """Gives the value a line of its own, under this name, in the printed source."""
        value = self.frozen()
        value.symbol.name = value.symbol.name or name
        return value

    def frozen(self) -> Value:
        """The value as it is now, whatever is assigned later."""
        return self

    def to(self, type: Type) -> Value:
        check_type(type)
        if type == self.type:
            return self.frozen()
        if type in WORDS or self.type in WORDS:
            raise TraceError(f"{self.type} cannot be converted to {type}: a vector of bytes is only loaded and stored")
        if type == boolean:
            return (self.to(f32) if self.type in STORAGE_ONLY else self) != 0
        if f32 not in (type, self.type) and not {type, self.type}.isdisjoint(STORAGE_ONLY):
            return self.to(f32).to(type)
        return compute(_convert(self.type, type), operand(self, self.type))

    __add__, __radd__ = _forward("+"), _reflected("+")
    __sub__, __rsub__ = _forward("-"), _reflected("-")
    __mul__, __rmul__ = _forward("*"), _reflected("*")
    __floordiv__, __rfloordiv__ = _forward("/"), _reflected("/")
    __mod__, __rmod__ = _forward("%"), _reflected("%")
    __and__, __rand__ = _forward("&"), _reflected("&")
    __or__, __ror__ = _forward("|"), _reflected("|")
    __xor__, __rxor__ = _forward("^"), _reflected("^")
    __lshift__, __rlshift__ = _forward("<<"), _reflected("<<")
    __rshift__, __rrshift__ = _forward(">>"), _reflected(">>")
    __lt__, __le__, __gt__, __ge__ = _forward("<"), _forward("<="), _forward(">"), _forward(">=")

    def __eq__(self, other: Number) -> Value:  # type: ignore[override]
        return _binary("==", self, other)

    def __ne__(self, other: Number) -> Value:  # type: ignore[override]
        return _binary("!=", self, other)

    def __truediv__(self, other: Number) -> Value:
        return _true_divide(self, other)

    def __rtruediv__(self, other: Number) -> Value:
        return _true_divide(other, self)

    def __neg__(self) -> Value:
        return self * -1

    def __invert__(self) -> Value:
        return compute(_NOT, operand(self, boolean))

    def __repr__(self) -> str:
        return f"<a traced {self.type}>"

    def __float__(self) -> NoReturn:
        raise TraceError("a traced value is not known until the kernel runs: use lang's functions, not those of math")

    def __bool__(self) -> NoReturn:
        raise TraceError("a traced value is not known until the kernel runs: use when() or select(), not if, and, or")

    def __index__(self) -> NoReturn:
        raise TraceError("a traced value is not known until the kernel runs: use loop(), not range() or an index")


def constant(value: Number, type: Type) -> Value:
    check_type(type)
    return compute(_copy(type), operand(value, type))


def _in_place(operator: Callable[[Any, Any], Value]) -> Callable[[Variable, Number], Variable]:
    def assign(self: Variable, other: Number) -> Variable:
        self.set(operator(self, other))
        return self

    return assign


class Variable(Value):
    """A value that can be assigned, and so carried around a loop or out of a branch. `+=` and its kin assign it too."""

    __iadd__, __isub__, __imul__ = map(_in_place, (operator.add, operator.sub, operator.mul))
    __itruediv__, __ifloordiv__, __imod__ = map(_in_place, (operator.truediv, operator.floordiv, operator.mod))
    __iand__, __ior__, __ixor__ = map(_in_place, (operator.and_, operator.or_, operator.xor))
    __ilshift__, __irshift__ = map(_in_place, (operator.lshift, operator.rshift))

    def __init__(self, name: str, value: Number, type: Type | None = None) -> None:
        check_type(type := type or type_of(value))
        if not isinstance(name, str):
            raise TraceError(f"a Variable takes its name first, and then its value, not {name!r}")
        first = operand(value, type)
        super().__init__(tracer().define(Symbol(type, name)))
        tracer().add(Declare(self.symbol, first, site()))

    def frozen(self) -> Value:
        return constant(self, self.type)

    def set(self, value: Number) -> None:
        tracer().check_visible(self.symbol)
        tracer().add(Assign(self.symbol, operand(value, self.type), site()))


@cache
def _get(type: Type) -> Operation:
    def meaning(machine: Machine, registers: RegisterFile, index: int) -> Any:
        return machine.own(registers)[index].copy()

    return Operation("copy", type, meaning, Spelling("{0}[{1}]"), pure=True)


def _put(machine: Machine, registers: RegisterFile, index: int, value: Any) -> None:
    np.copyto(machine.own(registers)[index], value, where=machine.active)


_PUT = Operation("copy", None, _put, Spelling("{0}[{1}] = {2}"))


class Registers:
    """An array in each thread. Indices are Python numbers, or the compiler would move the array to memory."""

    def __init__(self, name: str, type: Type, length: int) -> None:
        self.type, self.length = type, length
        self.symbol = tracer().define(Symbol(type, name, length))
        tracer().add(Declare(self.symbol, None, site()))

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Value]:
        return (self[index] for index in range(self.length))

    def __getitem__(self, index: Int) -> Value:
        return compute(_get(self.type), *self._element(index))

    def __setitem__(self, index: Int, value: Number) -> None:
        perform(_PUT, *self._element(index), operand(value, self.type))

    def _element(self, index: Int) -> tuple[Operand, Operand]:
        return operand(self, self.type), Constant(i32, range(self.length)[index])


class LocalArray(Registers):
    """An array in each thread's local memory. An index may be a run-time value that is the same in every lane."""

    def _element(self, index: Int) -> tuple[Operand, Operand]:
        return operand(self, self.type), operand(index, i32)

"""Division by a run-time constant, as a multiplication and a shift (Granlund and Montgomery, 1994)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.lang import Type, Value, i32, multiply_high, parameter, select, u32, u64


def magic_numbers(divisor: int, bits: int = 32) -> tuple[int, int]:
    """The multiplier, less 2^bits, and the shift. They are exact for every dividend below 2^(bits - 1)."""
    shift = (divisor - 1).bit_length()
    return (((1 << shift) - divisor) << bits) // divisor + 1, shift


@dataclass(frozen=True)
class Divisor:
    value: Value
    multiplier: Value
    shift: Value

    @classmethod
    def declare(cls, name: str, value: Callable[[Any], int], type: Type = i32) -> Divisor:
        unsigned, bits = u32 if type == i32 else u64, 8 * type.bytes
        return cls(
            parameter(name, value, type),
            parameter(f"{name}_multiplier", lambda problem: magic_numbers(value(problem), bits)[0], unsigned),
            parameter(f"{name}_shift", lambda problem: magic_numbers(value(problem), bits)[1], unsigned),
        )

    def unless(self, condition: Value, other: Divisor) -> Divisor:
        return Divisor(
            select(condition, other.value, self.value),
            select(condition, other.multiplier, self.multiplier),
            select(condition, other.shift, self.shift),
        )

    def quotient(self, dividend: Value) -> Value:
        unsigned = dividend.to(self.multiplier.type)
        return (multiply_high(unsigned, self.multiplier) + unsigned >> self.shift).to(self.value.type)

    def divmod(self, dividend: Value) -> tuple[Value, Value]:
        quotient = self.quotient(dividend)
        return quotient, dividend - quotient * self.value


def unravel(index: Value, sizes: Sequence[Divisor]) -> list[Value]:
    """The digits of a flat index, fastest first. A last digit, past the sizes, holds what remains."""
    digits = []
    for size in sizes:
        index, digit = size.divmod(index)
        digits.append(digit)
    return [*digits, index]

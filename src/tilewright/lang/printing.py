"""Printing from a kernel: to Python's output in the emulator, and by printf on NVIDIA."""

from __future__ import annotations

from typing import Any

from tilewright.lang.machine import Machine
from tilewright.lang.primitives import block_index, thread_index
from tilewright.lang.tracer import TraceError, tracer
from tilewright.lang.tree import Operation, Spelling
from tilewright.lang.types import boolean, f32, i64
from tilewright.lang.values import Number, Value, constant, operand, perform, type_of


def _widened(value: Number) -> Value:
    traced = value if isinstance(value, Value) else constant(value, type_of(value))
    return traced.to(i64 if traced.type.is_integer or traced.type == boolean else f32)


def _c_string(text: str) -> str:
    """With an octal escape for each byte that C, or a spelling's format, might take for more than text."""
    plain = (
        chr(byte) if byte < 128 and (chr(byte).isalnum() or chr(byte) in " %,:") else byte for byte in text.encode()
    )
    return '"' + "".join(each if isinstance(each, str) else f"\\{each:03o}" for each in plain) + '"'


def device_print(prefix: str, *values: Number) -> None:
    """Each active thread prints one line: its block, its index, the prefix and the values."""
    if not isinstance(prefix, str):
        raise TraceError(f"device_print takes a text first, and then the values, not {prefix!r}")
    if (chip := tracer().chip).vendor != "nvidia":
        raise TraceError(f"device_print needs an NVIDIA chip, or the emulator of one, and not {chip.target}")
    numbers = [_widened(each) for each in (block_index(), thread_index(), *values)]
    fields = "".join(" %lld" if each.type == i64 else " %g" for each in numbers[2:])
    line = f"block %lld, thread %lld: {prefix.replace('%', '%%')}"

    def meaning(machine: Machine, *operands: Any) -> None:
        for own in machine.each_lane(*operands):
            print(f"block {own[0]}, thread {own[1]}: {prefix}" + fields.replace("ll", "") % own[2:])

    arguments = "".join(f", {{{index}}}" for index in range(len(numbers)))
    spelling = Spelling(f"printf({_c_string(line + fields + chr(10))}{arguments})")
    perform(Operation("print", None, meaning, spelling), *(operand(each, each.type) for each in numbers))

"""What a kernel declares as it is traced: its arguments, its shared memory and the size of its launch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

from tilewright.lang.on_host import OnHost
from tilewright.lang.primitives import shared_base
from tilewright.lang.tracer import TraceError, site, tracer
from tilewright.lang.tree import Grid, Parameter, Pointer, Symbol
from tilewright.lang.types import Type, i32, i64
from tilewright.lang.values import Int, Value, constant, type_of

# In one block, on every chip.
MOST_THREADS = 1024


class constexpr:
    """Annotates a parameter of a `jit` function whose value is a Python object, and is compiled in."""


def parameter(name: str, value: Callable[[Any], Any], type: Type = i32) -> Value:
    """A run-time argument. The host computes it as `value(problem)`."""
    if not isinstance(name, str) or not callable(value):
        raise TraceError(f"a parameter takes a name and a function of the arrays, not {name!r} and {value!r}")
    symbol, subject = Symbol(type, name), tracer().subject
    tracer().add_parameter(Parameter(symbol, lambda problem: value(subject(problem)), site()))
    return Value(symbol)


@contextmanager
def about(subject: Callable[[Any], Any]) -> Iterator[None]:
    """Arguments that are declared inside this are functions of `subject(problem)`, and not of the problem."""
    recorder = tracer()
    outer, recorder.subject = recorder.subject, subject
    yield
    recorder.subject = outer


def pointer(name: str, operand: Callable[[Any], str] | None = None) -> Value:
    """The address of an operand's first element. The operand is called `name`, or else `operand(problem)`."""
    return parameter(name, lambda problem: Pointer(operand(problem) if operand else name), i64)


def number(name: str, type: Type) -> Value:
    """The operand of this name, which each call passes by value."""
    return parameter(name, lambda problem: Pointer(name), type)


def shared(name: str, size_bytes: int, alignment_bytes: int = 16) -> Value:
    """The address of a new piece of the block's shared memory."""
    offset = -(-tracer().shared_bytes // alignment_bytes) * alignment_bytes
    tracer().shared_bytes = offset + size_bytes
    return (shared_base() + offset).named(name)


def grid(blocks: Callable[[Any], int] | Int, threads: int, cluster: int = 1, blocks_per_sm: int = 1) -> None:
    """Sets the launch: so many `blocks` of `threads` threads, in clusters of `cluster` blocks.

    The count of blocks is a function of the problem, or else a number that the kernel's arguments alone decide.
    The compiler keeps to the registers with which `blocks_per_sm` blocks fit on a multiprocessor.
    """
    if not isinstance(threads, Integral) or not 0 < threads <= MOST_THREADS:
        raise TraceError(f"a block's threads must be a Python number from 1 to {MOST_THREADS}, not {threads!r}")
    if not callable(blocks):
        if not (type := type_of(blocks)).is_integer:
            raise TraceError(f"blocks are counted in integers, not in {type}")
        blocks = OnHost(constant(blocks, type))
    tracer().grid = Grid(blocks, threads, cluster, blocks_per_sm, site())

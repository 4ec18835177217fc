"""Runs a kernel function once, and records the statements that it makes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tilewright.lang.tree import Grid, Kernel, Operand, Parameter, Site, Statement, Symbol, c_name

_current: ContextVar[Tracer] = ContextVar("tracer")

# A fault is reported at the line that used an instruction, not at the lines that define it.
_PLUMBING = ("tilewright.lang", "tilewright.targets", "contextlib")


class TraceError(TypeError):
    """The kernel function does something that cannot become a kernel."""


class Tracer:
    def __init__(self) -> None:
        self.blocks: list[list[Statement]] = [[]]
        self.parameters: list[Parameter] = []
        self.shared_bytes = 0
        self.grid: Grid | None = None
        self.subject: Callable[[Any], Any] = lambda problem: problem
        self.sites: dict[Site, Site] = {}
        self._homes: dict[Symbol, list[Statement]] = {}

    def add(self, statement: Statement) -> None:
        self.blocks[-1].append(statement)

    def define(self, symbol: Symbol) -> Symbol:
        self._homes[symbol] = self.blocks[-1]
        return symbol

    def add_parameter(self, parameter: Parameter) -> None:
        self._homes[parameter.symbol] = self.blocks[0]
        self.parameters.append(parameter)

    def check_visible(self, operand: Operand) -> None:
        if isinstance(operand, Symbol) and not any(self._homes.get(operand) is block for block in self.blocks):
            raise TraceError("a value is used outside the loop or branch that made it: keep it in a Variable")

    @contextmanager
    def inside(self, body: list[Statement]) -> Iterator[None]:
        self.blocks.append(body)
        yield
        if self.blocks.pop() is not body:
            raise TraceError(_LEFT_EARLY)


_LEFT_EARLY = "a run-time loop was left with break or return, which only Python's own loops allow"


def tracer() -> Tracer:
    try:
        return _current.get()
    except LookupError:
        raise TraceError("kernel statements can only be made while a kernel is traced") from None


def site() -> Site:
    lines = []
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not trace.__code__:
        if not frame.f_globals.get("__name__", "").startswith(_PLUMBING):
            lines.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    # Unrolled statements share their site, which would otherwise be most of a kernel's memory.
    return tracer().sites.setdefault(found := tuple(lines), found)


def trace(function: Callable[..., None], *arguments: Any, **keywords: Any) -> Kernel:
    recorder = Tracer()
    token = _current.set(recorder)
    try:
        function(*arguments, **keywords)
    finally:
        _current.reset(token)
    if len(recorder.blocks) != 1:
        raise TraceError(_LEFT_EARLY)
    # A partial function has no name of its own.
    name = getattr(function, "func", function).__name__
    if recorder.grid is None:
        raise TraceError(f"{name} never calls grid(), so its launch has no size")
    return Kernel(c_name(f"tw_{name}"), recorder.grid, recorder.parameters, recorder.shared_bytes, recorder.blocks[0])

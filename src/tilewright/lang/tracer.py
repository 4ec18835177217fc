"""Runs a kernel function once, and records the statements that it makes."""

from __future__ import annotations

import inspect
import linecache
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn, Protocol

from tilewright.lang.tree import Grid, Kernel, Operand, Parameter, Site, Statement, Symbol, c_name

_current: ContextVar[Tracer] = ContextVar("tracer")

# A fault is reported at the line that used an instruction, not at the lines that define it.
_PLUMBING = ("tilewright.lang", "tilewright.targets", "contextlib")
_PACKAGE = f"{Path(__file__).parent.parent}{os.sep}"


class TraceError(TypeError):
    """The kernel function does something that cannot become a kernel. The message ends with the user's line."""

    def __init__(self, message: str, where: Site | None = None) -> None:
        where = (site() if _current.get(None) else ()) if where is None else where
        for file, line in [each for each in where if not each[0].startswith(_PACKAGE)][:1]:
            message += f'\n  File "{file}", line {line}: {linecache.getline(file, line).strip()}'
        super().__init__(message)


class Target(Protocol):
    """What the language itself needs to know of a chip."""

    @property
    def target(self) -> str: ...

    @property
    def vendor(self) -> str: ...

    @property
    def lanes(self) -> int: ...


class Tracer:
    """The state of one kernel's tracing. `blocks` has the bodies that are open, the kernel's own first."""

    def __init__(self, chip: Target | None) -> None:
        self._chip = chip
        self.blocks: list[list[Statement]] = [[]]
        self.parameters: list[Parameter] = []
        self.shared_bytes = 0
        self.grid: Grid | None = None
        self.subject: Callable[[Any], Any] = lambda problem: problem
        self.sites: dict[Site, Site] = {}
        # The branches that `when` has made, until a `with` enters them.
        self.unentered: list[Statement] = []
        self._openings: list[Site] = []
        self._homes: dict[Symbol, list[Statement]] = {}

    @property
    def chip(self) -> Target:
        if self._chip is None:
            raise TraceError("this needs to know the chip, but the kernel function is given none")
        return self._chip

    @property
    def is_at_top_level(self) -> bool:
        return len(self.blocks) == 1

    def add(self, statement: Statement) -> None:
        self.blocks[-1].append(statement)

    def define(self, symbol: Symbol) -> Symbol:
        self._homes[symbol] = self.blocks[-1]
        return symbol

    def add_parameter(self, parameter: Parameter) -> None:
        self._homes[parameter.symbol] = self.blocks[0]
        self.parameters.append(parameter)

    def is_visible(self, symbol: Symbol) -> bool:
        return any(self._homes.get(symbol) is block for block in self.blocks)

    def check_visible(self, operand: Operand) -> None:
        if isinstance(operand, Symbol) and not self.is_visible(operand):
            raise TraceError("a value is used outside the loop or branch that made it: keep it in a Variable")

    @contextmanager
    def inside(self, body: list[Statement], where: Site) -> Iterator[None]:
        self.blocks.append(body)
        self._openings.append(where)
        yield
        if self.blocks[-1] is not body:
            self.refuse_open_loop()
        del self.blocks[-1], self._openings[-1]

    def refuse_open_loop(self) -> NoReturn:
        left = "a run-time loop was left with break or return, which only Python's own loops allow"
        raise TraceError(left, self._openings[-1])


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


def users_frames() -> Iterator[FrameType]:
    """The calls under way in the kernel function, the innermost first, but for those of this library."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not trace.__code__:
        if not frame.f_globals.get("__name__", "").startswith(("tilewright.", "contextlib")):
            yield frame
        frame = frame.f_back


def trace(function: Callable[..., None], *arguments: Any, **keywords: Any) -> Kernel:
    """The kernel that a function makes. Among its arguments is the chip that it is for, if it needs to know that."""
    recorder = Tracer(next((each for each in arguments if hasattr(each, "vendor")), None))
    token = _current.set(recorder)
    try:
        function(*arguments, **keywords)
    finally:
        _current.reset(token)
    if not recorder.is_at_top_level:
        recorder.refuse_open_loop()
    for branch in recorder.unentered:
        raise TraceError("when() does nothing by itself: write `with lang.when(condition):`", branch.site)
    # A partial function has no name of its own.
    name = getattr(function, "func", function).__name__
    if recorder.grid is None:
        raise TraceError(f"{name} never calls grid(), so its launch has no size")
    return Kernel(c_name(f"tw_{name}"), recorder.grid, recorder.parameters, recorder.shared_bytes, recorder.blocks[0])

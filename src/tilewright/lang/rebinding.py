"""Refuses Python's own assignments where they would be lost.

The body of a run-time loop or branch is traced once, whatever the chip later does. A name that it rebinds therefore
reaches no next turn, and has its new value even where the branch is not taken. That is harmless if the name is assigned
again before it is read, which the function's bytecode shows.
"""

from __future__ import annotations

import dis
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from tilewright.lang.tracer import TraceError, tracer, users_frames
from tilewright.lang.tree import Do, Site, Statement, walk
from tilewright.lang.values import Value

# How far into lists, dicts and objects a change is looked for.
DEPTH, MOST_ITEMS = 3, 1024

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_NEVER_GOES_ON = re.compile("JUMP_(FORWARD|BACKWARD)|RETURN_(VALUE|CONST)|RAISE|RERAISE")

# From Python 3.13 on, one instruction may make two of these. Saving a name around a comprehension is no use of it.
_ACCESS = re.compile("(LOAD|STORE|DELETE)_(?:FAST|DEREF|CLOSURE)(?!_AND_CLEAR)")


@lru_cache(maxsize=256)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def _index_at(code: CodeType, offset: int) -> int:
    return max(index for index, each in enumerate(_instructions(code)) if each.offset <= offset)


def _access(instruction: dis.Instruction, name: str) -> str | None:
    """What an instruction first does to a name: "LOAD", "STORE" or "DELETE"."""
    names = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
    accesses = zip(_ACCESS.findall(instruction.opname), names, strict=False)
    return next((access for access, each in accesses if each == name), None)


def _may_be_read(frame: FrameType, name: str) -> bool:
    """Whether some path from where a frame stands reads a name before it assigns it."""
    code, here = frame.f_code, _index_at(frame.f_code, frame.f_lasti)
    waiting, seen = [here], {here}
    while waiting:
        instruction = _instructions(code)[index := waiting.pop()]
        if access := _access(instruction, name):
            if access == "LOAD":
                return True
            continue
        following = set() if _NEVER_GOES_ON.match(instruction.opname) else {index + 1}
        following |= {_index_at(code, instruction.argval)} if instruction.opcode in _JUMPS else set()
        waiting += following - seen
        seen |= following
    return False


def _parts(path: str, value: Any, depth: int = DEPTH) -> Iterator[tuple[str, Any]]:
    """A value, and those that it holds, each after the expression that gives it."""
    yield path, value
    is_ours = type(value).__module__.startswith("tilewright.")
    if isinstance(value, list | tuple | dict):
        items = (value.items() if isinstance(value, dict) else enumerate(value)) if len(value) <= MOST_ITEMS else ()
        held = [(f"{path}[{key!r}]", each) for key, each in items]
    elif is_ours or callable(value) or isinstance(value, ModuleType):
        held = []
    else:
        held = [(f"{path}.{name}", each) for name, each in getattr(value, "__dict__", {}).items()]
    for each in held if depth else ():
        yield from _parts(*each, depth - 1)


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, int | float | str | tuple) and _equal(old, new))


def _equal(old: Any, new: Any) -> bool:
    return len(old) == len(new) and all(map(_is_same, old, new)) if isinstance(old, tuple) else bool(old == new)


def _is_spent(item: Any) -> bool:
    """Whether a container's item is only room for scratch."""
    return item is None or (isinstance(item, Value) and not tracer().is_visible(item.symbol))


class _Watch:
    """One frame's names as they were when a body began."""

    def __init__(self, frame: FrameType) -> None:
        self._frame, self._start = frame, _index_at(frame.f_code, frame.f_lasti)
        self._line = frame.f_code.co_filename, frame.f_lineno
        self._before = {name: dict(_parts(name, value)) for name, value in frame.f_locals.items()}
        # A function that exists already may read these names at any time.
        functions = (each for each in frame.f_locals.values() if isinstance(each, FunctionType))
        self._captured = {name for each in functions for name in each.__code__.co_freevars}

    def _assignment(self, name: str, path: str, new: Any, body: list[Statement]) -> Site:
        """The line that assigns the name, or else the one that made its value, or else the body's first."""
        code = self._frame.f_code
        for each in _instructions(code)[self._start :] if path == name and name not in self._captured else ():
            if _access(each, name) == "STORE" and each.positions and each.positions.lineno:
                return ((code.co_filename, each.positions.lineno),)
        symbol = new.symbol if isinstance(new, Value) else object()
        return next((each.site for each in walk(body) if isinstance(each, Do) and each.result is symbol), (self._line,))

    def check(self, construct: str, body: list[Statement]) -> None:
        now = self._frame.f_locals
        for name in (each for each in self._before if each in now):
            before = self._before[name]
            for path, new in _parts(name, now[name]):
                if _is_same(old := before.get(path, new), new) or (path != name and _is_spent(old)):
                    continue
                if name in self._captured or _may_be_read(self._frame, name):
                    raise TraceError(
                        f"{path} is assigned in a run-time {construct}, whose body Python runs only once: "
                        "keep it in a Variable, and change that with += or set()",
                        self._assignment(name, path, new, body),
                    )
                break


@contextmanager
def refusing_lost_assignments(construct: str, body: list[Statement]) -> Iterator[None]:
    watches = [_Watch(frame) for frame in users_frames()]
    yield
    for watch in watches:
        watch.check(construct, body)

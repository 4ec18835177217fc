"""Run-time control flow. Python's own `if` and `for` run while tracing, and so select and unroll."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from tilewright.lang.rebinding import refusing_lost_assignments
from tilewright.lang.tracer import TraceError, site, tracer
from tilewright.lang.tree import Loop, Site, Statement, Symbol, When
from tilewright.lang.types import STORAGE_ONLY, boolean
from tilewright.lang.values import Int, Value, Variable, operand, type_of


@contextmanager
def _inside(construct: str, body: list[Statement], where: Site) -> Iterator[None]:
    with refusing_lost_assignments(construct, body), tracer().inside(body, where):
        yield


def when(condition: Value | bool) -> AbstractContextManager[None]:
    branch = When(operand(condition, boolean), [], [], site())
    tracer().unentered.append(branch)
    return _taken(branch)


@contextmanager
def _taken(branch: When) -> Iterator[None]:
    tracer().unentered.remove(branch)
    tracer().add(branch)
    with _inside("branch", branch.body, branch.site):
        yield


@contextmanager
def otherwise() -> Iterator[None]:
    block = tracer().blocks[-1]
    if not block or not isinstance(branch := block[-1], When) or branch.otherwise:
        raise TraceError("otherwise() must come straight after a when()")
    with _inside("branch", branch.otherwise, branch.site):
        yield


def loop(start: Int, stop: Int, step: Int = 1, name: str = "i", done: Variable | None = None) -> Iterator[Value]:
    """Like `range` with a positive step. The body is traced once.

    A lane whose `done` is true skips the remaining turns, except on a chip whose lanes must all loop equally often.
    """
    if isinstance(step, int) and step < 1:
        raise TraceError(f"a loop's step must be positive, not {step}")
    if not (type := type_of(start, stop, step)).is_integer or type in STORAGE_ONLY:
        raise TraceError(f"a loop counts in integers, not in {type}")
    bounds = [operand(bound.frozen() if isinstance(bound, Value) else bound, type) for bound in (start, stop, step)]
    statement = Loop(Symbol(type, name), bounds[0], bounds[1], bounds[2], [], site())
    statement.done = None if done is None else operand(done, boolean)
    recorder = tracer()
    recorder.add(statement)
    with _inside("loop", statement.body, statement.site):
        yield Value(recorder.define(statement.index))

"""Problems that take one line: our short form, and the command lines of other tools."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

from tilewright.cli.problems import cutlass, miopen, settings
from tilewright.cli.problems.settings import Given

_PROGRAMS = {"MIOpenDriver": miopen.problems, "cutlass_profiler": cutlass.problems}
_CALL = re.compile(rf"\b({'|'.join(_PROGRAMS)})(?:\.exe)?(?:\s+|$)")

# Other lines of a log may name the programs too, as do MIOpenDriver's commands for pooling and norms.
_PROBLEM = re.compile(r"\bMIOpenDriver(\.exe)?\s+conv|\bcutlass_profiler(\.exe)?\s+--(?!help|version)")
_SHELL_SYNTAX = re.compile(r"[#|&;]|[12]?>")
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


def is_command(line: str) -> bool:
    return bool(_CALL.search(line))


def has_problem(line: str) -> bool:
    first, second, *_ = *line.split(maxsplit=2), "", ""
    return bool(_PROBLEM.search(line) or (settings.kind_named(first) and "=" in second))


def _words(text: str) -> list[str]:
    """Not by a shell's rules, since MIOpen logs flags such as -# and -$ bare."""
    words = itertools.takewhile(lambda word: not _SHELL_SYNTAX.match(word), _COLOURS.sub("", text).split())
    return [re.sub("[\"']|;$", "", word) for word in words if word != "\\"]


def problems(line: str) -> Iterator[Given]:
    if call := _CALL.search(line):
        yield from _PROGRAMS[call[1]](_words(line[call.end() :]))
    else:
        op, *words = _words(line)
        yield settings.from_words([f"op={op}", *words])

"""Problems that take one line: our short form, and the command lines of other tools."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

from tilewright.cli.problems import cutlass, miopen, settings
from tilewright.cli.problems.settings import Given

_CALL = re.compile(r"\b(MIOpenDriver|cutlass_profiler)(?:\.exe)?(?:\s+|$)")

# Other lines of a log may name the programs too, as do MIOpenDriver's commands for pooling and norms.
_PROBLEM = re.compile(
    r"\bMIOpenDriver(\.exe)?\s+conv|\bcutlass_profiler(\.exe)?(?=\s+--)(?!.*\s--(help|version|device-info)\b)"
)

# A word, and the name of a setting after it. A log may put anything before them, such as a time and a level.
_SHORT_FORM = re.compile(r"\b(\w+)(?=\s+([\w-]+)=)")
_SHELL_SYNTAX = re.compile(r"[#|&;]|[12]?>")
_TERMINAL_CODES = re.compile(r"\x1b(\[[0-9;:?]*[A-Za-z]|\(B)")


def without_terminal_codes(text: str) -> str:
    return _TERMINAL_CODES.sub("", text)


def is_command(line: str) -> bool:
    return bool(_CALL.search(without_terminal_codes(line)))


def _short_form_start(line: str) -> int | None:
    """Further on in a line an operation's name may be any word, as in "linear lr=0.1", so a setting must follow it."""
    found = (each for each in _SHORT_FORM.finditer(line) if settings.kind_named(each[1]))
    return next(
        (each.start() for each in found if not each.start() or settings.name_of(each[2]) in settings.NAMES), None
    )


def has_problem(line: str) -> bool:
    return bool(_PROBLEM.search(line)) or _short_form_start(line) is not None


def _words(text: str) -> list[str]:
    """Not by a shell's rules, since MIOpen logs flags such as -# and -$ bare."""
    words = itertools.takewhile(lambda word: not _SHELL_SYNTAX.match(word), text.split())
    return [re.sub("[\"']|;$", "", word) for word in words if word != "\\"]


def problems(line: str) -> Iterator[Given]:
    if not (call := _CALL.search(line := without_terminal_codes(line))):
        op, *words = _words(line[_short_form_start(line) :])
        yield settings.from_words([f"op={op}", *words])
    elif call[1] == "MIOpenDriver":
        yield from miopen.problems(_words(line[call.end() :]), is_logged="MIOpen(" in line[: call.start()])
    else:
        yield from cutlass.problems(_words(line[call.end() :]))

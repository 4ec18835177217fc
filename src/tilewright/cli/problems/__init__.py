"""Problems as the commands take them: layers of the suite, lines and files, each with any settings to change."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tilewright.cli.problems import files, lines, settings
from tilewright.cli.problems.case import Case, case_of
from tilewright.cli.problems.files import Entry
from tilewright.cli.problems.saved import FixedCall, is_saved, saved_call
from tilewright.cli.problems.settings import Given
from tilewright.cli.problems.values import quoted
from tilewright.ops.execute.saved_calls import MOST_CALLS
from tilewright.records import MOST_PROBLEMS_EACH, MOST_RECORDS

__all__ = ["SUITE", "Case", "Flags", "Problems", "read", "read_all", "read_planned", "type_and_layout"]

SUITE = Path(__file__).parent.parent / "suite.csv"
MOST_PROBLEMS, MOST_REPORTED = 10_000, MOST_RECORDS * MOST_PROBLEMS_EACH + MOST_CALLS

# The settings that a command's flags lay over a problem.
Flags = Callable[[Given], Given]


def type_and_layout(dtype: str, layout: str, given: Given) -> Given:
    """What --dtype and --layout change in a problem. Matrices have no channels."""
    kind = settings.kind_named(given.get("op", ""))
    return {name: text for name, text in (("dtype", dtype), ("layout", layout if kind and kind.rank else "")) if text}


def _is_setting(word: str) -> bool:
    return "=" in word and not os.path.exists(word)


def _sources(arguments: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Each with the settings that follow it."""
    sources: list[tuple[str, list[str]]] = []
    for argument in arguments:
        for word in [argument] if os.path.exists(argument) or lines.is_command(argument) else argument.split() or [""]:
            if sources and not lines.is_command(word) and _is_setting(word):
                sources[-1][1].append(word)
            else:
                sources.append((word, []))
    return sources


def _entries(source: str) -> Iterable[Entry]:
    if settings.kind_named(source):
        return [("", {"op": source})]
    suite = [given for _, given in files.entries(SUITE)]
    if chosen := [(given["name"], given) for given in suite if source in (given["name"], given["family"])]:
        return chosen
    if os.path.exists(source):
        return files.entries(Path(source))
    if lines.is_command(source):
        return (("", given) for given in lines.problems(source))
    families = ", ".join(dict.fromkeys(given["family"] for given in suite))
    raise ValueError(f"{quoted(source)} is no file, no operation such as conv2d, and no layer or family ({families})")


def _named_apart(cases: Iterable[Case]) -> Iterable[Case]:
    """Commands keep their rows by name, so a numbered name must not be taken either."""
    counts: Counter[str] = Counter()
    for case in cases:
        name = case.name
        counts[name] += 1
        while counts[name] > 1:
            name = f"{name} ({counts[name]})"
            counts[name] += 1
        yield case if name == case.name else replace(case, name=name)


class Problems(NamedTuple):
    """Those that have a `short` form, and the other calls of a saved report."""

    short: list[Case]
    saved: list[Case]
    fixed: list[FixedCall]

    @property
    def cases(self) -> list[Case]:
        return [*_named_apart([*self.short, *self.saved])]


def _note_left_out(count: int, why: str, others: Sequence[object]) -> None:
    if not others:
        raise ValueError(f"there are only saved calls, {why}")
    if count:
        print(f"tilewright: {count} saved calls are left out, {why}", file=sys.stderr)


def _distinct(arguments: Sequence[str], flags: Flags) -> list[Entry]:
    distinct: dict[tuple[tuple[str, str], ...], Entry] = {}
    unchangeable = 0
    for source, words in _sources(arguments):
        changes = settings.from_words(words)
        for place, given in _entries(source):
            was_saved, flagged = is_saved(given), flags(given := settings.overlaid(given, changes))
            if was_saved and (changes or flagged):
                unchangeable += 1
                continue
            for name in flagged.keys() & changes.keys():
                if flagged[name] != changes[name]:
                    raise ValueError(f"{name}={changes[name]} contradicts the flag that makes it {flagged[name]}")
            given = settings.overlaid(given, flagged)
            distinct.setdefault(tuple(given.items()), (place, given))
            most = MOST_REPORTED if settings.REPORTED in given else MOST_PROBLEMS
            if len(distinct) > most:
                raise ValueError(f"there are more problems than the limit of {most}")
    _note_left_out(unchangeable, "which no setting or flag can change", [*distinct])
    return [*distinct.values()]


def read_all(arguments: Sequence[str], flags: Flags = lambda given: {}) -> Problems:
    """The distinct problems, in order."""
    short: dict[tuple[str, ...], Case] = {}
    calls: list[Case | FixedCall] = []
    for place, given in _distinct(arguments, flags):
        with files.at(place):
            if is_saved(given):
                calls.append(saved_call(given))
            else:
                case = case_of(given)
                short.setdefault((case.family, case.name, case.text), case)
    saved, fixed = (
        [each for each in calls if isinstance(each, Case)],
        [each for each in calls if isinstance(each, FixedCall)],
    )
    return Problems([*_named_apart(short.values())], saved, fixed)


def read(arguments: Sequence[str], flags: Flags = lambda given: {}) -> list[Case]:
    """Only those that have a short form."""
    short, saved, fixed = read_all(arguments, flags)
    _note_left_out(len(saved) + len(fixed), "which only explain, tune and bundle take", short)
    return short


def read_planned(arguments: Sequence[str], flags: Flags) -> list[Case]:
    """Those that have plans to choose from."""
    if not (cases := read_all(arguments, flags).cases):
        raise ValueError("there are only norms and passes, which have one plan each")
    return cases

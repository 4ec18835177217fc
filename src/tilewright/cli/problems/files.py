"""Problems in a file: a table as a spreadsheet saves it, or a log with problems among its lines."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import charset_normalizer

from tilewright.cli.problems import lines, settings
from tilewright.cli.problems.settings import Given
from tilewright.cli.problems.values import quoted
from tilewright.records import FILE_VERSION

MOST_BYTES = 32 << 20
MOST_LINES_ABOVE_HEADER = 100

# A table has too few letters to tell one code page from another, so only the commonest is on offer.
ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]

# Columns that say nothing about the problem.
_REMARKS = {"count", "comment", "comments", "description", "note", "notes", "remark", "remarks", "version"}

# In 1,250 the comma could also be a thousands separator.
_DECIMAL_COMMA = re.compile(r"^(?!-?[1-9]\d{0,2},\d{3}$)(-?\d+),(\d+)$")

_COLOURS = re.compile(r"\x1b\[[0-9;:]*m")

# Where a problem was found, and its settings.
Entry = tuple[str, Given]


@contextmanager
def at(place: str) -> Iterator[None]:
    """Says where an error is, if there is more than the command line to look at."""
    try:
        yield
    except (ValueError, TypeError, csv.Error) as error:
        raise ValueError(f"{place}: {error}" if place else str(error)) from None


def _text(path: Path) -> str:
    with path.open("rb") as file:
        contents = file.read(MOST_BYTES + 1)
    if len(contents) > MOST_BYTES:
        raise ValueError(f"{path} is larger than the limit of {MOST_BYTES >> 20} MiB: keep only its distinct problems")
    decoded = charset_normalizer.from_bytes(contents, threshold=1, cp_isolation=ENCODINGS).best()
    if decoded is None:
        raise ValueError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252: save it as CSV UTF-8")
    return _COLOURS.sub("", str(decoded))


def _find_header(text: str) -> tuple[int, str] | None:
    """The first line with three of our names for cells, and what is between those."""
    for index, line in enumerate(itertools.islice(io.StringIO(text, newline=None), MOST_LINES_ABOVE_HEADER + 1)):
        for delimiter in ",;\t|":
            if sum(settings.name_of(cell.strip(' \n"')) in settings.NAMES for cell in line.split(delimiter, 99)) >= 3:
                return index, delimiter
    return None


def _columns(cells: list[str]) -> list[str]:
    names = [*map(settings.name_of, cells)]
    for cell, name in zip(cells, names, strict=True):
        if name and name not in settings.NAMES | _REMARKS:
            raise ValueError(
                f"the column {quoted(cell)} is no setting: rename it, or call it notes to have it left out"
            )
        if name in settings.NAMES and names.count(name) > 1:
            raise ValueError(f"two columns give {name}")
    if "op" not in names:
        raise ValueError("the header needs a column op, for conv2d, matmul and so on")
    return names


def reported(given: Given) -> Given:
    return given | {settings.REPORTED: "yes"}


def _row(names: list[str], cells: list[str]) -> Given:
    needed = max(index for index, name in enumerate(names) if name in settings.NAMES) + 1
    if len(cells) < needed:
        raise ValueError(f"this row has {len(cells)} cells, but the header has {needed}")
    row = {name: cell for name, cell in itertools.zip_longest(names, cells, fillvalue="") if cell}
    if "" in row:
        raise ValueError(f"{quoted(row[''])} is under no heading")
    if not re.fullmatch(rf"[1-{FILE_VERSION}]([.,]0+)?", row.get("version", "1")):
        raise ValueError(f"this release reads the format up to version {FILE_VERSION}, not {quoted(row['version'])}")
    for name in row.keys() & {"alpha", "beta"}:
        row[name] = _DECIMAL_COMMA.sub(r"\1.\2", row[name])
    given = {name: cell for name, cell in row.items() if name not in _REMARKS}
    return reported(given) if "version" in row else given


def _table(path: Path, text: str, header_index: int, delimiter: str) -> Iterator[Entry]:
    below = itertools.islice(io.StringIO(text, newline=None), header_index, None)
    reader = csv.reader(below, delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    while True:
        with at(place := f"{path}, line {header_index + reader.line_num + 1}"):
            if (raw := next(reader, None)) is None:
                return
            cells = [cell.strip() for cell in raw]
            if not header:
                header, names = cells, _columns(cells)
            given = _row(names, cells) if any(cells) and cells != header else None
        if given:
            yield place, given


def _log(path: Path, text: str) -> Iterator[Entry]:
    seen, parts = set(), []
    for number, line in enumerate(io.StringIO(text + "\n", newline=None), 1):
        parts.append(line.strip())
        if parts[-1].endswith("\\"):
            continue
        whole, first, parts = " ".join(part.removesuffix("\\") for part in parts), number + 1 - len(parts), []
        if whole and not whole.startswith("#") and lines.has_problem(whole) and whole not in seen:
            seen.add(whole)
            with at(place := f"{path}, line {first}"):
                for given in lines.problems(whole):
                    yield place, given


def entries(path: Path) -> Iterator[Entry]:
    text = _text(path)
    header = _find_header(text)
    found = _table(path, text, *header) if header else _log(path, lines.without_terminal_codes(text))
    if (first := next(found, None)) is None:
        wanted = "rows below its header" if header else "header such as op,c,k,size,taps, and no line with a problem"
        raise ValueError(f"{path} has no {wanted}")
    return itertools.chain([first], found)

"""Where commands write: the terminal, and new files. Names from a user's file are plain text in all of them."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Column, Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Item = TypeVar("Item")


def console(stderr: bool = False) -> Console:
    """Into a file or a pipe, lines are not broken."""
    width = None if Console(stderr=stderr).is_terminal else 10_000
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def print_facts(facts: Iterable[tuple[str, str]]) -> None:
    """Headings, each said once, with their texts beside them."""
    table, last = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2)), None
    for heading, text in facts:
        table.add_row(heading if heading != last else "", text)
        last = heading
    with (screen := console()).capture() as captured:
        screen.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def shortened(name: str) -> str:
    return name if len(name) <= 72 else name[:69] + "..."


def with_progress(items: dict[str, Item]) -> Iterator[Item]:
    """The bar is drawn between items only: a thread that redraws it would slow the eager calls being timed."""
    columns, errors = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)), console(True)
    with Progress(*columns, console=errors, transient=True, auto_refresh=False, disable=not errors.is_terminal) as bar:
        task = bar.add_task("", total=len(items))
        for done, (name, item) in enumerate(items.items()):
            bar.update(task, description=shortened(name), completed=done, refresh=True)
            yield item


def check_new(files: Sequence[Path | None] = (), pictures: Sequence[Path | None] = ()) -> None:
    """Comes before a command's work, so that none is wasted."""
    paths = [path for path in (*files, *pictures) if path]
    for path in paths:
        if path.exists() or path.is_symlink():
            raise ValueError(f"{path} exists already: choose another name, or remove it")
        if not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
        if [each.resolve() for each in paths].count(path.resolve()) > 1:
            raise ValueError(f"two options name the same file, {path}")
    for path in filter(None, pictures):
        if path.suffix.lower() not in (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp"):
            raise ValueError(f"cannot tell the picture format of {path}: end its name in .png, .svg or .pdf")


def check_new_folder(folder: Path) -> None:
    if folder.exists() and any(folder.iterdir()):
        raise ValueError(f"{folder} is not empty: name a new folder")


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """In order, so that the last file is there only if all are."""
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("xb") as file:
            file.write(contents)


def _as_text(cell: Any) -> Any:
    """A spreadsheet would take these for the start of a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def write_csv(path: Path, rows: Sequence[dict[str, Any]]) -> None:
    with path.open("x", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([*map(list, rows[:1]), *([*map(_as_text, row.values())] for row in rows)])


@contextmanager
def picture(path: Path, width_inches: float, height_inches: float) -> Iterator[Figure]:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = Figure(figsize=(width_inches, height_inches), layout="constrained")
        yield figure
        figure.savefig(path, dpi=120, bbox_inches="tight")

"""What `report` gives: a record for each distinct convolution or norm that PyTorch was asked for."""

from __future__ import annotations

import csv
import os
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tilewright.ops.execute import saved_calls
from tilewright.ops.execute.saved_calls import SavedCall
from tilewright.problem import Ints

# Version 1 had only the short form.
FILE_VERSION = 2

# A server may see new shapes for ever.
MOST_RECORDS, MOST_PROBLEMS_EACH = 4096, 8

# A problem as the command takes it: its settings, by name.
Settings = dict[str, object]


@dataclass(unsafe_hash=True)
class Record:
    """`operation` is a name such as "conv2d" or "batch_norm", with "_backward" after it for the gradients.

    In a compiled graph each gradient is a call of its own, and has the name of its function in `tilewright.grad`.
    There `fused` lists what the kernel does besides its sums, and `stopped_by` names what comes next in the graph.
    """

    operation: str
    input: Ints
    weight: Ints
    dtype: str
    layout: str
    stride: Ints
    padding: tuple[int | tuple[int, int], ...]
    output_padding: Ints
    dilation: Ints
    groups: int
    ran_on: str
    why: str
    fused: tuple[str, ...] = ()
    stopped_by: str = ""
    count: int = field(default=0, compare=False)
    # The problems behind these calls, which also differ in what the table leaves out: bias, precision and strides.
    _problems: tuple[Settings, ...] = field(default=(), compare=False, repr=False)

    @property
    def window(self) -> str:
        """The options that are not at their defaults."""
        defaults = {"stride": 1, "padding": 0, "output_padding": 0, "dilation": 1}
        changed = [name for name, default in defaults.items() if set(getattr(self, name)) - {default}]
        options = [f"{name} {_sizes(getattr(self, name))}" for name in changed]
        return ", ".join(options if self.groups == 1 else [*options, f"groups {self.groups}"])


def _sizes(sizes: object) -> str:
    return "x".join(map(str, sizes)) if isinstance(sizes, tuple | list) else str(sizes)


def as_cells(problem: Settings) -> dict[str, str]:
    return {name: _sizes(value) for name, value in problem.items()}


class Report(list[Record]):
    # The calls that came once the list was full.
    unlisted = 0

    # The process's calls for which no record has a problem.
    _calls: Sequence[SavedCall] = ()
    _lacks_calls = False

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the problems that our kernels can take to a new CSV file, for `tilewright bundle` and its fellows."""
        every = *(problem for record in self for problem in record._problems), *(each.row() for each in self._calls)
        if not (problems := [as_cells({**each, "version": FILE_VERSION}) for each in every]):
            raise ValueError("there is no problem to save: run the model first, compiled or after tilewright.enable()")
        columns = list(dict.fromkeys(name for problem in problems for name in problem))
        rows = dict.fromkeys(tuple(problem.get(name, "") for name in columns) for problem in problems)
        with open(path, "x", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([columns, *rows])
        if self._lacks_calls:
            warnings.warn(f"{path} lists only this process's first {saved_calls.MOST_CALLS} calls", stacklevel=2)

    def __repr__(self) -> str:
        from rich.console import Console
        from rich.table import Table

        table = Table("count", "operation", "input", "weight", "type", "layout", "window", "ran on", "why", box=None)
        is_compiled = any(each.fused or each.stopped_by for each in self)
        for heading in ("fused", "stopped by") if is_compiled else ():
            table.add_column(heading)
        for each in self:
            problem = each.operation, _sizes(each.input), _sizes(each.weight), each.dtype, each.layout, each.window
            fusion = (", ".join(each.fused), each.stopped_by) if is_compiled else ()
            table.add_row(str(each.count), *problem, each.ran_on, each.why, *fusion)
        console = Console(width=400, color_system=None, markup=False, force_jupyter=False)
        with console.capture() as captured:
            console.print(table)
        lines = [line.rstrip() for line in captured.get().splitlines()]
        return "\n".join([*lines, f"and {self.unlisted} calls with other shapes"] if self.unlisted else lines)


class Ledger:
    """The records of this process. Whoever holds one must enter it again once the `generation` has changed."""

    def __init__(self) -> None:
        self.generation = 0
        self._records: dict[Record, Record] = {}
        self._unlisted: Record | None = None
        self._in_short: set[SavedCall] = set()
        self._lock = threading.Lock()

    def enter(self, record: Record) -> Record:
        """The one record that counts calls like this one."""
        with self._lock:
            if record not in self._records and len(self._records) >= MOST_RECORDS:
                self._unlisted = self._unlisted or record
                return self._unlisted
            kept = self._records.setdefault(record, record)
            new = (each for each in record._problems if each not in kept._problems)
            kept._problems = (*kept._problems, *new)[:MOST_PROBLEMS_EACH]
            return kept

    def has_short_form(self, call: SavedCall) -> None:
        """A record's problem says all of this call, so a saved report need not list it again."""
        if call in saved_calls.made:
            self._in_short.add(call)

    def clear(self) -> None:
        with self._lock:
            self._records, self._unlisted, self._in_short = {}, None, set()
            self.generation += 1

    def report(self) -> Report:
        with self._lock:
            report = Report(replace(record) for record in self._records if record.count)
            report.unlisted = self._unlisted.count if self._unlisted else 0
            report._calls = [each for each in [*saved_calls.made] if each not in self._in_short]
            report._lacks_calls = len(saved_calls.made) >= saved_calls.MOST_CALLS
            return report


seen = Ledger()

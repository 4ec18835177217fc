"""The problems that the cost model is fitted to and tested on, and the times of their plans."""

import csv
import json
import lzma
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tilewright.cli import problems
from tilewright.kernels.core.plan import Plan
from tilewright.planning.candidates import candidates
from tilewright.targets import H100

PROBLEMS, FITTED, HELD_OUT = map(Path(__file__).with_name, ("problems.csv", "h100.json.xz", "held_out.json.xz"))
VERSION = 1

# By a problem's text: for each of its pieces, the microseconds of each plan that was timed, by `name_of` the plan.
Timings = dict[str, list[dict[str, float]]]


class Row(NamedTuple):
    """`text` is a problem as `tilewright bench` takes it. The fit never sees those that are `held_out`."""

    family: str
    model: str
    held_out: bool
    text: str

    def plans(self) -> list[list[Plan]]:
        """For each piece, the cost model's choice first."""
        (case,) = problems.read([self.text])
        return [candidates(piece, H100, uses_store=False) for piece in case.operation.pieces_on(case.problem, H100)]


def name_of(plan: Plan) -> str:
    return " ".join([plan.kernel, *(f"{name}={value}" for name, value in plan.config.items())])


def read_problems() -> list[Row]:
    with PROBLEMS.open(newline="") as file:
        _, *rows = csv.reader(file)
    return [Row(family, model, held_out == "True", text) for family, model, held_out, text in rows]


def write_problems(rows: Iterable[Row]) -> None:
    with PROBLEMS.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([Row._fields, *rows])


def read_timings(path: Path) -> tuple[str, Timings]:
    """The name of the card, and its timings."""
    stored = json.loads(lzma.decompress(path.read_bytes()))
    if stored["version"] != VERSION:
        raise ValueError(f"{path} has version {stored['version']} of the format, and this script reads {VERSION}")
    return stored["chip"], stored["timings"]


def write_timings(path: Path, card: str, timings: Timings) -> None:
    text = json.dumps({"version": VERSION, "chip": card, "timings": timings}, sort_keys=True)
    draft = path.with_suffix(".draft")
    draft.write_bytes(lzma.compress(text.encode()))
    draft.replace(path)

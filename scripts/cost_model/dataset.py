"""The problems that the cost model is fitted to and tested on, and the times of their plans."""

import csv
import json
import lzma
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tilewright.cli import problems
from tilewright.cli.survey import FORMAT_VERSION, Timings, name_of, plans_of
from tilewright.kernels.core.plan import Plan
from tilewright.targets.chip import H100, Chip, Speeds

PROBLEMS, FITTED, HELD_OUT = map(Path(__file__).with_name, ("problems.csv", "h100.json.xz", "held_out.json.xz"))
VERSION = 1

Timed = list[tuple[Plan, float]]


class Row(NamedTuple):
    """`text` is a problem as `tilewright bench` takes it. The fit never sees those that are `held_out`."""

    family: str
    model: str
    held_out: bool
    text: str

    def plans(self) -> list[list[Plan]]:
        return plans_of(*problems.read([self.text]), H100)


def timed_plans(timings: Timings, chip: Chip) -> Timed:
    timed = []
    for text, pieces in timings.items():
        for plans, times in zip(plans_of(*problems.read([text]), chip), pieces, strict=True):
            timed += [(plan, times[name_of(plan)]) for plan in plans if name_of(plan) in times]
    return timed


def _by_name(timings: Timings) -> Timings:
    """A plan's name may list settings that are off, which `name_of` leaves out."""
    return {
        text: [{re.sub(r" \w+=(0|False)\b", "", name): us for name, us in times.items()} for times in pieces]
        for text, pieces in timings.items()
    }


def read_survey(path: Path) -> tuple[Chip, Timings]:
    """A file from `tilewright survey`."""
    stored = json.loads(path.read_bytes())
    if not isinstance(stored, dict) or stored.get("version") != FORMAT_VERSION or "bench" not in stored:
        raise ValueError(f"{path} is not version {FORMAT_VERSION} of what tilewright survey writes")
    if wrong := stored["bench"]["wrong"]:
        raise ValueError(f"{path} has wrong values, which need a fix before any fit: {', '.join(wrong)}")
    return Chip(**stored["chip"] | {"speeds": Speeds(**stored["chip"]["speeds"])}), _by_name(stored["timings"])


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
    return stored["chip"], _by_name(stored["timings"])


def write_timings(path: Path, card: str, timings: Timings) -> None:
    text = json.dumps({"version": VERSION, "chip": card, "timings": timings}, sort_keys=True)
    draft = path.with_suffix(".draft")
    draft.write_bytes(lzma.compress(text.encode()))
    draft.replace(path)

"""A benchmark's results, and their forms: a table, JSON, CSV and a chart."""

from __future__ import annotations

import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rich.table import Column, Table

from tilewright.cli import outputs

FORMAT_VERSION = 1

# The contract's bounds on relative error in norm, for each thing that rounds.
TOLERANCES = {"float16": 1e-3, "bfloat16": 6e-3, "float32": 1e-5, "8 bits": 1e-3, "tf32": 2e-3, "fp16 sums": 1e-2}

# A taller chart would pass matplotlib's limit on pixels.
MOST_CHART_ROWS = 1000


@dataclass(frozen=True)
class Method:
    # Empty where each problem keeps its own.
    dtype: str = ""
    layout: str = ""
    kernel: str | None = None
    tuned: bool = True
    eager: bool = False
    quick: bool = False
    # Either of these brings a bias with it.
    residual: bool = False
    activation: str | None = None
    accumulate: str = "fp32"
    training: bool = False
    models: bool = False
    winograd: bool = False

    def __str__(self) -> str:
        if self.models:
            return "whole models"
        notes = [self.dtype, self.layout, *filter(None, [self.kernel]), "tuned" if self.tuned else "not tuned"]
        optional = {
            "forward and both gradients": self.training,
            "fp16 sums": self.accumulate == "fp16",
            "Winograd allowed": self.winograd,
            "bias, residual and relu": self.residual,
            f"bias and {self.activation} against our bare call": self.activation,
            "eager calls": self.eager,
            "graph replays": not self.eager,
            "quick cuDNN search": self.quick,
        }
        return ", ".join([*notes, *(note for note, applies in optional.items() if applies)])


@dataclass(frozen=True)
class Result:
    family: str
    name: str
    ours_us: float
    peer_us: float
    flops: int
    bytes: int
    error: float
    operand_bytes: int = 2
    problem: str = ""
    floor_us: float = 0

    @property
    def ratio(self) -> float:
        return self.peer_us / self.ours_us

    def row(self) -> dict[str, Any]:
        *measured, floor = asdict(self).items()
        return dict([*measured, ("ratio", self.ratio), floor])


@dataclass
class Report:
    """A time counts only beside a right answer: a wrong layer goes in `wrong`, with its error, and has no time."""

    method: Method
    machine: dict[str, str]
    results: list[Result] = field(default_factory=list)
    wrong: dict[str, float] = field(default_factory=dict)
    unsupported: dict[str, str] = field(default_factory=dict)

    def add(self, result: Result, tolerance: float) -> None:
        if result.error < tolerance:
            self.results.append(result)
        else:
            self.wrong[result.name] = result.error

    @property
    def title(self) -> str:
        return f"{self.machine['gpu']}: {self.method}"

    def families(self) -> dict[str, list[Result]]:
        grouped: dict[str, list[Result]] = {}
        for result in self.results:
            grouped.setdefault(result.family, []).append(result)
        return grouped

    def summary(self) -> dict[str, dict[str, float]]:
        ratios = {family: [result.ratio for result in results] for family, results in self.families().items()}
        return {
            family: {"geomean": statistics.geometric_mean(each), "worst": min(each)} for family, each in ratios.items()
        }

    def table(self) -> Table:
        table = Table(Column("layer", overflow="fold"), title=self.title, caption="ratio = peer / ours")
        unit, scale, digits = ("ms", 1e-3, 2) if self.method.models else ("us", 1, 1)
        for heading in (f"ours, {unit}", f"peer, {unit}", "ratio", "floor, us", "error"):
            table.add_column(heading, justify="right")
        for (family, results), summary in zip(self.families().items(), self.summary().values(), strict=True):
            for each in results:
                times = *(f"{scale * time:.{digits}f}" for time in (each.ours_us, each.peer_us)), f"{each.ratio:.2f}"
                table.add_row(each.name, *times, f"{each.floor_us:.1f}" if each.bytes else "", f"{each.error:.0e}")
            for name, value in summary.items():
                table.add_row(f"{family} {name}", "", "", f"{value:.2f}", style="bold")
            table.add_section()
        return table

    def rows(self) -> list[dict[str, Any]]:
        return [each.row() for each in self.results]

    def as_json(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "machine": self.machine,
            "method": asdict(self.method),
            "results": self.rows(),
            "families": self.summary(),
            "wrong": {name: str(error) for name, error in self.wrong.items()},
            "unsupported": self.unsupported,
        }

    def save_chart(self, path: Path) -> None:
        with outputs.picture(path, 8, 1.5 + 0.24 * len(self.results)) as figure:
            axes = figure.subplots()
            legend: dict[str, Any] = {}
            names: list[str] = []
            for family, results in self.families().items():
                bars = axes.barh(range(len(names), len(names) + len(results)), [each.ratio for each in results])
                axes.bar_label(bars, fmt="%.2f", padding=2, fontsize="small")
                legend[outputs.shortened(family)] = bars
                names += [f"{each.name}, {family}" if self.method.models else each.name for each in results]
            axes.set_yticks(range(len(names)), [*map(outputs.shortened, names)])
            axes.axvline(1, color="black", linewidth=1)
            axes.invert_yaxis()
            axes.margins(x=0.08, y=0.01)
            axes.set(xlabel="peer time / our time (past 1, ours is faster)", title=self.title)
            if legend:
                figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=6)

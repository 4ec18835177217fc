"""A benchmark's results, and their three forms: a table, JSON and a chart."""

from __future__ import annotations

import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from rich.table import Table

FORMAT_VERSION = 1

# Both measured on the H100: a large bf16 product on random data, and a device-to-device copy.
PEAK_FLOPS_PER_US = 800e6
PEAK_BYTES_PER_US = 3.0e6

# The contract's bounds on relative error in norm. fp32 has TF32's, which PyTorch's default flags allow.
TOLERANCES = {"fp16": 1e-3, "int8": 1e-3, "fp8": 1e-3, "bf16": 6e-3, "fp32": 2e-3}
FP16_SUMS_TOLERANCE = 1e-2


@dataclass(frozen=True)
class Method:
    dtype: str = "fp16"
    layout: str = "channels-last"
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

    @property
    def tolerance(self) -> float:
        return max(TOLERANCES[self.dtype], FP16_SUMS_TOLERANCE * (self.accumulate == "fp16"))

    def __str__(self) -> str:
        if self.models:
            return "whole models"
        notes = [self.dtype, self.layout, *filter(None, [self.kernel]), "tuned" if self.tuned else "not tuned"]
        notes += ["forward and both gradients"] * self.training
        notes += ["fp16 sums"] * (self.accumulate == "fp16")
        notes += ["bias, residual and relu"] * self.residual
        notes += [f"bias and {self.activation} against our bare call"] if self.activation else []
        return ", ".join(
            [*notes, "eager calls" if self.eager else "graph replays", *["quick cuDNN search"] * self.quick]
        )


@dataclass(frozen=True)
class Result:
    family: str
    name: str
    ours_us: float
    peer_us: float
    flops: int
    bytes: int
    error: float
    # 8-bit products run at twice the rate.
    operand_bytes: int = 2

    @property
    def ratio(self) -> float:
        return self.peer_us / self.ours_us

    @property
    def floor_us(self) -> float:
        return max(self.flops / PEAK_FLOPS_PER_US * min(self.operand_bytes / 2, 1), self.bytes / PEAK_BYTES_PER_US)


@dataclass
class Report:
    """A time counts only beside a right answer: a wrong layer goes in `wrong`, with its error, and has no time."""

    method: Method
    machine: dict[str, str]
    results: list[Result] = field(default_factory=list)
    wrong: dict[str, float] = field(default_factory=dict)

    def add(self, result: Result, tolerance: float | None = None) -> None:
        if result.error < (tolerance or self.method.tolerance):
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
        table = Table("layer", title=self.title, caption="ratio = peer / ours")
        for heading in ("ours, us", "peer, us", "ratio", "floor, us", "error"):
            table.add_column(heading, justify="right")
        for (family, results), summary in zip(self.families().items(), self.summary().values(), strict=True):
            for each in results:
                times = f"{each.ours_us:.1f}", f"{each.peer_us:.1f}", f"{each.ratio:.2f}"
                table.add_row(each.name, *times, f"{each.floor_us:.1f}" if each.bytes else "", f"{each.error:.0e}")
            for name, value in summary.items():
                table.add_row(f"{family} {name}", "", "", f"{value:.2f}", style="bold")
            table.add_section()
        return table

    def as_json(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "machine": self.machine,
            "method": asdict(self.method),
            "results": [asdict(each) | {"ratio": each.ratio, "floor_us": each.floor_us} for each in self.results],
            "families": self.summary(),
            "wrong": {name: str(error) for name, error in self.wrong.items()},
            # Every layer runs, but readers of this version expect the key.
            "unsupported": {},
        }

    def save_chart(self, path: Path) -> None:
        figure = Figure(figsize=(8, 1.5 + 0.24 * len(self.results)), layout="constrained")
        axes = figure.subplots()
        for family, results in self.families().items():
            names = [f"{each.name}, {family}" if self.method.models else each.name for each in results]
            bars = axes.barh(names, [each.ratio for each in results], label=family)
            axes.bar_label(bars, fmt="%.2f", padding=2, fontsize="small")
        axes.axvline(1, color="black", linewidth=1)
        axes.invert_yaxis()
        axes.margins(x=0.08, y=0.01)
        axes.set(xlabel="peer time / our time (past 1, ours is faster)", title=self.title)
        if self.results:
            figure.legend(loc="outside lower center", ncols=6)
        figure.savefig(path, dpi=120)

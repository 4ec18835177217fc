"""`tilewright bench`."""

from __future__ import annotations

import importlib.util
import json
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

import tilewright
from tilewright import activations
from tilewright.cli import outputs, suite
from tilewright.cli.gpus import why_no_gpu
from tilewright.cli.results import Method, Report

# Each measures one row, and adds it to a report.
Rows = dict[str, Callable[[Report], None]]


def _layer_rows(names: Sequence[str], method: Method) -> Rows:
    def add(layer: suite.Layer, report: Report) -> None:
        from tilewright.cli.race import measure

        with (
            tilewright.tuning() if method.tuned else nullcontext(),
            tilewright.force(method.kernel) if method.kernel else nullcontext(),
        ):
            report.add(measure(layer, method))

    return {layer.name: partial(add, layer) for layer in suite.layers(names)}


def _model_rows(names: Sequence[str], method: Method) -> Rows:
    if method != Method(models=True):
        raise ValueError("--models has its own types, layouts and timing, so it takes only --json and --chart")
    for library in ("torch", "timm", "diffusers", "transformers", "peft"):
        if not importlib.util.find_spec(library):
            raise RuntimeError(f"--models needs {library}: install tilewright[models]")
    from tilewright.cli import models

    return {name: partial(models.measure, name) for name in models.chosen(names)}


def _measure_all(rows: Rows, method: Method) -> Report:
    import torch

    versions = {
        "tilewright": tilewright.__version__,
        "torch": torch.__version__,
        "cudnn": torch.backends.cudnn.version(),
    }
    report = Report(method, {"gpu": torch.cuda.get_device_name()} | {name: str(v) for name, v in versions.items()})
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    # The bar is drawn between layers only: a thread that redraws it would slow the eager calls being timed.
    with Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False) as progress:
        task = progress.add_task("", total=len(rows))
        for done, (name, add) in enumerate(rows.items()):
            progress.update(task, description=name, completed=done, refresh=True)
            add(report)
    return report


def run_bench(names: Sequence[str], method: Method, json_path: Path | None, chart_path: Path | None) -> None:
    rows = (_model_rows if method.models else _layer_rows)(names, method)
    if method.activation:
        activations.named(method.activation)
        if method.residual:
            raise ValueError("--residual and --activation have different peers, so give only one of them")
    if method.training and (method.activation or method.residual or method.dtype in ("int8", "fp8")):
        raise ValueError("--training times bare layers in a float type of 16 or 32 bits, so it takes no epilogue")
    if json_path:
        outputs.check_new_file(json_path)
    if chart_path:
        outputs.check_new_picture(chart_path)
    if json_path and chart_path and json_path.resolve() == chart_path.resolve():
        raise ValueError(f"--json and --chart both name {json_path}")
    if reason := why_no_gpu("torch"):
        raise RuntimeError(f"bench needs an NVIDIA GPU and PyTorch for CUDA (tilewright[torch]), but {reason}")

    report, console = _measure_all(rows, method), Console(markup=False, highlight=False)
    console.print(report.table())
    if json_path:
        json_path.write_text(json.dumps(report.as_json(), indent=1) + "\n")
    if chart_path:
        report.save_chart(chart_path)
    if report.wrong:
        raise RuntimeError(f"these layers gave wrong answers, with these relative errors: {report.wrong}")

"""`tilewright bench`."""

from __future__ import annotations

import importlib.util
import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import tilewright
from tilewright.cli import outputs, problems
from tilewright.cli.bench.results import FORMAT_VERSION, MOST_CHART_ROWS, Method, Report
from tilewright.cli.bench.turns import Turns
from tilewright.cli.gpus import require_nvidia_gpu
from tilewright.cli.problems import Case, settings, values
from tilewright.cli.problems.settings import Given

# Each measures one row, and adds it to a report.
Rows = dict[str, Callable[[Report], None]]


def _flags(method: Method, given: Given) -> Given:
    kind = settings.kind_named(given.get("op", "")) or settings.MATMUL
    # PyTorch would first copy a channels-last 1-D input, which would flatter us.
    flags = problems.type_and_layout(method.dtype, method.layout if kind.rank > 1 else "", given)
    if method.dtype == "fp32" and kind.rank and "precision" not in given:
        flags["precision"] = "tf32"
    dtype = values.TYPES[values.dtype("dtype", (method.dtype or given.get("dtype", "fp16")).lower())]
    if "8" in dtype and "out_dtype" not in given:
        flags["out_dtype"] = "fp16"
    if method.winograd and kind.rank:
        flags["winograd"] = "yes"
    if method.residual:
        flags |= {"bias": "yes", "beta": "1", "activation": "relu"}
    if method.activation:
        flags |= {"bias": "yes", "activation": method.activation}
    return flags | ({"accumulate": "fp16"} if method.accumulate == "fp16" else {})


def cases_for(arguments: Sequence[str], method: Method) -> list[Case]:
    if method.activation and method.residual:
        raise ValueError("--residual and --activation have different peers, so give only one of them")
    cases = problems.read(arguments or [str(problems.SUITE)], partial(_flags, method))
    for case in cases:
        has_epilogue = len(case.arrays) > 2 or case.op_call.activation or case.op_call.alpha != 1
        is_bare = not has_epilogue and not case.operation.kind.is_gradient
        if method.training and not (is_bare and case.operands[0].itemsize > 1):
            raise ValueError(f"--training times bare forward layers in 16 or 32 bits, and not {case.text}")
        if case.result.itemsize == 1:
            raise ValueError(f"bench cannot check an 8-bit output: give out_dtype=fp16 for {case.text}")
    return cases


def _as_measured(method: Method, cases: Sequence[Case]) -> Method:
    """With the type and the layout that the problems have, where no flag has set them."""

    def common(found: set[str], default: str) -> str:
        return "mixed" if len(found) > 1 else next(iter(found), default)

    dtype = common({values.SHORT_TYPES[case.operands[0].dtype] for case in cases}, "fp16")
    layout = common({case.layout for case in cases if case.operation.rank > 1}, "channels-last")
    return replace(method, dtype=method.dtype or dtype, layout=method.layout or layout)


def _layer_rows(cases: Sequence[Case], method: Method) -> Rows:
    def add(case: Case, report: Report) -> None:
        from tilewright.cli.bench.timing import measure

        with tilewright.tuning() if method.tuned else nullcontext():
            report.add(*measure(case, method))

    return {case.name: partial(add, case) for case in cases}


def _model_rows(names: Sequence[str], method: Method, cleanup: ExitStack) -> Rows:
    if method != Method(models=True):
        raise ValueError("--models has its own types, layouts and timing, so it takes only --json, --csv and --chart")
    for library in ("torch", "timm", "diffusers", "transformers", "peft"):
        if not importlib.util.find_spec(library):
            raise RuntimeError(f"--models needs {library}: install tilewright[models]")
    from tilewright.cli.bench import models

    tasks = models.tasks(models.chosen(names), Path(cleanup.enter_context(TemporaryDirectory())))
    # The GPU is not asked about before the first row, so that bad input is refused first.
    turns = cache(lambda: cleanup.enter_context(Turns(tasks, models.side_by_side())))

    def add(label: str, report: Report) -> None:
        for result, tolerance in turns().take(label):
            report.add(result, tolerance)

    return {label: partial(add, label) for label in tasks}


def measure_all(rows: Rows, method: Method) -> Report:
    """A row that cannot run does not cost the others their times."""
    import torch

    versions = {
        "tilewright": tilewright.__version__,
        "torch": torch.__version__,
        "cudnn": torch.backends.cudnn.version(),
    }
    report = Report(method, {"gpu": torch.cuda.get_device_name()} | {name: str(v) for name, v in versions.items()})
    for name, add in outputs.with_progress({name: (name, add) for name, add in rows.items()}):
        try:
            add(report)
        except (ValueError, torch.OutOfMemoryError) as error:
            report.unsupported[name] = str(error)
    return report


def run_bench(
    arguments: Sequence[str], method: Method, json_path: Path | None, csv_path: Path | None, chart_path: Path | None
) -> None:
    cases = [] if method.models else cases_for(arguments, method)
    with ExitStack() as cleanup:
        rows = _model_rows(arguments, method, cleanup) if method.models else _layer_rows(cases, method)
        outputs.check_new([json_path, csv_path], [chart_path])
        if chart_path and len(rows) > MOST_CHART_ROWS:
            raise ValueError(f"--chart draws at most {MOST_CHART_ROWS} problems, not {len(rows)}")
        require_nvidia_gpu("bench")
        report = measure_all(rows, _as_measured(method, cases))

    outputs.console().print(report.table())
    if json_path:
        json_path.write_text(json.dumps(report.as_json(), indent=1) + "\n")
    if csv_path:
        outputs.write_csv(csv_path, [row | {"version": FORMAT_VERSION} for row in report.rows()])
    if chart_path:
        report.save_chart(chart_path)
    failures = [f"{name} is wrong, with a relative error of {error:.1e}" for name, error in report.wrong.items()]
    if failures := failures + [f"{name} could not run: {reason}" for name, reason in report.unsupported.items()]:
        raise RuntimeError("\n".join(failures))

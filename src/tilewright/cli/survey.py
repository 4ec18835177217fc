"""`tilewright survey`: values and times from a card that we have not timed, in a file for its owner to send."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from tilewright.cli import outputs, problems
from tilewright.cli.bench.command import cases_for, measure_all
from tilewright.cli.bench.results import Method, Report
from tilewright.cli.gpus import require_nvidia_gpu
from tilewright.cli.problems import Case
from tilewright.kernels.core.plan import Plan
from tilewright.planning import autotune
from tilewright.planning.candidates import candidates, in_use
from tilewright.problem import Tensor
from tilewright.runtime.arrays import PyTorch
from tilewright.runtime.engines import CudaEngine, gpu
from tilewright.runtime.rotation import Rotation
from tilewright.targets import Chip

FORMAT_VERSION = 1
METHOD = Method(tuned=False, quick=True)
ROUNDS, PLANS = 5, 5

# The suite's layers take these in turn, each for a gradient or for the forward pass.
WAYS = (
    ("", "layout=channels-first"),
    ("", "layout=channels-last"),
    ("_input", "layout=channels-first"),
    ("", "layout=channels-last dtype=bf16 bias=yes beta=1 activation=relu"),
    ("_weight", "layout=channels-last"),
    ("", "layout=channels-first dtype=fp32 precision=tf32"),
    ("", "layout=channels-last accumulate=fp16"),
)

# By a problem's text: for each of its pieces, the microseconds of each plan that was timed, by `name_of` the plan.
Timings = dict[str, list[dict[str, float]]]


def name_of(plan: Plan) -> str:
    return " ".join([plan.kernel, *(f"{name}={value}" for name, value in in_use(plan.config).items())])


def plans_of(case: Case, chip: Chip) -> list[list[Plan]]:
    """For each piece, the cost model's choice first."""
    return [candidates(piece, chip, uses_store=False) for piece in case.operation.pieces_on(case.problem, chip)]


def _random_operand(tensor: Tensor) -> Any:
    import torch

    length = tensor.offset + tensor.span_bytes.stop // tensor.itemsize
    if tensor.itemsize == 1:
        # In either fp8 these are finite.
        return torch.randint(0, 120, (length,), dtype=torch.uint8, device="cuda")
    return torch.randn(length, dtype=getattr(torch, tensor.dtype), device="cuda")


def times_us(plans: Sequence[Plan]) -> dict[str, float]:
    """Of one problem's plans, as the autotuner takes them."""
    import torch

    inputs, card = plans[0].problem.operands[:-1], gpu(0)
    assert isinstance(card, CudaEngine)
    arrays = {each: _random_operand(each) for each in inputs if each.shape}
    values = [arrays[each].data_ptr() + each.offset * each.itemsize if each.shape else 1 for each in inputs]
    bench = autotune.Bench(plans, card, values, Rotation(card, PyTorch(), torch.device("cuda", 0)))
    return {name_of(plan): plan.time_us for plan in bench.time_plans(plans, ROUNDS)}


def default_problems() -> list[str]:
    """Every second problem of the suite."""
    texts = []
    for number, case in enumerate(problems.read([str(problems.SUITE)])[::2]):
        gradient, settings = WAYS[number % len(WAYS)]
        texts.append(f"{case.text.replace(' ', gradient + ' ', 1)} {settings}" if case.operation.rank else case.text)
    return texts


def _survey(case: Case, timings: Timings, report: Report) -> None:
    from tilewright.cli.bench.timing import measure

    report.add(*measure(case, METHOD))
    # The choice, and others that are spread over what the autotuner would try.
    tried = map(autotune.contenders, plans_of(case, gpu(0).chip))
    timings[case.text] = [times_us(plans[:: max(len(plans) // PLANS, 1)][:PLANS]) for plans in tried]


def run_survey(arguments: Sequence[str], path: Path) -> None:
    """The file is written even if some values are wrong, since that is what we most need to hear."""
    cases = cases_for(arguments or default_problems(), METHOD)
    outputs.check_new([path])
    require_nvidia_gpu("survey")
    timings: Timings = {}
    report = measure_all({case.text: partial(_survey, case, timings) for case in cases}, METHOD)
    found = {"version": FORMAT_VERSION, "chip": asdict(gpu(0).chip), "bench": report.as_json(), "timings": timings}
    with path.open("x", encoding="utf-8") as file:
        json.dump(found, file, indent=1)

    counts = f"{len(report.results)} right, {len(report.wrong)} wrong and {len(report.unsupported)} not run"
    outputs.console().print(report.table(), f"Problems: {counts}. Please attach {path} to an issue of tilewright's.")
    if report.wrong:
        raise RuntimeError(f"these are wrong: {', '.join(report.wrong)}")

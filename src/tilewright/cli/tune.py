"""`tilewright tune`."""

from __future__ import annotations

from collections.abc import Sequence

from rich.table import Column, Table

import tilewright
from tilewright.cli import outputs
from tilewright.cli.gpus import require_nvidia_gpu
from tilewright.cli.problems import Case
from tilewright.kernels.core.plan import Plan
from tilewright.ops.execute import call
from tilewright.planning import store
from tilewright.runtime import cache
from tilewright.runtime.engines import gpu

DEVICE = "cuda"


def _tuned(case: Case) -> tuple[list[Plan], bool]:
    """The winner for each piece, and whether all were stored before."""
    from tilewright.cli.bench import calls

    def winners() -> list[Plan]:
        return [plans[0] for plans in case.plans(gpu(0).chip)]

    stored = winners()
    if all(plan.measured_us is not None for plan in stored):
        return stored, True
    scales = {case.operation.names[1]: calls.weight_scale(case)}
    arrays = {name: calls.random_like(each, DEVICE, scales.get(name, 1)) for name, each in case.arrays.items()}
    structure, numbers, operands, precision = case.request(arrays)
    with tilewright.tuning():
        call.execute(structure, numbers, operands, precision or "ieee")
    return winners(), False


def run_tune(cases: Sequence[Case]) -> None:
    require_nvidia_gpu("tune")
    if reason := cache.why_unwritable():
        raise RuntimeError(f"tuning would be lost: {reason}")
    import torch

    table = Table(
        Column("problem", overflow="fold"), "kernel", Column("us", justify="right"), "", title=gpu(0).chip.name
    )
    failures = []
    for case in outputs.with_progress({case.name: case for case in cases}):
        try:
            plans, were_stored = _tuned(case)
        except torch.OutOfMemoryError:
            failures.append(f"{case.name} does not fit in the GPU's memory")
            continue
        kernels, time_us = dict.fromkeys(plan.kernel for plan in plans), sum(plan.measured_us or 0 for plan in plans)
        table.add_row(case.name, ", ".join(kernels), f"{time_us:.1f}", "stored already" if were_stored else "tuned")
    outputs.console().print(table)
    if store.has_unwritten():
        failures.append(f"some winners could not be written to {cache.folder()}")
    if failures:
        raise RuntimeError("\n".join(failures))
    outputs.console().print(f"The winners are in {cache.folder()}, for every later process on this kind of GPU.")

"""`tilewright explain`."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.table import Column, Table

from tilewright.cli import outputs
from tilewright.cli.problems import Case
from tilewright.cli.roofline import floor_of
from tilewright.kernels import ALGORITHMS
from tilewright.kernels.core.plan import Plan
from tilewright.lang import Kernel
from tilewright.planning import preferences
from tilewright.planning.candidates import why_unsuitable
from tilewright.problem import Tensor, ceil_div
from tilewright.runtime.engines import gpu
from tilewright.targets import H100, Chip, named_chip
from tilewright.targets.binary import CompileError
from tilewright.targets.toolchains import source_of, toolchain

FORMAT_VERSION = 1
RUNNERS_UP = 4

# Past these counts, each problem gets one line, and further phases none.
MOST_IN_FULL, MOST_PHASES_SHOWN = 3, 4

# A heading and its text.
Fact = tuple[str, str]


def _chip(target: str | None) -> Chip:
    if not target:
        with suppress(ImportError, RuntimeError):
            return gpu(0).chip
    return named_chip(target or H100.target)


def _waves(plan: Plan) -> float:
    return plan.main.work.tiles / (plan.chip.sms * plan.main.work.blocks_per_sm)


def _settings(config: dict[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in config.items())


def _array(tensor: Tensor) -> str:
    return f"{tensor.shape} {tensor.dtype}, strides {tensor.strides}"


def _why(plans: Sequence[Plan]) -> str:
    best, kernels = plans[0], Counter(plan.kernel for plan in plans)
    among = f"{len(plans)} candidates ({', '.join(f'{count} {name}' for name, count in kernels.items())})"
    if best.measured_us is not None:
        return f"tuning measured it at {best.measured_us:.1f} us on this chip, and stored it as the best of {among}"
    forced = "the kernel is forced, and " if preferences.current.forced else ""
    predicted = f"{forced}the cost model predicts {best.predicted_us:.1f} us"
    if (least := min(plan.predicted_us for plan in plans)) < best.predicted_us:
        return f"{predicted}. One of the {among} would take {least:.1f} us, but its further launch costs the host more"
    return f"{predicted}, the least of {among}"


def _registers(kernel: Kernel, target: str) -> str:
    try:
        binary = toolchain(target).compile(source_of(kernel, target), target)
    except CompileError as error:
        return f"registers unknown: {str(error).splitlines()[0]}"
    spills = f", {binary.spilled_bytes} bytes spilled" if binary.spilled_bytes else ""
    return f"{binary.registers} registers a thread{spills}" if binary.registers else "the chip's own fixed registers"


def _launches(plan: Plan) -> Iterator[Fact]:
    for (kernel, blocks), count in Counter((launch.kernel, launch.blocks) for launch in plan.launches).items():
        size = f"{blocks} blocks of {kernel.grid.threads} threads, {kernel.shared_bytes} bytes of shared memory"
        name = f"{kernel.name}, {count} times" if count > 1 else kernel.name
        yield "launch", f"{name}: {size}, {_registers(kernel, plan.chip.target)}"
    if plan.workspace:
        yield "workspace", ", ".join(f"{each.bytes} bytes for {each.name}" for each in plan.workspace)


def _wave_count(plan: Plan) -> str:
    work, at_once = plan.main.work, plan.chip.sms * plan.main.work.blocks_per_sm
    last = work.tiles - (ceil_div(work.tiles, at_once) - 1) * at_once
    sharing = f"{work.blocks_per_sm} at once on each of {plan.chip.sms} multiprocessors"
    return f"{_waves(plan):.2f}: {work.tiles} tiles, {sharing}. The last wave is {last / at_once:.0%} full"


def _alternatives(plans: Sequence[Plan]) -> Iterator[Fact]:
    """The next few plans, and the best of each other kernel."""
    best, shown = plans[0], list(plans[1 : 1 + RUNNERS_UP])
    for plan in plans:
        if all(plan.kernel != each.kernel for each in (best, *shown)):
            shown.append(plan)
    for plan in shown:
        same = best.config.items() if plan.kernel == best.kernel else ()
        changes = _settings({name: value for name, value in plan.config.items() if (name, value) not in same})
        yield "runners-up", f"{plan.predicted_us:.1f} us: {plan.kernel}{', but' if same else ''} {changes}"


def _ruled_out(plans: Sequence[Plan]) -> Iterator[Fact]:
    problem, chip = plans[0].problem, plans[0].chip
    reasons: dict[str, list[str]] = {}
    for name, algorithm in ALGORITHMS.items():
        if algorithm.proposers_for(problem) and all(plan.kernel != name for plan in plans):
            reason = why_unsuitable(algorithm, problem, chip) or "it would multiply little but zeros"
            reasons.setdefault(reason, []).append(name)
    return (("ruled out", f"{', '.join(names)}: {reason}") for reason, names in reasons.items())


def _choice(plans: Sequence[Plan]) -> Iterator[Fact]:
    best = plans[0]
    summary = (inspect.getdoc(inspect.getmodule(best.main.function)) or "").partition("\n\n")[0]
    yield "kernel", f"{best.kernel}. {' '.join(summary.split())}"
    yield "tiling", _settings(best.config)
    yield "why", _why(plans)
    yield "waves", _wave_count(best)
    yield from _launches(best)


def _facts(case: Case, chip: Chip) -> Iterator[Fact]:
    pieces, floor = case.plans(chip), floor_of(case, chip)
    if case.name != case.text:
        yield "name", case.name
    yield "problem", case.text
    yield from ((tensor.name, _array(tensor)) for tensor in case.operands)
    yield "output", _array(case.arrays.get("out", case.result))
    scaling = ", scaled to this card" if chip.vendor == "nvidia" else ""
    caveat = "" if chip.target == H100.target else f". Times are an H100's{scaling}"
    yield "chip", f"{chip.name} ({chip.target}){caveat}"
    peak = f"{floor.flops_per_us / 1e6:.0f} TFLOP/s"
    arithmetic = f"{floor.flops / 1e9:.3g} GFLOP at {peak} take {floor.arithmetic_us:.1f} us"
    memory = f"{floor.bytes / 1e6:.3g} MB at {floor.bytes_per_us / 1e6:.2f} TB/s take {floor.memory_us:.1f} us"
    yield "floor", f"{floor.us:.1f} us: {arithmetic}, and {memory}"
    if len(pieces) > 1:
        total_us = sum(plans[0].time_us for plans in pieces)
        yield "phases", f"{len(pieces)} run in turn, each for its own outputs, in {total_us:.1f} us together"
    for number, plans in enumerate(pieces[:MOST_PHASES_SHOWN], 1):
        yield "", ""
        if len(pieces) > 1:
            yield "phase", f"{number}, with sums of {plans[0].problem.terms} terms"
        yield from _choice(plans)
        if number == 1:
            yield from _alternatives(plans)
            yield from () if preferences.current.forced else _ruled_out(plans)


def _row(case: Case, chip: Chip) -> dict[str, Any]:
    """The kernel is that of the first phase, and the time that of all."""
    first, *_ = best = [plans[0] for plans in case.plans(chip)]
    return {
        "family": case.family,
        "name": case.name,
        "problem": case.text,
        "output": "x".join(map(str, case.result.shape)),
        "kernel": first.kernel,
        "config": _settings(first.config),
        "waves": round(_waves(first), 2),
        "us": round(sum(plan.time_us for plan in best), 1),
        "floor_us": round(floor_of(case, chip).us, 1),
        "version": FORMAT_VERSION,
    }


def _in_brief(rows: Sequence[dict[str, Any]], chip: Chip) -> Table:
    names = "name", "output", "kernel", "waves", "us", "floor_us"
    table = Table(*(Column(name, overflow="fold") for name in names), caption=f"planned for {chip.name}")
    for row in rows:
        table.add_row(*(str(row[name]) for name in names))
    return table


def run_explain(
    cases: Sequence[Case], target: str | None, source: bool, csv_path: Path | None, picture: Path | None
) -> None:
    chip, console = _chip(target), outputs.console()
    outputs.check_new([csv_path], [picture])
    if picture and len(cases) > 1:
        raise ValueError(f"--draw takes one problem, not {len(cases)}, such as: {cases[0].text}")
    in_brief = len(cases) > MOST_IN_FULL and not source
    named = {case.name: case for case in cases if in_brief or csv_path}
    rows = [_row(case, chip) for case in outputs.with_progress(named)]
    if source:
        kernels = (launch.kernel for case in cases for plans in case.plans(chip) for launch in plans[0].launches)
        print("\n".join(dict.fromkeys(source_of(kernel, chip.target) for kernel in kernels)), end="")
    elif in_brief:
        console.print(_in_brief(rows, chip))
    else:
        for index, case in enumerate(cases):
            outputs.print_facts([("", ""), *_facts(case, chip)] if index else [*_facts(case, chip)])
    if csv_path:
        outputs.write_csv(csv_path, rows)
    if picture:
        from tilewright.cli.explain.drawing import draw

        best = [plans[0] for plans in cases[0].plans(chip)]
        draw(picture, cases[0].name, best[0], floor_of(cases[0], chip), sum(plan.time_us for plan in best))

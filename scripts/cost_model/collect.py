"""Times plans of the problems in problems.csv on a Hopper card, and stores the times. It needs PyTorch for CUDA.

Compiling takes far longer than timing. So a process on each core compiles, and they take turns on the GPU. Plans that
have a time are not timed again: after a fit, a further run times those that the new model prefers.
"""

import multiprocessing
import random
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Hashable
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import torch
import typer
from dataset import FITTED, HELD_OUT, Row, read_problems, read_timings, write_timings

from tilewright.cli.survey import Timings, name_of, times_us
from tilewright.kernels.core.plan import Plan
from tilewright.planning import autotune
from tilewright.runtime.binaries import binary
from tilewright.targets.toolchains import source_of

ROWS_IN_TURN = 16
# For a piece that is fitted to: the model's best plans, and the most to time of those that need no new kernel.
BEST, MOST_COMPILED = 3, 36
# Plans that are predicted to be slower than this never win.
MOST_SLOWDOWN = 2.2
# So many plans are timed again, to tell how fast the card runs now beside then.
ANCHORS = 4


def chosen(row: Row, plans: list[Plan], compiled: set[Hashable], explored: int) -> list[Plan]:
    """A held-out problem gets all that the autotuner would try. The others get the best, and `explored` others."""
    draw, best_us = random.Random(row.text), min(plan.predicted_us for plan in plans)
    near = [plan for plan in plans if plan.predicted_us < MOST_SLOWDOWN * best_us]
    # The better a plan seems, and the fewer of its kind there are before it, the likelier it is to be drawn.
    kinds: dict[Hashable, list[Plan]] = defaultdict(list)
    for plan in near:
        kinds[plan.variant].append(plan)
    odds = {id(p): (best_us / p.predicted_us) ** 4 / n for kind in kinds.values() for n, p in enumerate(kind, 1)}
    near.sort(key=lambda plan: draw.expovariate(odds[id(plan)]))
    new = [plan for plan in near if plan.main.structure not in compiled]
    # Other chips have fewer kernels, so even one that seldom wins here needs timings.
    kernel = draw.choice(sorted({plan.kernel for plan in plans}))
    outsider = draw.choice([plan for plan in plans if plan.kernel == kernel][:8])
    explorers = [*new[:explored], outsider] if explored and outsider.predicted_us < 5 * best_us else new[:explored]
    wanted = autotune.contenders(plans) if row.held_out else plans[:BEST] + explorers
    compiled.update(plan.main.structure for plan in wanted)
    return wanted + [plan for plan in near if plan.main.structure in compiled][:MOST_COMPILED]


def extended(known: dict[str, float], wanted: list[Plan], plans: list[Plan], lock: Any) -> dict[str, float]:
    """One piece's times, with those of the wanted plans."""
    new = {name_of(plan): plan for plan in wanted if name_of(plan) not in known}
    if not new:
        return known
    anchors = sorted((plan for plan in plans if name_of(plan) in known), key=lambda p: known[name_of(p)])[:ANCHORS]
    timed = [*new.values(), *anchors]
    for source in {source_of(launch.kernel, plan.chip.target) for plan in timed for launch in plan.launches}:
        binary(source, plans[0].chip.target)
    with lock:
        times = times_us(timed)
        torch.cuda.empty_cache()
    scale = statistics.median([known[name] / times[name] for name in map(name_of, anchors)] or [1])
    return known | {name: float(f"{times[name] * scale:.4g}") for name in new}


def collect(rows: list[Row], known: Timings, explored: int, deadline: float, lock: Any) -> Timings:
    compiled: set[Hashable] = set()
    for row in (row for row in rows if time.time() < deadline):
        pieces = row.plans()
        before = known.get(row.text) or [{}] * len(pieces)
        known[row.text] = [
            extended(times, chosen(row, plans, compiled, explored), plans, lock)
            for times, plans in zip(before, pieces, strict=True)
        ]
    return known


def turns(rows: list[Row]) -> list[list[Row]]:
    """Problems that differ only in size share kernels, so they go to one process together."""
    alike = defaultdict(list)
    for row in rows:
        alike[row.family, re.sub(r" ([mnck]|size|groups|padding)=\S+", "", row.text)].append(row)
    runs = [each[first:][:ROWS_IN_TURN] for each in alike.values() for first in range(0, len(each), ROWS_IN_TURN)]
    return sorted(runs, key=lambda run: random.Random(run[0].text).random())


def main(held_out: bool = False, explored: int = 4, seconds: float = 3600, output: Path | None = None) -> None:
    """Times the problems to fit to, or those that are held out. No problem is begun after so many seconds."""
    path, card = HELD_OUT if held_out else FITTED, torch.cuda.get_device_name()
    earlier_card, timings = read_timings(path) if path.exists() else (card, {})
    if earlier_card != card:
        raise SystemExit(f"{path} has timings from an {earlier_card}: delete it to take new ones on this {card}")
    rows, deadline = [row for row in read_problems() if row.held_out == held_out], time.time() + seconds
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(mp_context=context) as pool:
        rest = explored, deadline, manager.Lock()
        jobs = [
            pool.submit(collect, run, {row.text: timings[row.text] for row in run if row.text in timings}, *rest)
            for run in turns(rows)
        ]
        for job in as_completed(jobs):
            if job.exception():
                print(f"some problems failed: {job.exception()!r}")
            else:
                timings |= job.result()
    write_timings(output := output or path, card, timings)
    print(f"{output} has {sum(len(each) for pieces in timings.values() for each in pieces)} timings")
    print(f"of {sum(row.text in timings for row in rows)} of these {len(rows)} problems, and {len(timings)} in all")


if __name__ == "__main__":
    typer.run(main)

"""Compiles all that a function's calls need at once, where each call would otherwise compile its own in turn."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from tilewright.ops.kernel_call import KernelCall, deferring


def _compile(calls: Sequence[KernelCall]) -> None:
    wanted, console = [(call.engine, plan) for call in calls for plan in call.needed_plans()], Console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    with (
        Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress,
        ThreadPoolExecutor(os.cpu_count()) as pool,
    ):
        task, loading = progress.add_task("tilewright: compiling", total=len(wanted)), {}
        # Tracing needs Python's lock and compiling does not, so this thread traces while the others compile.
        for engine, plan in wanted:
            for launch in plan.launches:
                if (key := (engine, launch.kernel)) not in loading:
                    loading[key] = pool.submit(engine.load, [launch.kernel])
            loading[key].add_done_callback(lambda _: progress.advance(task))
        for each in loading.values():
            each.result()


def compile_ahead(run: Callable[[], None]) -> None:
    with deferring() as deferred:
        run()
    _compile(calls := list(dict.fromkeys(deferred)))
    # Tuning needs real operands.
    if any(call.will_tune for call in calls):
        run()

"""`tilewright bundle`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tilewright import release
from tilewright.cli import outputs
from tilewright.cli.problems import Problems, files
from tilewright.cli.problems.case import case_of
from tilewright.kernels.core.plan import Plan
from tilewright.kernels.norms.plan import NormPlan
from tilewright.lang import Kernel
from tilewright.planning import store
from tilewright.planning.bundled import plans_file, structure_key
from tilewright.planning.candidates import candidates
from tilewright.problem import AnyProblem
from tilewright.records import as_cells
from tilewright.runtime import bundle
from tilewright.runtime.binaries import binaries
from tilewright.runtime.engines import trial_kernel
from tilewright.targets import Chip
from tilewright.targets.nvidia import compiler
from tilewright.targets.toolchains import source_of


def _plans(piece: AnyProblem, chip: Chip, tuned_on: Sequence[Chip]) -> list[Plan]:
    """The cost model's choice, which an untuned card and the deterministic mode take, and then the stored winners."""
    choice, *others = candidates(piece, chip, uses_store=False)
    winners = [(each.kernel, each.config) for tuned in tuned_on if (each := store.load(choice.problem, tuned))]
    return [choice, *(plan for plan in others if (plan.kernel, plan.config) in winners)]


def _timed_layers(problems: Problems, chip: Chip, chips: Sequence[Chip]) -> dict[str, bytes]:
    """The files that say whether `enable` takes these problems or leaves them with PyTorch."""
    plans = (each.plan_on(chip) for each in problems.fixed)
    known = {case.text for case in problems.short} | {
        repr(each.problem.tensors) for each in plans if isinstance(each, NormPlan)
    }

    def is_known(settings: dict[str, Any]) -> bool:
        return (settings.get("tensors") or case_of(files.reported(as_cells(settings))).text) in known

    return store.layer_files(chips, lambda layer: all(map(is_known, layer["problems"])))


def run_bundle(problems: Problems, chip: Chip, folder: Path) -> None:
    """Nothing is written until all has compiled."""
    outputs.check_new_folder(folder)
    cases = {case.name: case for case in problems.cases}
    # Tuning goes by a card's name, and cards of several names plan alike, as the H100 and the H200 do.
    tuned_on = [replace(chip, name=name, sms=sms) for name, sms in store.chips()]
    alike = [each for each in tuned_on if each.sms == chip.sms]
    pieces = (each for case in outputs.with_progress(cases) for each in case.operation.pieces_on(case.problem, chip))
    by_piece = [_plans(piece, chip, alike) for piece in pieces]
    plans, planned = [*itertools.chain(*by_piece)], [first.problem for first, *_ in by_piece]

    kernels: list[Kernel] = [trial_kernel(), *(launch.kernel for plan in plans for launch in plan.launches)]
    for call in problems.fixed:
        with files.at(outputs.shortened(call.name)):
            kernels += (launch.kernel for launch in call.launches(chip))
    codes = binaries((source_of(kernel, chip.target) for kernel in kernels), chip.target)

    contents = {bundle.binary_name(source): code for source, code in codes.items()}
    winners = dict(store.winner_file(each, tuned) for each in planned for tuned in alike if store.load(each, tuned))
    contents |= dict(map(plans_file, by_piece)) | winners | _timed_layers(problems, chip, alike)
    index = bundle.Index(
        release=release.VERSION,
        target=chip.target,
        multiprocessors=chip.sms,
        cuda=compiler.version()[0] if chip.vendor == "nvidia" else 0,
        checksums={name: bundle.checksum(each) for name, each in contents.items()},
        structures=sorted({*map(structure_key, plans)}),
    )
    outputs.write_folder(folder, contents | {bundle.INDEX: index.as_file()})

    console, count = outputs.console(), len(cases) + len(problems.fixed)
    made_for = f"{chip.target} with {chip.sms} multiprocessors"
    console.print(f"Wrote {folder} for {made_for}: {count} problems, {len(codes)} binaries, {len(winners)} winners")
    for other in (each for each in tuned_on if each.sms != chip.sms):
        if any(store.load(each, other) for each in planned):
            console.print(f"The winners for {other.name} are left out: it has {other.sms} multiprocessors, for --sms")

"""`tilewright compile`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path

from tilewright.cli import outputs
from tilewright.cli.problems import Case
from tilewright.planning.manifest import manifest
from tilewright.problem import Tensor
from tilewright.runtime.binaries import binaries
from tilewright.targets import Chip, named_chip
from tilewright.targets.toolchains import source_of, toolchain

MANIFEST = "launches.json"


def _files(case: Case, chip: Chip) -> dict[str, bytes]:
    plans, tools = [each[0] for each in case.plans(chip)], toolchain(chip.target)
    sources = [source_of(launch.kernel, chip.target) for plan in plans for launch in plan.launches]
    output = case.arrays.get("out", case.result)
    arrays = [*case.operands, Tensor("output", output.dtype, output.shape, output.strides)]
    described = manifest(plans, arrays, {"alpha": case.op_call.alpha, "beta": case.op_call.beta})
    codes = binaries(sources, chip.target)
    files: dict[str, bytes] = {}
    for launch, source in zip(described["launches"], sources, strict=True):
        stem = f"{list(codes).index(source)}_{launch['kernel']}"
        launch["source"], launch["binary"] = stem + tools.source_suffix, stem + tools.binary_suffix
        files |= {launch["source"]: source.encode(), launch["binary"]: codes[source]}
    return files | {MANIFEST: (json.dumps({"problem": case.text} | described, indent=1) + "\n").encode()}


def run_compile(cases: Sequence[Case], target: str, folder: Path) -> None:
    """Nothing is written until all has compiled."""
    chip = named_chip(target)
    if folder.exists() and any(folder.iterdir()):
        raise ValueError(f"{folder} is not empty: name a new folder")
    contents = [_files(case, chip) for case in outputs.with_progress({case.name: case for case in cases})]
    for number, (case, files) in enumerate(zip(cases, contents, strict=True), 1):
        # Numbers, since a name from a file might lead anywhere.
        own = folder / str(number) if len(cases) > 1 else folder
        own.mkdir(parents=True, exist_ok=True)
        for name, data in files.items():
            (own / name).write_bytes(data)
        outputs.console().print(f"Wrote {own / MANIFEST} and its kernels, for {case.name}")

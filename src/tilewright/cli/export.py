"""`tilewright compile`."""

from __future__ import annotations

import json
from pathlib import Path

from tilewright.cli import problems
from tilewright.planning import preferences
from tilewright.planning.candidates import candidates
from tilewright.planning.manifest import manifest
from tilewright.runtime.binaries import binaries
from tilewright.runtime.engines import source_of
from tilewright.targets import named_chip
from tilewright.targets.toolchains import toolchain

MANIFEST = "launches.json"


def run_compile(problem: str, target: str, folder: Path) -> None:
    chip, (pieces, arrays) = named_chip(target), problems.parse(problem)
    if folder.exists() and any(folder.iterdir()):
        raise ValueError(f"{folder} is not empty: name a new folder")
    plans = [candidates(piece, chip, preferences.current.forced_for(piece))[0] for piece in pieces]
    sources = [source_of(launch.kernel, target) for plan in plans for launch in plan.launches]
    codes, tools, described = binaries(sources, target), toolchain(target), manifest(plans, arrays)

    folder.mkdir(parents=True, exist_ok=True)
    for launch, source in zip(described["launches"], sources, strict=True):
        stem = f"{list(codes).index(source)}_{launch['kernel']}"
        launch["source"], launch["binary"] = stem + tools.source_suffix, stem + tools.binary_suffix
        (folder / launch["source"]).write_text(source)
        (folder / launch["binary"]).write_bytes(codes[source])
    (folder / MANIFEST).write_text(json.dumps({"problem": problem} | described, indent=1) + "\n")
    print(f"Wrote {folder / MANIFEST}, which launches {', '.join(each['binary'] for each in described['launches'])}")

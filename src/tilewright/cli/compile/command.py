"""`tilewright compile`."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from tilewright.cli import outputs
from tilewright.cli.compile.c_source import Compiled, Function, c_files
from tilewright.cli.problems import Case
from tilewright.planning.manifest import manifest
from tilewright.problem import Tensor
from tilewright.runtime.binaries import binaries
from tilewright.targets import Chip
from tilewright.targets.toolchains import source_of, toolchain

MANIFEST = "launches.json"


def _function(case: Case, name: str, chip: Chip) -> Function:
    output = case.arrays.get("out", case.result)
    arrays = [*case.operands, Tensor("output", output.dtype, output.shape, output.strides)]
    numbers = {"alpha": case.op_call.alpha, "beta": case.op_call.beta}
    return Function(name, case, [each[0] for each in case.plans(chip)], arrays, numbers)


def _own_files(function: Function, compiled: Mapping[str, Compiled], target: str) -> dict[str, bytes]:
    sources, tools = [source_of(launch.kernel, target) for _, launch in function.launches], toolchain(target)
    described, distinct = manifest(function.plans, function.arrays, function.numbers), [*dict.fromkeys(sources)]
    files: dict[str, bytes] = {}
    for launch, source in zip(described["launches"], sources, strict=True):
        stem = f"{distinct.index(source)}_{launch['kernel']}"
        launch["source"], launch["binary"] = stem + tools.source_suffix, stem + tools.binary_suffix
        files |= {launch["source"]: source.encode(), launch["binary"]: compiled[source].code}
    return files | {MANIFEST: (json.dumps({"problem": function.case.text} | described, indent=1) + "\n").encode()}


def run_compile(cases: Sequence[Case], chip: Chip, folder: Path, prefix: str = "tw") -> None:
    """Nothing is written until all has compiled."""
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", prefix):
        raise ValueError(f"--prefix must be a name in C, of letters, digits and underscores, not {prefix!r}")
    outputs.check_new_folder(folder)
    # Functions and folders go by number, since a name from a file might be code, or lead anywhere.
    numbered = enumerate(outputs.with_progress({case.name: case for case in cases}), 1)
    functions = [_function(case, f"{prefix}_{case.operation.name}_{number}", chip) for number, case in numbered]
    launches = (launch for function in functions for _, launch in function.launches)
    kernels = {source_of(launch.kernel, chip.target): launch.kernel for launch in launches}
    compiled = {source: Compiled(kernels[source], code) for source, code in binaries(kernels, chip.target).items()}
    files = c_files(functions, compiled, prefix) if chip.vendor == "nvidia" else {}
    written = [f"{folder / 'kernels.c'} and its header, with a function for each problem"] if files else []
    for number, function in enumerate(functions, 1):
        own = f"{number}/" if len(cases) > 1 else ""
        files |= {own + name: data for name, data in _own_files(function, compiled, chip.target).items()}
        written.append(f"{folder / own / MANIFEST} and its kernels, for {function.case.name}")
    outputs.write_folder(folder, files)
    for each in written:
        outputs.console().print(f"Wrote {each}")

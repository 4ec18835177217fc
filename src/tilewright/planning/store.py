"""The results of tuning: one small JSON file for each chip and problem, so that processes never contend.

The format's version is in the folder's name too, so no release overwrites a file that it cannot read.
"""

from __future__ import annotations

import json
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import Any

from tilewright.planning import preferences
from tilewright.problem import AnyProblem, WeightGradient, as_gemm
from tilewright.runtime import bundle, cache
from tilewright.targets import Chip

VERSION = 1

_DAMAGE = ValueError, KeyError, TypeError, RecursionError

# By path, the files that the cache could not take. This process still uses them, and tries again at each save.
_unwritten: dict[Path, bytes] = {}


@dataclass(frozen=True)
class Winner:
    kernel: str
    config: dict[str, Any]
    measured_us: float


@dataclass(frozen=True)
class Times:
    """The time that a convolution takes on our tuned kernels, and on PyTorch's."""

    ours_us: float
    pytorch_us: float


def _named(chip: Chip) -> dict[str, str]:
    return {"chip": f"{chip.name}, {chip.sms} SMs"}


def _subject(given: AnyProblem, chip: Chip) -> dict[str, Any]:
    """What a winner holds for. Its text names the file, so a new field may appear only for problems that use it."""
    problem = as_gemm(given)
    tensors = {"input": problem.input, "weight": problem.weight, "output": problem.output}
    optional = {
        "groups": problem.groups > 1 and problem.groups,
        "fp16_sums": problem.allows_fp16_sums,
        "winograd": problem.allows_winograd,
        "flipped": problem.flipped,
        "upsampling": problem.upsampling,
        "prologue": problem.prologue and problem.prologue.tuning_key(),
        "rows": problem.weight.rows,
        "interleaved": problem.interleaving and problem.interleaving.phases,
        "gradient_of": isinstance(given, WeightGradient) and _subject(given.layer, chip),
        "blocks": {tensor.name: tensor.block for tensor in problem.operands if tensor.block},
    }
    return {
        **{name: value for name, value in optional.items() if value},
        **_named(chip),
        **{role: [t.dtype, t.shape, t.strides, t.alignment_bytes, t.batch] for role, t in tensors.items()},
        **problem.epilogue.tuning_key(),
        "stride": problem.stride,
        "padding": problem.padding,
        "dilation": problem.dilation,
        "padding_mode": problem.padding_mode,
        "tf32": problem.allows_tf32,
    }


def _file_name(kind: str, subject: dict[str, Any]) -> str:
    return f"{kind}/v{VERSION}/{cache.digest(json.dumps(subject, sort_keys=True))}.json"


def _contents(name: str) -> bytes:
    """A bundle comes first. A strict one has no kernels for the winners in the cache."""
    bundled = bundle.current and bundle.current.read(name)
    if bundled or bundle.is_strict():
        return bundled or b""
    return _unwritten.get(cache.folder() / name) or cache.read(name) or b""


def _read(name: str) -> Any:
    return json.loads(_contents(name))


def _waiting() -> list[Path]:
    return [path for path in list(_unwritten) if path.is_relative_to(cache.folder())]


def _write(name: str, record: dict[str, Any]) -> None:
    _unwritten[cache.folder() / name] = json.dumps({"version": VERSION} | record).encode()
    for path in _waiting():
        if (contents := _unwritten.get(path)) and cache.write(str(path.relative_to(cache.folder())), contents):
            _unwritten.pop(path, None)


def load(problem: AnyProblem, chip: Chip) -> Winner | None:
    """None if there is no file, or a damaged one."""
    name = _file_name("tuning", _subject(problem, chip))
    try:
        winner = Winner(**_read(name)["winner"])
        is_whole = isinstance(winner.kernel, str) and isinstance(winner.config, dict)
        return winner if is_whole and 0 < winner.measured_us < math.inf else None
    except _DAMAGE:
        return None


def save(problem: AnyProblem, chip: Chip, winner: Winner) -> None:
    subject = _subject(problem, chip)
    _write(_file_name("tuning", subject), {"problem": subject, "winner": asdict(winner)})
    preferences.notice_new_winner()


def load_times(layer: dict[str, Any], chip: Chip) -> Times | None:
    """None if there is no file, or a damaged one."""
    name = _file_name("layers", layer | _named(chip))
    try:
        times = Times(**_read(name)["times"])
        return times if all(0 < each < math.inf for each in astuple(times)) else None
    except _DAMAGE:
        return None


def save_times(layer: dict[str, Any], chip: Chip, times: Times) -> None:
    subject = layer | _named(chip)
    _write(_file_name("layers", subject), {"layer": subject, "times": asdict(times)})
    preferences.notice_new_winner()


def load_config(kernel: dict[str, Any], chip: Chip) -> int | None:
    """The index of the config that won for a user's kernel. None if there is no file, or a damaged one."""
    name = _file_name("kernels", kernel | _named(chip))
    try:
        return operator.index(_read(name)["winner"])
    except _DAMAGE:
        return None


def save_config(kernel: dict[str, Any], chip: Chip, winner: int, measured_us: list[float]) -> None:
    subject = kernel | _named(chip)
    _write(_file_name("kernels", subject), {"kernel": subject, "winner": winner, "measured_us": measured_us})


def _subjects(kind: str, field: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name of each whole file of a kind in the cache, with what it holds for."""
    for path in sorted(cache.listing(f"{kind}/v{VERSION}/*.json")):
        with suppress(*_DAMAGE):
            subject = _read(name := path.relative_to(cache.folder()).as_posix())[field]
            if _file_name(kind, subject) == name:
                yield name, subject


def chips() -> list[tuple[str, int]]:
    """The name and the count of SMs of each chip that has tuning results."""
    texts = {subject["chip"] for _, subject in (*_subjects("tuning", "problem"), *_subjects("layers", "layer"))}
    return [(name, int(sms)) for name, _, sms in (text.removesuffix(" SMs").rpartition(", ") for text in sorted(texts))]


def winner_file(problem: AnyProblem, chip: Chip) -> tuple[str, bytes]:
    return (name := _file_name("tuning", _subject(problem, chip))), _contents(name)


def layer_files(chips: Sequence[Chip], is_wanted: Callable[[dict[str, Any]], bool]) -> dict[str, bytes]:
    names = {_named(chip)["chip"] for chip in chips}
    return {
        name: _contents(name)
        for name, layer in _subjects("layers", "layer")
        if layer["chip"] in names and is_wanted(layer)
    }


def has_unwritten() -> bool:
    return bool(_waiting())

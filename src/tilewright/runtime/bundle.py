"""A bundle: a folder of binaries, plans and tuning results that were made ahead of time. A process only reads it.

Its index has a checksum for itself and for each file. Those find damage. Whoever names the folder trusts its writer.
"""

from __future__ import annotations

import hashlib
import json
import os
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from tilewright import release
from tilewright.runtime import cache
from tilewright.targets import Chip

VERSION, INDEX = 1, "bundle.json"

VARIABLE, STRICT_VARIABLE = "TILEWRIGHT_BUNDLE", "TILEWRIGHT_STRICT_BUNDLE"


class Miss(RuntimeError):
    """A strict bundle lacks something, or cannot be used at all."""


@dataclass(frozen=True)
class Index:
    """`cuda` is the major version that NVIDIA's driver needs, or 0. For `structures`, see planning/bundled.py."""

    release: str
    target: str
    multiprocessors: int
    cuda: int
    checksums: dict[str, str]
    structures: list[str]

    def as_file(self) -> bytes:
        return json.dumps({"version": VERSION, "checksum": self.checksum} | asdict(self), indent=1).encode() + b"\n"

    @property
    def checksum(self) -> str:
        return checksum(json.dumps(asdict(self), sort_keys=True).encode())


def checksum(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()


def binary_name(source: str) -> str:
    """Unlike the cache's, it does not depend on the compiler, which the reader may lack."""
    return f"binaries/{cache.digest(source)}.bin"


def _parsed(contents: bytes) -> Index | str:
    """The index, or else why this release cannot use it."""
    try:
        fields = dict(json.loads(contents))
        if (version := fields.pop("version")) != VERSION:
            return f"its format has version {version!r}, and this release reads version {VERSION}"
        stated, index = fields.pop("checksum"), Index(**fields)
    except (ValueError, TypeError, KeyError, RecursionError):
        return f"its {INDEX} is damaged"
    if stated != index.checksum:
        return f"its {INDEX} is damaged"
    is_ours = index.release == release.VERSION
    return index if is_ours else f"it is for tilewright {index.release}, and this is {release.VERSION}"


class Bundle:
    """If it `is_strict`, whatever it lacks is an error. Otherwise the first miss is a warning."""

    def __init__(self, folder: str | os.PathLike[str], is_strict: bool) -> None:
        self.folder, self.is_strict = Path(folder).absolute(), is_strict
        self._has_warned = False

    @cached_property
    def _contents(self) -> Index | str:
        try:
            return _parsed((self.folder / INDEX).read_bytes())
        except OSError as error:
            raise ValueError(f"{self.folder} is no bundle: its {INDEX} cannot be read ({error.strerror})") from None

    @property
    def index(self) -> Index | None:
        """None if it is damaged, or another release's. Raises ValueError if the folder has none."""
        return self._contents if isinstance(self._contents, Index) else None

    def why_unusable(self, chip: Chip | None = None, newest_cuda: int | None = None) -> str | None:
        if isinstance(index := self._contents, str):
            return index
        if chip and (index.target, index.multiprocessors) != (chip.target, chip.sms):
            made_for = f"{index.target} with {index.multiprocessors} multiprocessors"
            return f"it is for {made_for}, and {chip.name} needs --target {chip.target} --sms {chip.sms}"
        if newest_cuda and index.cuda > newest_cuda:
            return f"it was compiled for CUDA {index.cuda}, and the driver is for CUDA {newest_cuda}"
        return None

    def complain(self, fault: str) -> None:
        message = f"tilewright's bundle in {self.folder} {fault}"
        if self.is_strict:
            raise Miss(message)
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{message}. What it does not give is compiled as usual", stacklevel=1)

    @property
    def checksums(self) -> Mapping[str, str]:
        return self.index.checksums if self.index else {}

    def whole(self, name: str) -> bytes | None:
        """A listed file's contents, unless it is damaged or cannot be read."""
        try:
            contents = (self.folder / name).read_bytes()
        except OSError:
            return None
        return contents if checksum(contents) == self.checksums[name] else None

    def read(self, name: str) -> bytes | None:
        if name not in self.checksums:
            return None
        if (contents := self.whole(name)) is None:
            self.complain(f"has a file that is damaged or cannot be read, {name}")
        return contents


def _from_environment() -> Bundle | None:
    strict = os.environ.get(STRICT_VARIABLE)
    return Bundle(folder, bool(strict)) if (folder := strict or os.environ.get(VARIABLE)) else None


current = _from_environment()


def is_strict() -> bool:
    return bool(current and current.is_strict)

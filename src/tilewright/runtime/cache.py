"""The folder that holds binaries and tuning results. Several processes may share it."""

from __future__ import annotations

import hashlib
import os
import tempfile
import warnings
from pathlib import Path


def folder() -> Path:
    if chosen := os.environ.get("TILEWRIGHT_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tilewright"


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def read(name: str) -> bytes | None:
    try:
        return (folder() / name).read_bytes()
    except OSError:
        return None


def write(name: str, contents: bytes) -> None:
    """Writes a whole file or none of it. A cache that cannot be written costs only time, so that is a warning."""
    path = folder() / name
    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch) / path.name
            draft.write_bytes(contents)
            draft.replace(path)
    except OSError as error:
        warnings.warn(f"tilewright cannot write to its cache in {folder()}: {error.strerror}", stacklevel=1)

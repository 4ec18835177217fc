"""The folder that holds binaries and tuning results. A user's processes may share it."""

from __future__ import annotations

import hashlib
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO


def folder() -> Path:
    if chosen := os.environ.get("TILEWRIGHT_CACHE"):
        return Path(chosen)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tilewright"
    except RuntimeError:
        # A container may run as a user who has no home folder.
        return Path(tempfile.gettempdir()) / f"tilewright-{os.geteuid() if hasattr(os, 'geteuid') else 'cache'}"


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def read(name: str) -> bytes | None:
    """Binaries get run, so a file that another user has planted counts as missing."""
    try:
        with (folder() / name).open("rb") as file:
            is_trusted = not hasattr(os, "geteuid") or os.fstat(file.fileno()).st_uid in (0, os.geteuid())
            return file.read() if is_trusted else None
    except OSError:
        return None


@contextmanager
def _draft(name: str) -> Iterator[IO[bytes]]:
    """A new file beside this one, which only its user can read. It is removed unless it is renamed."""
    for each in reversed(Path(name).parents):
        (folder() / each).mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = tempfile.NamedTemporaryFile(dir=(folder() / name).parent, suffix=".draft", delete=False)  # noqa: SIM115
    try:
        with draft:
            yield draft
    finally:
        Path(draft.name).unlink(missing_ok=True)


def _complaint(error: OSError) -> str:
    return f"tilewright cannot write to its cache in {folder()} ({error.strerror}): mend that, or set TILEWRIGHT_CACHE"


def write(name: str, contents: bytes) -> bool:
    """Writes a whole file or none of it. A cache that cannot be written costs only time, so that is a warning."""
    try:
        with _draft(name) as draft:
            draft.write(contents)
            draft.flush()
            os.fsync(draft.fileno())
            draft.close()
            os.replace(draft.name, folder() / name)
    except OSError as error:
        warnings.warn(_complaint(error), stacklevel=1)
        return False
    return True


def mark_used(name: str) -> None:
    """A file's time of change is that of its last use, since many disks keep no time of access."""
    with suppress(OSError):
        os.utime(folder() / name)


def listing(pattern: str) -> dict[Path, os.stat_result]:
    """The files that match, but for any that another process removes meanwhile."""
    found = {}
    for path in folder().glob(pattern):
        with suppress(FileNotFoundError):
            found[path] = path.stat()
    return found


def evict(pattern: str, most_bytes: int) -> None:
    """Removes the least recently used of the files that match, until the rest fit."""
    total_bytes = 0
    for path, facts in sorted(listing(pattern).items(), key=lambda each: -each[1].st_mtime_ns):
        if (total_bytes := total_bytes + facts.st_size) > most_bytes:
            with suppress(OSError):
                path.unlink()


def why_unwritable() -> str | None:
    try:
        with _draft("trial") as draft:
            draft.write(b"trial")
    except OSError as error:
        return _complaint(error)
    return None

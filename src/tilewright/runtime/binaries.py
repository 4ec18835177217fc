"""Compiled kernels, kept on disk under a key that covers the source, the compiler and its options, up to a limit."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from tilewright.runtime import cache
from tilewright.targets.toolchains import toolchain

_CHECKSUM_BYTES = hashlib.sha256().digest_size

DEFAULT_LIMIT_MIB = 256

# Only files of our own naming are ever removed.
FILES = f"binaries/{'[0-9a-f]' * 32}.bin"

_background = ThreadPoolExecutor(os.cpu_count())
_begun: dict[tuple[str, str], Future[bytes]] = {}


def limit_bytes() -> int:
    text = os.environ.get("TILEWRIGHT_CACHE_MIB") or str(DEFAULT_LIMIT_MIB)
    if not text.isdecimal():
        raise ValueError(f"TILEWRIGHT_CACHE_MIB must be a whole number of MiB, not {text!r}")
    return int(text) << 20


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def binary(source: str, target: str) -> bytes:
    name = f"binaries/{cache.digest(source, *toolchain(target).identity(target))}.bin"
    # A file is a checksum and then the code, so that a damaged or misplaced one is compiled again, and never loaded.
    stored = cache.read(name) or b""
    checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if _checksum(name, code) == checksum:
        cache.mark_used(name)
        return code
    most_bytes, code = limit_bytes(), toolchain(target).compile(source, target).code
    if cache.write(name, _checksum(name, code) + code):
        cache.evict(FILES, most_bytes)
    return code


def begin(source: str, target: str) -> None:
    """Starts to compile on another thread, for a later call of `binaries`."""
    if (source, target) not in _begun:
        _begun[source, target] = _background.submit(binary, source, target)


def _finished(source: str, target: str) -> bytes:
    return begun.result() if (begun := _begun.pop((source, target), None)) else binary(source, target)


def binaries(sources: Iterable[str], target: str) -> dict[str, bytes]:
    """Compiles in parallel: the compilers run without Python's lock."""
    distinct = list(dict.fromkeys(sources))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(distinct, pool.map(lambda source: _finished(source, target), distinct), strict=True))

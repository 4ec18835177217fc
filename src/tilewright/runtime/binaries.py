"""Compiled kernels, kept on disk under a key that covers the source, the compiler and its options."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from tilewright.runtime import cache
from tilewright.targets.toolchains import toolchain

_CHECKSUM_BYTES = hashlib.sha256().digest_size

_background = ThreadPoolExecutor(os.cpu_count())
_begun: dict[tuple[str, str], Future[bytes]] = {}


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def binary(source: str, target: str) -> bytes:
    name = f"binaries/{cache.digest(source, *toolchain(target).identity(target))}.bin"
    # A file is a checksum and then the code, so that a damaged or misplaced one is compiled again, and never loaded.
    stored = cache.read(name) or b""
    checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if _checksum(name, code) != checksum:
        code = toolchain(target).compile(source, target).code
        cache.write(name, _checksum(name, code) + code)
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

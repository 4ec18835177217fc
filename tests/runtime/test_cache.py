"""The cache when things go wrong. Results come from real binaries: a card's, or Vortex's, which run on a model."""

import errno
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import ROOT, Place, python

import tilewright as tw
from tilewright.cli import doctor
from tilewright.ops.execute import call
from tilewright.planning import store
from tilewright.runtime import binaries, cache
from tilewright.runtime.engines import gpu

# For other processes. `tune(rows)` stores a winner as the autotuner would, and `tuned(rows)` finds its time.
HELPERS = """
import os, signal, sys, warnings
import numpy as np
import tilewright as tw
from tilewright.planning import store
from tilewright.runtime.binaries import binary

def plans(rows):
    return tw.explain(tw.matmul, np.empty((rows, 8), np.float32), np.empty((8, 8), np.float32))

def tune(rows, time_us):
    plan = plans(rows)[-1]
    store.save(plan.problem, plan.chip, store.Winner(plan.kernel, plan.config, time_us))

def tuned(rows):
    return plans(rows)[0].measured_us

def compiled():
    with tw.emulate(target := os.environ["TARGET"]):
        return binary(plans(8)[0].source, target)
"""
exec(HELPERS, helpers := {})
tune, tuned, compiled = (helpers[name] for name in ("tune", "tuned", "compiled"))


def elsewhere(script, **environment):
    return python("-c", HELPERS + script, cwd=ROOT, **environment)


@pytest.fixture(autouse=True, params=["vortex8", pytest.param("gpu", marks=pytest.mark.gpu)])
def where(request, monkeypatch):
    monkeypatch.setenv("TARGET", gpu(0).chip.target if request.param == "gpu" else request.param)
    return request.param


@pytest.fixture
def check_product(where, monkeypatch):
    if where != "gpu":
        from vortex_model import as_binaries

        as_binaries(monkeypatch)

    def check(alpha=1):
        # A process reads each binary only once, so it must forget what it has loaded.
        gpu.cache_clear()
        call._prepare.cache_clear()
        a = torch.arange(64.0).reshape(8, 8)
        with Place(where) as place:
            assert torch.equal(tw.matmul(a.to(place.device), a.to(place.device), alpha=alpha).cpu(), alpha * a @ a)

    return check


def test_a_writer_killed_midway_leaves_the_old_file_whole(empty_cache, check_product):
    tune(1, 5.0)
    for write in ("tune(1, 7.0)", "tune(2, 7.0)", "compiled()"):
        killer = "os.fsync = lambda file: (os.ftruncate(file, 20), os.kill(os.getpid(), signal.SIGKILL))\n"
        assert elsewhere(killer + write).returncode == -signal.SIGKILL
    assert (tuned(1), tuned(2)) == (5.0, None)
    check_product()


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-9],
        lambda data: data[:200] + bytes(len(data) - 200),
        lambda data: data[::-1],
    ],
    ids=["empty", "truncated", "zeroed", "garbled"],
)
def test_damaged_files_are_made_again(empty_cache, check_product, damage):
    check_product()
    tune(1, 5.0)
    (binary,), (winner,) = empty_cache.glob("binaries/*"), empty_cache.glob("tuning/*/*")
    whole = binary.read_bytes()
    tune(2, 6.0)
    for file in (binary, winner):
        file.write_bytes(damage(file.read_bytes()))
    check_product()
    assert binary.read_bytes() == whole
    assert (tuned(1), tuned(2)) == (None, 6.0)
    tune(1, 7.0)
    assert tuned(1) == 7.0


def test_a_binary_under_another_name_is_not_loaded(empty_cache, check_product):
    check_product(alpha=2)
    (other,) = empty_cache.glob("binaries/*")
    check_product()
    (own,) = set(empty_cache.glob("binaries/*")) - {other}
    shutil.copy(other, own)
    check_product()
    assert own.read_bytes() != other.read_bytes()


def test_a_read_only_folder_is_read_and_only_warns(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("TILEWRIGHT_CACHE", folder)
        tune(1, 5.0)
        code = compiled()
        for path in (Path(folder), *Path(folder).rglob("*")):
            path.chmod(0o555)
        # Permissions do not stop root.
        done = elsewhere(
            "compiled(); os.geteuid() or os.seteuid(65534); tune(2, 6.0); print(tuned(1), tuned(2), len(compiled()))"
        )
    assert done.stdout.split() == ["5.0", "6.0", str(len(code))], done.stderr
    assert "cannot write to its cache" in done.stderr


def test_a_full_disk_loses_no_tuning(empty_cache, check_product, monkeypatch):
    def full(file):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    tune(1, 5.0)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        for write in (check_product, lambda: tune(2, 6.0)):
            with pytest.warns(UserWarning, match="No space left"):
                write()
    assert (tuned(1), tuned(2), store.has_unwritten()) == (5.0, 6.0, True)
    assert not list(empty_cache.rglob("*.draft"))
    tune(3, 7.0)
    assert elsewhere("print(tuned(1), tuned(2), tuned(3))").stdout.split() == ["5.0", "6.0", "7.0"]


def test_eight_processes_at_once(empty_cache, check_product):
    script = """
warnings.simplefilter("error")
print(flush=True)
input()
compiled()
for turn in range(20):
    tune(100 * int(sys.argv[1]) + turn, turn + 1.0)
    tune(1, float(sys.argv[1]))
    assert tuned(1) in range(1, 9)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"PYTHONPATH": str(ROOT / "src")}}
    workers = [subprocess.Popen([sys.executable, "-c", HELPERS + script, str(each)], **pipes) for each in range(1, 9)]
    for worker in workers:
        worker.stdout.readline()
    for worker in workers:
        os.write(worker.stdin.fileno(), b"\n")
    for worker in workers:
        worker.communicate()
    assert [worker.returncode for worker in workers] == [0] * 8
    assert all(tuned(100 * each + turn) == turn + 1 for each in range(1, 9) for turn in range(20))
    check_product()


def test_the_cache_is_private_and_holds_no_pickle(empty_cache):
    assert elsewhere("os.umask(0); tune(1, 5.0); compiled()").returncode == 0
    for path in (empty_cache, *empty_cache.rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)
    binary, winner = sorted(path for path in empty_cache.rglob("*") if path.is_file())
    assert binary.read_bytes()[32:].startswith(b"\x7fELF")
    assert json.loads(winner.read_text())["version"] == 1


def test_another_users_file_counts_as_missing(empty_cache, monkeypatch):
    cache.write("planted", b"code")
    if os.geteuid() == 0:
        os.chown(empty_cache / "planted", 65534, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 65534)
    assert cache.read("planted") is None


def test_the_least_recently_used_binaries_are_evicted_and_nothing_else(empty_cache, monkeypatch):
    made = []
    tools = SimpleNamespace(identity=lambda target: "", compile=lambda source, target: made.append(source) or code)
    code = SimpleNamespace(code=bytes(400_000))
    monkeypatch.setattr(binaries, "toolchain", lambda target: tools)
    monkeypatch.setenv("TILEWRIGHT_CACHE_MIB", "1")
    tune(1, 5.0)
    cache.write("binaries/notes.bin", bytes(2**21))
    for source in "abacab":
        assert binaries.binary(source, "sm90") == code.code
        # A file's times are coarse.
        time.sleep(0.02)
    assert (made, len(cache.listing(binaries.FILES))) == ([*"abcb"], 2)
    assert (tuned(1), len(cache.read("binaries/notes.bin"))) == (5.0, 2**21)
    assert "2 binaries in 0.8 of at most 1 MiB, and 1 tuning results" in doctor._cache(has_bundle=False)
    monkeypatch.setenv("TILEWRIGHT_CACHE_MIB", "1 GB")
    with pytest.raises(ValueError, match="TILEWRIGHT_CACHE_MIB must be a whole number"):
        binaries.binary("d", "sm90")

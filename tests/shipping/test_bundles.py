"""Bundles: on a fake driver, on a card that loads anything, and on the GPU."""

import re
import shutil
import stat
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from drivers import NO_COMPILER, launches, on_fake_driver
from support import command, enabled, forget_calls, python
from torch import nn

import tilewright as tw
from tilewright import release
from tilewright.cli import bundle as bundle_command
from tilewright.cli import doctor, problems
from tilewright.cli.bundle import run_bundle
from tilewright.ops.execute import saved_calls
from tilewright.planning import store
from tilewright.records import seen
from tilewright.runtime import arrays, bundle, engines
from tilewright.targets import H100

pytestmark = pytest.mark.nvrtc

LAYER = "conv2d n=2 c=64 k=64 size=20 taps=3"

# The arrays lie at fixed addresses, so that the launches of two processes can be compared.
CALLS = """
import numpy as np
arrays.NumPy.__init__ = lambda kind: vars(kind).update(library=np, address=lambda array: array.size << 20)
x, w = (np.ones(shape, np.float16).transpose(0, 3, 1, 2) for shape in ((2, 20, 20, 64), (64, 3, 3, 64)))
tw.conv2d(x, w)
"""
OTHER_CALLS = "tw.conv2d(x, w, activation='relu')\ntw.conv2d(x[:1], w, activation='relu')\n"


@pytest.fixture(autouse=True)
def no_bundle_afterwards():
    yield
    tw.use_bundle(None)


@pytest.fixture
def folder(tmp_path):
    run_bundle(problems.read_all([LAYER]), H100, tmp_path / "bundle")
    return tmp_path / "bundle"


def files_in(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


def test_a_strict_bundle_needs_no_compiler_and_no_cache_and_names_what_it_lacks(folder, tmp_path):
    usual, before = on_fake_driver(CALLS, cwd=tmp_path), files_in(folder)
    environment = {"TILEWRIGHT_STRICT_BUNDLE": str(folder), "TILEWRIGHT_CACHE": str(tmp_path / "cache")}
    done = on_fake_driver(NO_COMPILER + CALLS + OTHER_CALLS, cwd=tmp_path, **environment)
    assert launches(done.stderr) == launches(usual.stderr) != []
    assert re.search(r"Miss: .* lacks tw_\w+, for conv2d of input \(2, 64, 20, 20\) float16.*relu", done.stderr)
    assert files_in(folder) == before
    assert not (tmp_path / "cache").exists()
    assert all(each.stat().st_mode & stat.S_IROTH for each in (folder, *folder.rglob("*")))


def test_otherwise_the_first_miss_warns_and_is_compiled(folder, tmp_path):
    done = on_fake_driver(CALLS + OTHER_CALLS, cwd=tmp_path, TILEWRIGHT_BUNDLE=str(folder))
    assert (done.returncode, len(launches(done.stderr)), done.stderr.count("Warning: ")) == (0, 3, 1), done.stderr


@pytest.mark.parametrize(
    ("driver", "reason"),
    [({"FAKE_SMS": "114"}, "Fake H100 needs --target sm90 --sms 114"), ({"FAKE_CUDA": "11"}, "driver is for CUDA 11")],
)
def test_one_for_another_card_says_so(folder, tmp_path, driver, reason):
    done = on_fake_driver(CALLS, cwd=tmp_path, TILEWRIGHT_STRICT_BUNDLE=str(folder), **driver)
    assert re.search(f"Miss: .* is passed over: .*{reason}", done.stderr)


def edited(old, new):
    return lambda text: text.replace(old, new)


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda text: text[:-20], "is damaged"),
        (lambda text: "[]", "is damaged"),
        (edited('"multiprocessors": 132', '"multiprocessors": 114'), "is damaged"),
        (edited('"version": 1', '"version": 2'), "its format has version 2"),
    ],
)
def test_an_index_that_cannot_be_read_is_passed_over(folder, edit, reason):
    (index := folder / "bundle.json").write_text(edit(index.read_text()))
    with pytest.raises(RuntimeError, match=reason):
        tw.use_bundle(folder, strict=True)
    assert bundle.current is None
    with pytest.warns(UserWarning, match=f"passed over: .*{reason}"):
        tw.use_bundle(folder)


def test_another_release_passes_it_over(folder, monkeypatch):
    monkeypatch.setattr(release, "VERSION", "99")
    with pytest.warns(UserWarning, match=f"it is for tilewright {tw.__version__}, and this is 99"):
        tw.use_bundle(folder)


def test_a_folder_that_is_no_bundle_and_one_that_is_in_the_way(folder, tmp_path):
    with pytest.raises(ValueError, match="is no bundle"):
        tw.use_bundle(tmp_path)
    before = files_in(folder)
    with pytest.raises(ValueError, match="is not empty"):
        run_bundle(problems.read_all([LAYER]), H100, folder)
    assert files_in(folder) == before


def test_a_damaged_binary_is_never_loaded(folder, tmp_path):
    assert re.search("holds 2 binaries and 0 tuning results, for sm90", doctor._bundle(bundle.Bundle(folder, False)))
    for file in folder.glob("binaries/*"):
        file.write_bytes(b"\0" + file.read_bytes()[1:])
    done = on_fake_driver(CALLS, cwd=tmp_path, TILEWRIGHT_BUNDLE=str(folder))
    assert (done.returncode, len(launches(done.stderr))) == (0, 1)
    assert "has a file that is damaged" in done.stderr
    with pytest.raises(RuntimeError, match="has files that are damaged"):
        doctor._bundle(bundle.Bundle(folder, False))


def test_winners_travel_with_it(tmp_path, monkeypatch, empty_cache):
    (plans,) = problems.read([LAYER])[0].plans(card := replace(H100, name="Fake H100"))
    winner = next(each for each in plans if each.kernel != plans[0].kernel)
    store.save(winner.problem, card, store.Winner(winner.kernel, winner.config, 1.0))
    run_bundle(problems.read_all([LAYER]), H100, tmp_path / "bundle")
    shutil.rmtree(empty_cache)
    done = on_fake_driver(NO_COMPILER + CALLS, cwd=tmp_path, TILEWRIGHT_STRICT_BUNDLE=str(tmp_path / "bundle"))
    assert [each[0] for each in launches(done.stderr)] == [f"tw_{winner.kernel}"], done.stderr


@pytest.fixture
def new_process(monkeypatch):
    """Gives the process a new card, which loads anything and runs nothing. A kernel's binary is its source."""

    def restart():
        card = SimpleNamespace(load=lambda kernel, code: loaded.add(kernel.name), launcher=lambda *_: lambda *_: None)
        engine = engines.GpuEngine(card, H100)
        monkeypatch.setattr(engines, "gpu", lambda index: engine)
        forget_calls()
        seen.clear()
        loaded.clear()
        return loaded

    loaded = set()
    monkeypatch.setattr(arrays.PyTorch, "gpu", lambda *_: 0)
    monkeypatch.setattr(engines, "begin", lambda *_: None)
    for module in (engines, bundle_command):
        monkeypatch.setattr(module, "binaries", lambda sources, target: {each: each.encode() for each in sources})
    with tw.emulate("sm90", H100.sms):
        yield restart


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(16, 16, 3, padding=1), nn.Conv2d(16, 16, 3, stride=2, groups=16)
        self.batch_norm, self.group_norm = nn.BatchNorm2d(16), nn.GroupNorm(4, 16)

    def forward(self, x):
        return self.second(F.silu(self.group_norm(self.first(self.batch_norm(self.first(x)).relu()) + x)))


def train_under_enable():
    model, x = Block().bfloat16(), torch.randn(2, 16, 8, 8).bfloat16()

    def run():
        with enabled():
            # PyTorch makes a norm's first call.
            for _ in range(2):
                model(x).sum().backward()

    return run, {"tw_normalise", "tw_norm_input_gradient"}


def infer_through_the_backend():
    torch.compiler.reset()
    model, x = torch.compile(Block().half().eval(), backend="tilewright"), torch.randn(2, 16, 8, 8).half()
    return torch.no_grad()(lambda: model(x)), {"tw_many_jobs", "tw_norm_statistics"}


def call_directly():
    x, w = torch.randn(1, 16, 8, 8).half(), torch.randn(16, 16, 3, 3).half()

    def run():
        tw.conv2d(x, w, padding=1, alpha=2, residual=x, activation=lambda y: y * y + 0.25, statistics="channel")
        tw.prepare(tw.conv_transpose2d, x, w, stride=2)
        tw.matmul(x[0, 0, :, 1:], w.view(-1, 8)[:7])
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            tw.conv2d(x, w)

    return run, {"tw_repack"}


@pytest.mark.parametrize("work", [train_under_enable, infer_through_the_backend, call_directly])
def test_a_saved_report_lists_all_that_a_process_needs(work, new_process, tmp_path, monkeypatch):
    loaded, (run, expected) = new_process(), work()
    run()
    needed = set(loaded)
    tw.report().save(tmp_path / "calls.csv")
    run_bundle(problems.read_all([str(tmp_path / "calls.csv")]), H100, tmp_path / "bundle")
    new_process()
    monkeypatch.setattr(engines, "binaries", None)
    tw.use_bundle(tmp_path / "bundle", strict=True)
    run()
    assert loaded == needed >= expected


FIRST_PASS = """
import sys, time, timm, torch, tilewright as tw
model, x = timm.create_model("resnet50").cuda().half().eval(), torch.randn(64, 3, 224, 224).cuda().half()
torch.cuda.synchronize()
start = time.perf_counter()
if sys.argv[1] != "eager":
    tw.enable()
with torch.no_grad():
    assert model(x).isfinite().all()
print(time.perf_counter() - start)
if sys.argv[1] == "save":
    tw.report().save("calls.csv")
"""


@pytest.mark.gpu
def test_a_first_pass_takes_at_most_a_second_longer_than_eager_pytorchs(tmp_path):
    pytest.importorskip("timm")
    assert python("-c", FIRST_PASS, "save", cwd=tmp_path, gpu=True).returncode == 0
    made = command(f"bundle --target sm90 --sms {engines.gpu(0).chip.sms} -o bundle calls.csv", cwd=tmp_path)
    assert made.returncode == 0, made.stderr
    (tmp_path / "cache").mkdir(0o555)
    environment = {"TILEWRIGHT_STRICT_BUNDLE": "bundle", "TILEWRIGHT_CACHE": "cache"}
    eager, ours = (python("-c", FIRST_PASS, way, cwd=tmp_path, gpu=True, **environment) for way in ("eager", "ours"))
    assert ours.returncode == 0, ours.stderr
    assert float(ours.stdout) <= float(eager.stdout) + 1
    assert not [*(tmp_path / "cache").iterdir()]


def test_a_report_says_when_its_list_of_calls_is_full(tmp_path, monkeypatch):
    monkeypatch.setattr(saved_calls, "made", {})
    monkeypatch.setattr(saved_calls, "MOST_CALLS", 2)
    forget_calls()
    with tw.emulate("sm90"):
        for rows in (1, 2, 3):
            tw.matmul(torch.ones(rows, 8).half(), torch.ones(8, 8).half())
    with pytest.warns(UserWarning, match="only this process's first 2 calls"):
        tw.report().save(tmp_path / "calls.csv")
    assert (tmp_path / "calls.csv").read_text().count("matmul") == 2

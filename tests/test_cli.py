"""The command, the installed package and the README."""

import json
import os
import re
import struct
import subprocess
import sys
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from support import ROOT

from tilewright.cli import problems, suite
from tilewright.cli.contest import Contest, contest_for
from tilewright.cli.export import run_compile
from tilewright.cli.results import Method, Report, Result
from tilewright.targets.toolchains import toolchain


def python(*arguments, cwd, gpu=False, **environment):
    environment = os.environ | environment | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)


def test_importing_loads_neither_pytorch_nor_cuda(tmp_path):
    script = "import sys, tilewright; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = set(python("-c", script, cwd=tmp_path).stdout.split())
    assert "tilewright" in loaded
    assert not loaded & {"torch", "cupy", "cuda", "matplotlib", "typer"}


def test_the_demo_runs_from_a_wheel_with_no_cuda_package_or_pytorch(tmp_path):
    built = python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT, cwd=tmp_path)
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert (tmp_path / "site/tilewright/cli/suite.csv").exists()
    script = (
        "import sys; sys.modules.update(torch=None, cupy=None, cuda=None); import tilewright.cli as cli;"
        "assert 'site' in cli.__file__; sys.argv[1:] = ['demo']; cli.main()"
    )
    done = python("-c", script, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert done.returncode == 0, done.stderr
    assert "in the emulator" in done.stdout
    assert "matches float64" in done.stdout
    assert np.asarray(Image.open(tmp_path / "tilewright-demo.png")).std() > 30


@pytest.mark.parametrize(("mode", "colour"), [("L", 0), ("RGBA", "white")])
def test_the_demo_takes_a_plain_image_and_overwrites_nothing(tmp_path, mode, colour):
    Image.new(mode, (9, 1), colour).save(tmp_path / "tilewright-demo.png")
    done = python("-m", "tilewright", "demo", "tilewright-demo.png", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert Image.open(tmp_path / "tilewright-demo.png").size == (9, 1)
    assert (tmp_path / "tilewright-demo-2.png").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("demo notes.png", "cannot read notes.png as an image"),
        ("demo -o notes.png", "notes.png exists already"),
        ("demo -o nowhere/picture.png", "no folder nowhere"),
        ("bench --chart chart.txt", "picture format of chart.txt"),
        ("bench --json notes.png", "notes.png exists already"),
        ("bench sparse", "no family or layer 'sparse'"),
        ("bench dense", "bench needs an NVIDIA GPU"),
        ("compile --target vortex8 -o new matmul m=99999 n=99999 k=1 dtype=fp32", "has room for less than 2^31"),
        ("compile --target sm80 -o . matmul m=1 n=1 k=1", "is not empty"),
        ("compile --target vortex8 -o new resnet_stem", "input is float16, which vortex8 lacks"),
    ],
)
def test_errors_are_one_line_on_stderr(tmp_path, arguments, message):
    (tmp_path / "notes.png").write_text("not a picture")
    done = python("-m", "tilewright", *arguments.split(), cwd=tmp_path)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (1, "", 1)
    assert message in done.stderr
    assert (tmp_path / "notes.png").read_text() == "not a picture"


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        ("", "starts with a layer of the suite or one of .*conv1d"),
        ("conv2d c=3 k=3", "conv2d needs size=, taps="),
        ("matmul m=1 n=1 k=1 stride=2", "matmul has no setting 'stride'"),
        ("resnet_stem size=4x4x4", "size must be a whole number, or 2 of them joined by x, not '4x4x4'"),
        ("resnet_stem groups=2", "groups=2 must divide c=3"),
        ("resnet_stem dtype=fp64", "dtype must be one of"),
        ("conv1d_weight c=1 k=1 size=2 taps=3", "larger than input"),
        ("matmul m=0 n=1 k=1", "is empty"),
    ],
)
def test_bad_problems(problem, message):
    with pytest.raises(ValueError, match=message):
        problems.parse(problem)


def test_every_layer_of_the_suite_is_a_problem():
    for layer in suite.layers():
        first, *_ = problems.parse(layer.name)[1]
        assert first.shape[:2] == (layer.n, layer.c)


def compilers_offsets(source, binary, target):
    if target == "sm90":
        # A cubin has a record for each argument, with its place in the list and then its offset.
        records = re.finditer(rb"\x04[\x17\x45]\x0c\x00{5}", binary)
        return sorted({struct.unpack_from("<H", binary, each.end() + 2)[0] for each in records})
    assembly = toolchain(target).compile(source.decode(), target).log
    return list(map(int, re.findall(r"\.offset: +(\d+)\s+\.size: +\d+\s+\.value_kind: +by_value", assembly)))


@pytest.mark.parametrize(
    ("target", "problem"),
    [
        pytest.param("sm90", "resnet_28_128 activation=relu bias=yes", marks=pytest.mark.nvrtc),
        ("gfx942", "conv2d_weight c=32 k=64 size=9x70 taps=3 stride=2x1 dtype=bf16"),
    ],
)
def test_compile_writes_sources_binaries_and_arguments(tmp_path, target, problem):
    run_compile(problem, target, tmp_path / "new")
    described = json.loads((tmp_path / "new/launches.json").read_text())
    assert (described["version"], described["target"]) == (1, target)
    for launch in described["launches"]:
        source, binary = ((tmp_path / "new" / launch[key]).read_bytes() for key in ("source", "binary"))
        assert binary.startswith(b"\x7fELF")
        assert launch["kernel"].encode() in binary
        arrays = {each["array"] for each in launch["arguments"] if "array" in each}
        assert arrays <= {*described["arrays"], *described["workspace_bytes"]}
        assert [each["offset"] for each in launch["arguments"]] == compilers_offsets(source, binary, target)
    assert any("tensor_map" in each for each in described["launches"][0]["arguments"]) == (target == "sm90")


def test_the_suite():
    assert (len(suite.layers()), len({layer.family for layer in suite.layers()})) == (73, 11)
    whisper, wan = suite.layers(["whisper_2", "wan_384"])[::-1]
    assert (whisper.size, whisper.taps, whisper.stride) == ((3000,), (3,), (2,))
    assert (wan.size, wan.taps) == ((3, 62, 106), (3, 3, 3))


def test_a_report_counts_only_right_answers(tmp_path):
    report = Report(Method(), {"gpu": "a card"})
    for name, peer_us, error in [("a", 40, 2e-4), ("b", 10, 2e-4), ("wrong", 99, 2e-3), ("nan", 99, float("nan"))]:
        report.add(Result("dense", name, 10, peer_us, flops=4 * 10**9, bytes=3 * 10**6, error=error))
    saved = json.loads(json.dumps(report.as_json(), allow_nan=False))
    assert saved["version"] == 1
    assert saved["families"] == {"dense": {"geomean": pytest.approx(2), "worst": 1}}
    assert [(row["name"], row["floor_us"]) for row in saved["results"]] == [("a", 5), ("b", 5)]
    assert list(saved["wrong"]) == ["wrong", "nan"]
    assert report.table().row_count == 4
    report.save_chart(tmp_path / "chart.svg")
    assert "4.00" in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize(
    "method",
    [
        Method(),
        Method("int8"),
        Method("fp8"),
        Method(residual=True),
        Method("fp32", "channels-first", activation="gelu"),
    ],
    ids=str,
)
def test_a_contest_sets_both_sides_the_same_task(method):
    contest = Contest(suite.layers(["resnet_b1_7"])[0], method, "cpu")
    operands = contest.operands()
    exact = contest.exact(*operands)
    assert (contest.ours(*operands) - exact).norm() < 1e-3 * exact.norm()
    if not method.activation:
        assert (contest.peers()[0](*contest.for_peers(operands)) - exact).norm() < 3e-3 * exact.norm()


@pytest.mark.parametrize("name", ["resnet_b1_7", "dcgan_256", "square_1024"])
def test_training_contests_compare_all_three_results(name):
    contest = contest_for(replace(suite.layers([name])[0], n=2, c=16, k=8), Method(training=True), "cpu")
    operands = contest.operands()
    results = contest.ours(*operands)
    assert [each.shape for each in results] == [operands[index].shape for index in (2, 0, 1)]
    for ours, peer, exact in zip(results, contest.peers()[0](*operands), contest.exact(*operands), strict=True):
        assert (ours - exact).norm() < 1e-3 * exact.norm() > (peer - exact).norm() / 3
    pixels = {"resnet_b1_7": 2 * 7 * 7, "dcgan_256": 2 * 16 * 16, "square_1024": 2}[name]
    assert contest.work(operands, results)[0] == 3 * 2 * pixels * operands[1].numel()


@pytest.mark.gpu
def test_bench_on_the_gpu(tmp_path):
    arguments = "bench resnet_b1_56 square_1024 dcgan_256 --quick --no-tune --json b.json --chart b.png"
    done = python("-m", "tilewright", *arguments.split(), cwd=tmp_path, gpu=True, PYTHONPATH=str(ROOT / "src"))
    assert done.returncode == 0, done.stderr
    saved = json.loads((tmp_path / "b.json").read_text())
    assert (len(saved["results"]), list(saved["unsupported"])) == (3, [])
    assert all(row["ours_us"] > row["floor_us"] for row in saved["results"])


@pytest.mark.parametrize("page", ["README.md", "docs/api.md", "docs/models.md", "docs/targets.md"])
def test_the_examples_in_the_manual_run(page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})

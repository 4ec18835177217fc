"""The command and the installed package."""

import csv
import json
import re
import struct
import subprocess
import zipfile

import numpy as np
import pytest
from PIL import Image
from support import ROOT, Place, command, python

import tilewright as tw
from tilewright.cli import main, problems, tune
from tilewright.cli.compile.command import run_compile
from tilewright.cli.explain import command as explain
from tilewright.cli.explain.command import run_explain
from tilewright.ops.execute.kernel_call import KernelCall
from tilewright.planning import store
from tilewright.targets import named_chip
from tilewright.targets.toolchains import toolchain


def test_importing_loads_neither_pytorch_nor_cuda(tmp_path):
    script = "import sys, tilewright; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = set(python("-c", script, cwd=tmp_path).stdout.split())
    assert "tilewright" in loaded
    assert not loaded & {"torch", "cupy", "cuda", "matplotlib", "typer"}


def test_the_demo_runs_from_a_git_url_and_its_wheel_with_no_cuda_package_or_pytorch(tmp_path):
    """The repository gets what git would take of the files as they are now."""
    git = ["git", f"--git-dir={tmp_path}/repository", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    subprocess.run([*git, "init", "--quiet", "--bare"], check=True)
    for step in (["add", "."], ["commit", "--quiet", "--no-gpg-sign", "--no-verify", "--message", "All"]):
        subprocess.run([*git, f"--work-tree={ROOT}", *step], cwd=ROOT, check=True)
    options = "--no-deps", "--no-index", "--no-build-isolation"
    built = python("-m", "pip", "wheel", *options, f"git+file://{tmp_path}/repository", cwd=tmp_path)
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    for data in ("suite.csv", "compile/kernels.c.in"):
        assert (tmp_path / "site/tilewright/cli" / data).exists()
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
    done = command("demo tilewright-demo.png", tmp_path)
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
        ("bench sparse", "'sparse' is no file, no operation such as conv2d, and no layer or family"),
        ("explain notes.png", "notes.png has no header"),
        ("explain .", "Is a directory"),
        ("explain resnet_stem --target sm70", "sm70"),
        ("explain resnet_stem --kernel halo", "'halo' cannot run this problem"),
        ("explain dense --draw plan.png", "--draw takes one problem"),
        ("compile --target vortex8 -o new matmul m=99999 n=99999 k=1 dtype=fp32", "has room for less than 2^31"),
        ("compile --target sm80 -o . matmul m=1 n=1 k=1", "is not empty"),
        ("compile --target vortex8 -o new resnet_stem", "input is float16, which vortex8 lacks"),
    ],
)
def test_errors_are_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["tilewright", *arguments.split()])
    (tmp_path / "notes.png").write_text("not a picture")
    with pytest.raises(SystemExit, match=re.escape(message)) as stop:
        main()
    assert (capsys.readouterr(), len(stop.value.code.splitlines())) == (("", ""), 1)
    assert (tmp_path / "notes.png").read_text() == "not a picture"


@pytest.mark.parametrize("name", ["tune", "bench"])
def test_a_missing_gpu_is_one_line_on_stderr(tmp_path, name):
    done = command(f"{name} resnet_stem", tmp_path)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (1, "", 1)
    assert f"{name} needs an NVIDIA GPU" in done.stderr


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
    run_compile(problems.read([problem]), named_chip(target), tmp_path / "new")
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


def test_explain_needs_no_gpu(tmp_path):
    done = command("explain 'MIOpenDriver convfp16 -n 64 -c 64 -k 64 -H 56 -W 56 -p 1 -q 1 -F 1'", tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    facts = dict(re.findall(r"^(\S+(?: out)?) +(.*)$", done.stdout, re.MULTILINE))
    best = tw.explain(tw.conv2d, np.empty((64, 64, 56, 56), "f2"), np.empty((64, 64, 3, 3), "f2"), padding=1)[0]
    assert facts["output"].startswith("(64, 64, 56, 56) float16")
    assert facts["floor"].startswith("18.5 us: 14.8 GFLOP")
    assert facts["kernel"].startswith(f"{best.kernel}. ")
    assert f"pixels={best.config['pixels']}" in facts["tiling"]
    assert f"predicts {best.predicted_us:.1f} us" in facts["why"]
    assert f"{best.main.work.tiles} tiles" in facts["waves"]
    assert f"{best.launches[-1].kernel.shared_bytes} bytes of shared memory" in done.stdout
    assert {"runners-up", "ruled out"} <= facts.keys()


@pytest.mark.parametrize("target", [pytest.param("sm80", marks=pytest.mark.nvrtc), "gfx90a"])
def test_explain_counts_registers_and_prints_source(capsys, target):
    cases = problems.read(["matmul m=512 n=512 k=64"])
    run_explain(cases, target, False, None, None)
    assert 16 < int(re.search(r"(\d+) registers a thread", capsys.readouterr().out)[1]) <= 512
    run_explain(cases, target, True, None, None)
    assert toolchain(target).compile(capsys.readouterr().out, target).code.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("problem", "target", "drawn"),
    [
        ("resnet_28_128", "sm90", "wgmma"),
        ("resnet_28_128", "gfx942", "one instruction"),
        ("resnet_28_128 dtype=fp32", "vortex8", "one instruction"),
        ("resnet_28_128 groups=128", "sm90", "no matrix instruction"),
        ("resnet_28_128 groups=128 taps=13", "sm80", "mma.sync"),
        ("conv2d_weight c=128 k=128 groups=16 size=28 taps=3", "sm90", "mma.sync"),
    ],
)
def test_explain_draws_each_kind_of_kernel(tmp_path, monkeypatch, problem, target, drawn):
    monkeypatch.setattr(explain, "_registers", lambda kernel, target: "")
    run_explain(problems.read([problem]), target, False, None, tmp_path / "plan.svg")
    picture = (tmp_path / "plan.svg").read_text()
    assert drawn in picture
    assert "roofline" in picture


def test_explain_gives_many_problems_a_row_each_with_their_names_as_text(tmp_path, capsys):
    names = ["@cmd|x", "[red]a[/]", "b\x1b[2J", "+1", "c\u200dd"]
    (tmp_path / "in.csv").write_text("name,op,m,n,k\n" + "".join(f"{name},matmul,8,16,32\n" for name in names))
    run_explain(problems.read([str(tmp_path / "in.csv")]), None, False, tmp_path / "out.csv", None)
    printed, rows = capsys.readouterr().out, list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert "[red]a[/]" in printed
    assert "\x1b" not in printed
    assert [row["name"] for row in rows] == ["'@cmd|x", "[red]a[/]", "b [2J", "'+1", "c\u200dd"]
    assert {(row["output"], row["version"]) for row in rows} == {("8x16", "1")}


def test_doctor_says_how_to_get_what_is_absent(tmp_path):
    script = (
        "import sys; sys.modules.update(torch=None, cupy=None, cuda=None, ziglang=None);"
        "import tilewright.cli as cli; sys.argv[1:] = ['doctor']; cli.main()"
    )
    done = python("-c", script, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(r"host arrays +works", done.stdout)
    assert re.search(r"PyTorch models +absent.*tilewright\[torch\]", done.stdout)
    assert re.search(r"compiling for NVIDIA +absent.*NVRTC", done.stdout)
    assert re.search(r"compiling for AMD +absent.*tilewright\[amd\]", done.stdout)


def test_doctor_fails_on_what_is_broken(tmp_path):
    (tmp_path / "file").touch()
    done = python("-m", "tilewright", "doctor", cwd=tmp_path, TILEWRIGHT_CACHE=str(tmp_path / "file"))
    assert (done.returncode, done.stderr) == (1, "tilewright: these are broken: cache\n")
    assert re.search(r"compiling for AMD +works", done.stdout)
    assert re.search(r"cache +BROKEN.*set TILEWRIGHT_CACHE", done.stdout)


def test_tune_runs_the_very_problems_that_it_looks_up(monkeypatch, capsys, empty_cache):
    """In the emulator, with a stand-in for the timing."""

    def settle(self, inputs, stream):
        store.save(self.plans[-1].problem, run.chip, store.Winner(self.plans[-1].kernel, self.plans[-1].config, 2.5))
        return lambda operands, stream: None

    layer = "c=8 k=8 size=9 taps=3"
    monkeypatch.setattr(tune, "DEVICE", "cpu")
    monkeypatch.setattr(KernelCall, "_settle", settle)
    monkeypatch.setattr(tune, "require_nvidia_gpu", lambda command: None)
    monkeypatch.setattr(tune, "gpu", lambda index: run)
    cases = problems.read(
        [
            f"conv2d {layer} padding=same bias=yes alpha=2 beta=1 activation=gelu output_layout=nchw",
            f"conv1d {layer} dtype=int8 out_dtype=fp16 bias=yes",
            f"conv2d_input {layer} stride=2 dtype=fp32",
            f"conv_transpose2d_weight {layer} stride=2 output_padding=1 dtype=fp32 precision=tf32",
            "matmul m=1 n=8 k=8 b=column-major",
        ]
    )
    with tw.emulate("sm90") as run:
        for outcome in ("tuned", "stored already"):
            tune.run_tune(cases)
            rows = re.findall(rf"([\d.]+) │ {outcome}", capsys.readouterr().out)
            assert [float(each) for each in rows] == [2.5 * len(case.pieces) for case in cases]


@pytest.mark.gpu
def test_tune_stores_winners_that_later_calls_find(tmp_path, empty_cache):
    for expected in ("tuned", "stored already"):
        done = command("tune conv2d n=4 c=64 k=64 size=24 taps=3", tmp_path, gpu=True)
        assert done.returncode == 0, done.stderr
        assert expected in done.stdout
    assert tw.explain(tw.conv2d, *Place("gpu").layer(4, 64, 24, 24, 64, 3, 3)[:2])[0].measured_us


@pytest.mark.gpu
def test_doctor_on_the_gpu(tmp_path):
    assert re.search(r"GPU +works", command("doctor", tmp_path, gpu=True).stdout)

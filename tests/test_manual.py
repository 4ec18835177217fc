"""Runs every example in the manual. A page's blocks run in order, in a folder that has a copy of `examples`."""

import contextlib
import doctest
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
from drivers import AS_ANOTHER_USER, NO_COMPILER, launches, on_fake_driver
from support import ROOT, python

import tilewright as tw
from tilewright.cli.bench.results import Method, Report, Result
from tilewright.records import seen

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]


def blocks(page):
    """Each one's language, the words after that, and its text. A block with no language is a diagram."""
    found = re.findall(r"^```(\w*) ?([^\n]*)\n(.*?)^```$", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
    return [each for each in found if each[0]]


class Reader:
    """Does what each kind of block says. Without a GPU, what needs one is emulated, or must fail only for its lack."""

    def __init__(self, gpu):
        self._gpu, self._names = gpu, {}

    def _run(self, line):
        program, *words = shlex.split(line, comments=True)
        return python(*{"tilewright": ["-m", "tilewright"], "python": []}[program], *words, cwd=".", gpu=self._gpu)

    def python(self, note, text):
        if note.startswith("from "):
            source = Path(note.removeprefix("from ")).read_text()
            assert text in source or textwrap.indent(text, "    ") in source
        elif note == "gpu" and not self._gpu:
            with tw.emulate("sm90"):
                exec(text.replace('"cuda"', '"cpu"'), self._names)
        else:
            exec(text, self._names)

    def sh(self, note, text):
        for line in text.splitlines():
            # These two are what installs and runs the tests, and the demo has tests of its own.
            if line.split()[:2] in (["make", "demo"], ["make", "test"]):
                assert f"\n{line.split()[1]}:" in (ROOT / "Makefile").read_text()
            elif note == "gpu" and not self._gpu:
                assert "needs an NVIDIA GPU" in self._run(line).stderr
            elif line.startswith("cc "):
                assert line in (ROOT / "examples/launch.c").read_text()
            else:
                done = self._run(line)
                assert done.returncode == 0, done.stderr

    def console(self, note, text):
        """Afterwards, any edit is undone."""
        line, expected = text.removeprefix("$ ").split("\n", 1)
        printed = (done := self._run(line)).stdout + done.stderr
        assert doctest.OutputChecker().check_output(expected, printed, doctest.ELLIPSIS), printed
        shutil.copytree(ROOT / "examples", "examples", dirs_exist_ok=True)

    def dockerfile(self, note, text):
        """Follows COPY, ENV and CMD, as another user and with no compiler. With no GPU, the driver is a fake."""
        steps, environment = [line.split(maxsplit=1) for line in text.splitlines()], {}
        with tempfile.TemporaryDirectory() as image:
            os.chmod(image, 0o755)
            for name, rest in steps:
                if name == "COPY":
                    *sources, target = rest.split()
                    subprocess.run(["cp", "-r", *sources, Path(image, target)], check=True)
                elif name == "ENV":
                    environment |= [rest.replace("/app", image).split("=")]
            script = Path(image, json.loads(dict(steps)["CMD"])[1]).read_text()
            script, environment["TILEWRIGHT_CACHE"] = NO_COMPILER + AS_ANOTHER_USER + script, f"{image}/no/cache"
            if self._gpu:
                done = python("-c", script, cwd=image, gpu=True, **environment)
            else:
                done = on_fake_driver(script.replace('"cuda"', '"cpu"'), cwd=image, **environment)
                assert launches(done.stderr), done.stderr
            assert done.returncode == 0, done.stderr
            assert not Path(image, "no").exists()

    def diff(self, path, text):
        old, new = ("".join(line[1:] for line in text.splitlines(True) if line[0] == sign) for sign in "-+")
        source = Path(path).read_text()
        assert source.count(old) == 1
        Path(path).write_text(source.replace(old, new))


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)])
def test_the_examples_run(page, gpu, tmp_path, monkeypatch, empty_cache):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    reader = Reader(gpu)
    seen.clear()
    with contextlib.ExitStack() as undo:
        undo.callback(tw.disable)
        undo.callback(sys.modules.pop, "examples", None)
        for language, note, text in blocks(page):
            getattr(reader, language)(note, text)


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        text = ((ROOT / page).parent / file if file else ROOT / page).read_text()
        headings = [
            re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in re.findall(r"^#+ (.*)", text.lower(), re.M)
        ]
        assert not anchor or anchor in headings, (file, anchor)


def test_the_tables_and_the_chart_have_the_current_figures(tmp_path):
    script = runpy.run_path(str(ROOT / "scripts/figures.py"))
    figures, page = json.loads((ROOT / "docs/figures.json").read_text()), (ROOT / "docs/benchmarks.md").read_text()
    assert script["with_tables"](page, figures) == page
    script["draw_charts"](figures, tmp_path)
    for chart, row in (("speed.svg", "large depthwise"), ("models.svg", "resnet50 training")):
        new, kept = (re.findall(r">([^<>]+)</text>", (each / chart).read_text()) for each in (tmp_path, ROOT / "docs"))
        assert new == kept
        assert row in new

    run = Report(Method(models=True), {"gpu": "NVIDIA T4"}, [Result("default backend", "a", 2000, 3000, 0, 0, 0)])
    script["take"](figures, "models", run.as_json())
    assert {"a", "resnet50"} <= figures["models"]["default backend"].keys()
    assert "| `a` | 1.50 (2.00 against 3.00 ms, T4) | |" in script["with_tables"](page, figures)
    script["take"](figures, "dense --quick", run.as_json())
    assert "| `dense --quick` | 1.50 / 1.50, T4 |" in script["with_tables"](page, figures)

    layers = [Result(family, "a", 2, 3, 0, 0, 0, floor_us=1) for family in ("dense", "audio")]
    run = Report(Method(layout="channels-last"), {"gpu": "NVIDIA GeForce RTX 4090"}, layers)
    script["take"](figures, "forward", run.as_json())
    assert "| `dense` | 1.50 / 1.50, RTX 4090 |" in script["with_tables"](page, figures)
    assert [*figures["forward"]["audio"]] == ["channels-first"]


@pytest.mark.gpu
def test_the_resnet_example(tmp_path):
    try:
        pytest.importorskip("timm").create_model("resnet50.a1_in1k", pretrained=True)
    except OSError as error:
        pytest.skip(f"the weights cannot be had: {error}")
    done = python(ROOT / "examples/resnet50.py", cwd=tmp_path, gpu=True)
    assert "53 convolutions ran on tilewright" in done.stdout, done.stderr
    assert "The top five are PyTorch's" in done.stdout


@pytest.mark.gpu
def test_the_decode_example(tmp_path):
    done = python(ROOT / "examples/decode.py", "--size", 512, cwd=tmp_path, gpu=True)
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"PSNR against eager PyTorch: (\S+) dB", done.stdout)[1]) > 50

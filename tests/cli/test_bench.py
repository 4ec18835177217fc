"""What `bench` compares, and how it reports. Only the timing itself needs a GPU."""

import csv
import json
import math
import os
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support import command

import tilewright as tw
from tilewright.cli.bench import architectures, models, networks, timing
from tilewright.cli.bench import command as bench
from tilewright.cli.bench.comparison import comparison_for
from tilewright.cli.bench.results import Method, Report, Result
from tilewright.cli.bench.turns import Turns
from tilewright.targets import named_chip

SMALL = "conv2d n=2 c=16 k=8 size=7 taps=3 padding=1"


def test_a_report_counts_only_right_answers(tmp_path):
    report = Report(Method(), {"gpu": "a card"})
    for name, peer_us, error in [("a", 40, 2e-4), ("b", 10, 2e-4), ("wrong", 99, 2e-3), ("nan", 99, float("nan"))]:
        report.add(Result("dense", name, 10, peer_us, flops=4 * 10**9, bytes=3, error=error, floor_us=5), 1e-3)
    saved = json.loads(json.dumps(report.as_json(), allow_nan=False))
    assert saved["version"] == 1
    assert saved["families"] == {"dense": {"geomean": pytest.approx(2), "worst": 1}}
    assert [(row["name"], row["floor_us"]) for row in saved["results"]] == [("a", 5), ("b", 5)]
    assert list(saved["wrong"]) == ["wrong", "nan"]
    assert report.table().row_count == 4
    report.save_chart(tmp_path / "chart.svg")
    assert "4.00" in (tmp_path / "chart.svg").read_text()


@pytest.mark.parametrize(
    ("problem", "method"),
    [
        (SMALL, Method()),
        (SMALL, Method("int8")),
        (SMALL, Method("fp8")),
        (SMALL, Method(residual=True)),
        (SMALL, Method("fp32", "channels-first", activation="gelu")),
        (f"{SMALL} alpha=0.5 beta=2 activation=leaky_relu:0.2 output_layout=nchw", Method()),
        (f"{SMALL} padding_mode=reflect bias=yes", Method("bf16")),
        ("conv1d c=4 k=4 groups=4 size=9 taps=4 padding=3+0 activation=silu", Method()),
        ("conv2d c=4 k=4 size=8 taps=3 stride=2 padding=1+0", Method()),
        ("conv2d_input c=4 k=6 size=8 taps=3 stride=2 padding=0+1", Method()),
        ("conv2d_weight c=4 k=6 size=8 taps=3 stride=2 padding=same", Method()),
        ("conv_transpose2d c=4 k=6 groups=2 size=5 taps=3 stride=2 padding=1 output_padding=1 bias=yes", Method()),
        ("conv_transpose2d_input c=4 k=6 size=5 taps=3 stride=2 output_padding=1", Method()),
        ("conv_transpose2d_weight c=4 k=6 size=5 taps=3 stride=2 padding=1", Method()),
        ("matmul m=5 n=6 k=7 b=column-major bias=yes activation=gelu_tanh", Method()),
    ],
    ids=str,
)
def test_a_contest_sets_both_sides_the_same_task(problem, method):
    torch.manual_seed(0)
    (case,) = bench.cases_for([problem], method)
    comparison = comparison_for(case, method, "cpu")
    operands = comparison.operands()
    exact, ours = comparison.exact(*operands), comparison.ours(*operands)
    assert ours.shape == exact.shape == case.result.shape
    bound = 6e-3 if method.dtype == "bf16" else 1e-3
    assert (ours - exact).norm() < bound * exact.norm()
    if not method.activation:
        assert (comparison.peers()[0](*comparison.for_peers(operands)) - exact).norm() < 3 * bound * exact.norm()


@pytest.mark.parametrize(
    ("problem", "pixels"), [(SMALL, 2 * 7 * 7), ("dcgan_256 n=2 c=16 k=8", 2 * 16 * 16), ("matmul m=2 n=8 k=16", 2)]
)
def test_training_contests_compare_all_three_results(problem, pixels):
    torch.manual_seed(0)
    (case,) = bench.cases_for([problem], Method(training=True))
    comparison = comparison_for(case, Method(training=True), "cpu")
    operands = comparison.operands()
    results = comparison.ours(*operands)
    assert [each.shape for each in results] == [operands[index].shape for index in (2, 0, 1)]
    for ours, peer, exact in zip(results, comparison.peers()[0](*operands), comparison.exact(*operands), strict=True):
        assert (ours - exact).norm() < 1e-3 * exact.norm() > (peer - exact).norm() / 3
    assert comparison.passes * case.flops == 3 * 2 * pixels * operands[1].numel()


def test_bench_writes_its_files_and_keeps_names_as_text(tmp_path, monkeypatch, capsys):
    """On the host, with a stand-in for the timer."""
    monkeypatch.setattr(bench, "require_nvidia_gpu", lambda command: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a card")
    monkeypatch.setattr(timing, "comparison_for", lambda case, method: comparison_for(case, method, "cpu"))
    monkeypatch.setattr(timing, "median_times_us", lambda contenders, method: [2.0, 3.0])
    monkeypatch.setattr(timing, "gpu", lambda _: SimpleNamespace(chip=named_chip("l4")))
    names = ["=SUM(A1)", "[bold]b[/i] :smile:", r"$\frac$", "_hidden"]
    rows = "".join(f"{name},{name},conv1d,2,2,9,3,1\n" for name in names) + "uneven,,conv_transpose1d,2,2,9,3,1+0"
    (tmp_path / "in.csv").write_text("name,family,op,c,k,size,taps,padding\n" + rows)
    with pytest.raises(RuntimeError, match="uneven could not run: PyTorch has no transposed"):
        bench.run_bench(
            [str(tmp_path / "in.csv")], Method(), *(tmp_path / f"b.{end}" for end in ("json", "csv", "svg"))
        )
    printed, chart = capsys.readouterr().out, (tmp_path / "b.svg").read_text()
    assert all(name in printed and chart.count(f"<!-- {name} -->") == 2 for name in names)
    saved = json.loads((tmp_path / "b.json").read_text())
    assert [(row["name"], row["ratio"]) for row in saved["results"]] == [(name, 1.5) for name in names]
    assert all(row["floor_us"] == pytest.approx(row["bytes"] / 300e3) for row in saved["results"])
    columns = "family,name,ours_us,peer_us,flops,bytes,error,operand_bytes,problem,ratio,floor_us,version\n"
    assert (tmp_path / "b.csv").read_text().startswith(columns)
    assert [row["name"] for row in csv.DictReader((tmp_path / "b.csv").read_text().splitlines())] == [
        "'=SUM(A1)",
        *names[1:],
    ]


def test_turns_wait_for_their_wave_and_outlive_a_failure():
    def task(source):
        return partial(eval, source, {})

    tasks = {
        "quick": task("__import__('time').time"),
        "slow": task("__import__('time').sleep(0.3) or (lambda ready=__import__('time').time(): ready)"),
        "failing": task("1 / 0"),
        "dying": partial(partial, os._exit, 1),
    }
    with Turns(tasks, side_by_side=3) as turns:
        assert time.time() < (first_turn := turns.take("quick"))
        assert turns.take("slow") < first_turn
        for name, cause in (("failing", "ZeroDivisionError"), ("dying", "its process died")):
            with pytest.raises(ValueError, match=cause):
                turns.take(name)


def test_a_model_is_checked_and_timed_on_both_sides(monkeypatch):
    """On the host, with no compiler, and with a stand-in for the clock that counts our launches."""
    monkeypatch.setattr(models, "DEVICE", "cpu")
    monkeypatch.setattr(torch, "compile", lambda module, backend: module)
    monkeypatch.setattr(timing, "ROUNDS", 1)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    layers = partial(torch.nn.Sequential, torch.nn.Conv2d(3, 4, 2), torch.nn.BatchNorm2d(4), torch.nn.Sigmoid())

    def timer_of(function, x):
        def launches():
            before = len(run.launches)
            function(x)
            return len(run.launches) - before

        return launches

    with tw.emulate("sm80") as run:
        comparison = models._Comparison("a", networks.Network(layers, (2, 3, 3, 3), trains=True), torch.preserve_format)
        (compiled, _), (enabled, most_error) = comparison.measure(["first", "second"], timer_of)
    assert (compiled.family, enabled.family) == ("first", "second")
    assert enabled.peer_us == 0 < enabled.ours_us
    assert 0 < enabled.error < most_error


def test_each_of_a_training_steps_results_is_checked_unless_rounding_leaves_nothing_of_it():
    eager = [0.01, 1.3, 0.1]
    assert models._worst([0.01, 3.0, 0.05], eager) == (0.01, 0.02)
    assert models._worst([0.01, 1.0, 1.0], eager) == (1.0, 0.2)
    assert math.isnan(models._worst([0.01, 1.0, math.nan], eager)[0])
    assert math.isnan(models._worst([0.01, math.nan, 0.05], eager)[0])


@torch.no_grad()
def test_the_benchmarks_own_models():
    assert architectures.UNet3d((2, 3, 4))(torch.ones(1, 1, 8, 8, 8)).shape == (1, 2, 8, 8, 8)
    assert architectures.esrgan(1, 4, 2)(torch.ones(1, 3, 2, 2)).shape == (1, 3, 8, 8)
    assert [*models.tasks(models.chosen(["resnet50", "esrgan"]), None)] == ["resnet50", "esrgan", "resnet50, tuned"]


@pytest.mark.gpu
def test_bench_on_the_gpu(tmp_path):
    line = "bench resnet_b1_56 square_1024 dcgan_256 --quick --no-tune --json b.json --chart b.png"
    done = command(line, tmp_path, gpu=True)
    assert done.returncode == 0, done.stderr
    saved = json.loads((tmp_path / "b.json").read_text())
    assert (len(saved["results"]), list(saved["unsupported"])) == (3, [])
    assert all(row["ours_us"] > row["floor_us"] for row in saved["results"])

"""`explain`, `force`, the cost model and the tuning store."""

import importlib.util
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from support import ROOT, Place, check_conv

import tilewright as tw
from tilewright.planning import reuse, store
from tilewright.planning.candidates import sort_key


def layer(n, c, size, k, taps=3):
    shapes = (n, size, size, c), (k, taps, taps, c)
    return [np.empty(shape, np.float16).transpose(0, 3, 1, 2) for shape in shapes]


def test_explain_lists_plans_best_first_and_launches_nothing():
    with tw.emulate("sm90") as run:
        plans = tw.explain(tw.conv2d, *layer(4, 64, 40, 128), padding=1)
    assert not run.launches
    assert {"halo", "im2col"} <= {plan.kernel for plan in plans}
    assert plans == sorted(plans, key=sort_key)
    for launches in {len(plan.steps) for plan in plans}:
        times = [plan.predicted_us for plan in plans if len(plan.steps) == launches]
        assert times == sorted(times)
    assert f"void tw_{plans[0].kernel}(" in plans[0].source


def test_a_new_size_seldom_needs_a_new_kernel(monkeypatch):
    monkeypatch.setattr(reuse, "_taken", set())
    each_size = [tw.explain(tw.conv2d, *layer(64, 512, size, 128, taps=1)) for size in range(20, 40)]
    taken = [reuse.take(plans) for plans in each_size]
    assert 2 * len({plan.main.settings for plan in taken}) <= len({plans[0].main.settings for plans in each_size})
    assert all(plan.time_us <= 1.15 * plans[0].time_us for plan, plans in zip(taken, each_size, strict=True))


def test_a_stored_winner_has_no_stand_in(monkeypatch):
    monkeypatch.setattr(reuse, "_taken", set())
    first, *others = tw.explain(tw.conv2d, *layer(64, 128, 28, 128), padding=1)
    alike = next(plan for plan in others if reuse.sum_order(plan) == reuse.sum_order(first))
    winner = replace(alike, measured_us=alike.predicted_us)
    assert reuse.take([first]) is reuse.take([alike, first]) is first
    assert reuse.take([winner, first]) is winner


def test_explain_takes_only_our_operations():
    with pytest.raises(TypeError, match="function must be"):
        tw.explain(np.matmul)


@pytest.mark.parametrize("shape", [(48, 256, 15, 384), (3, 640, 40, 896), (20, 128, 90, 128)])
def test_the_cost_model_keeps_an_h100_busy(shape):
    best = tw.explain(tw.conv2d, *layer(*shape), padding=1)[0]
    tiles = best.main.work.tiles
    computed = -(-tiles // 132) * 132 * best.config["filters"] * best.config["pixels"]
    assert best.problem.output.size / computed > 0.75


def test_a_new_size_needs_no_new_binary():
    with tw.force("halo", filters=128, pixels=128, pingpong=True, multicast="none", store_passes=1, splits=1):
        first = tw.explain(tw.conv2d, *layer(1, 128, 30, 128), padding=1)[0]
        second = tw.explain(tw.conv2d, *layer(5, 320, 17, 328))[0]
    assert first.source == second.source


def test_force_holds_on_other_threads_and_ends_with_its_block():
    def kernel():
        return tw.explain(tw.conv2d, *layer(16, 64, 64, 64), padding=1)[0].kernel

    with tw.force("im2col"), ThreadPoolExecutor() as pool:
        assert pool.submit(kernel).result() == "im2col"
    assert kernel() == "halo"


@pytest.mark.parametrize(
    ("kernel", "config", "message"),
    [
        ("fft", {}, "kernel must be one of .* not 'fft'"),
        ("winograd", {}, "'winograd' cannot run this problem: it needs winograd=True"),
        ("halo", {}, "'halo' cannot run this problem: .* stride 1"),
        ("im2col", {"pixels": 33}, r"pixels=33: .* one of \[.*64"),
        ("im2col", {"warps": 4}, "warps=4: its settings are filters"),
    ],
)
def test_force_raises_if_it_cannot_apply(kernel, config, message):
    with pytest.raises(ValueError, match=message), tw.emulate("sm90"), tw.force(kernel, **config):
        tw.conv2d(*layer(1, 8, 8, 8), stride=2)


def test_force_takes_an_edited_copy(tmp_path, monkeypatch):
    copy = tmp_path / "mine.py"
    copy.write_text((ROOT / "src/tilewright/kernels/sm90/halo.py").read_text().replace("def halo(", "def mine("))
    spec = importlib.util.spec_from_file_location("mine", copy)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "mine", module)
    spec.loader.exec_module(module)
    with Place("emulator") as place, tw.force(module.mine):
        check_conv(*place.layer(1, 8, 6, 6, 8, 3, 3))
    assert [launch.kernel for launch in place.run.launches] == ["tw_mine"]


def test_tuning_in_the_emulator_times_and_stores_nothing(empty_cache):
    with Place("emulator") as place, tw.tuning():
        check_conv(*place.layer(1, 8, 6, 6, 8, 3, 3))
    assert len(place.run.launches) == 1
    assert not empty_cache.exists()


@pytest.fixture
def stored(empty_cache):
    """The operands of a problem whose stored winner is the cost model's last choice, and that plan."""
    operands = layer(2, 64, 20, 64)
    last = tw.explain(tw.conv2d, *operands)[-1]
    store.save(last.problem, last.chip, store.Winner(last.kernel, last.config, 12.5))
    return operands, last


def test_a_stored_winner_comes_first_for_its_own_problem_only(stored):
    operands, last = stored
    best = tw.explain(tw.conv2d, *operands)[0]
    assert (best.kernel, best.config, best.measured_us) == (last.kernel, last.config, 12.5)
    assert tw.explain(tw.conv2d, *operands, padding=1)[0].measured_us is None
    with tw.emulate("sm90"):
        assert tw.explain(tw.conv2d, *operands)[0].measured_us is None


@pytest.mark.parametrize("damage", [b"", b'{"version": 1, "win', b"\xff\xfe", b"[]", b'{"winner": {"kernel": "halo"}}'])
def test_a_damaged_winner_is_ignored(stored, empty_cache, damage):
    (file,) = empty_cache.glob("tuning/v1/*.json")
    file.write_bytes(damage)
    assert tw.explain(tw.conv2d, *stored[0])[0].measured_us is None


def test_a_store_of_version_1_opens(empty_cache):
    shutil.copytree(ROOT / "tests/stored/tuning", empty_cache / "tuning")
    winners = [json.loads(file.read_text())["winner"] for file in empty_cache.glob("tuning/v1/*.json")]
    best = tw.explain(tw.conv2d, *layer(64, 64, 56, 64), padding=1)[0]
    assert any(
        (winner["kernel"], winner["measured_us"]) == (best.kernel, best.measured_us)
        and winner["config"].items() <= best.config.items()
        for winner in winners
    )


def test_a_chip_of_one_sm_gets_no_cluster():
    operands = Place("host").layer(1, 64, 20, 20, 128, 3, 3)
    with tw.emulate("sm90", sms=1):
        assert {plan.config.get("multicast", "none") for plan in tw.explain(tw.conv2d, *operands)} == {"none"}
        check_conv(*operands)


def test_a_second_launch_must_save_a_few_microseconds_while_the_gpu_waits_for_the_host():
    plans = tw.explain(tw.conv2d, *layer(1, 512, 6, 384), padding=1)
    whole, split = (next(plan for plan in plans if len(plan.steps) == count) for count in (1, 2))

    def splits_win(whole_us, split_us):
        return sort_key(replace(split, measured_us=split_us)) < sort_key(replace(whole, measured_us=whole_us))

    assert not splits_win(8, 6)
    assert splits_win(27, 7)
    assert splits_win(41, 40)

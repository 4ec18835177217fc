"""Each NVIDIA card's own facts: in floors, in planning, and in a survey."""

import json
import random
from dataclasses import replace
from types import SimpleNamespace

import dataset
import pytest
from support import Place, check_conv, command

from tilewright.cli import problems, survey
from tilewright.cli.bench import timing
from tilewright.cli.bench.results import Result
from tilewright.cli.roofline import floor_of
from tilewright.runtime.engines import gpu
from tilewright.targets import named_chip

TYPES = "dtype=fp16", "accumulate=fp16", "dtype=fp32 precision=tf32", "dtype=fp32", "dtype=int8"

# NVIDIA's dense TFLOP/s for those, and its GB/s. The H100's first and last are what it sustains.
PUBLISHED = {
    "t4": (65, 65, 8.1, 8.1, 130, 320),
    "a100": (312, 312, 156, 19.5, 624, 1555),
    "rtx3090": (71, 142, 35.6, 35.6, 284, 936),
    "rtx4090": (165.2, 330.3, 82.6, 82.6, 660.6, 1008),
    "l4": (121, 121, 60, 30.3, 242.5, 300),
    "rtx5090": (209.5, 419, 104.8, 104.8, 838, 1792),
    "h100": (800, 800, 400, 67, 1600, 3000),
}


@pytest.mark.parametrize("card", PUBLISHED)
def test_floors_have_the_published_peaks(card):
    floors = [floor_of(*problems.read([f"matmul m=8 n=8 k=8 {each}"]), named_chip(card)) for each in TYPES]
    found = *(each.flops_per_us / 1e6 for each in floors), floors[0].bytes_per_us / 1e3
    assert found == pytest.approx(PUBLISHED[card], rel=0.01)


@pytest.mark.parametrize("card", ["a100", "rtx3090", "l4", "rtx5090"])
def test_no_plan_is_predicted_to_beat_its_floor(card, sample):
    for case in sample(problems.read(survey.default_problems()), 6):
        chip = named_chip(card)
        assert sum(plans[0].predicted_us for plans in case.plans(chip)) > 0.9 * floor_of(case, chip).us, case.text


@pytest.mark.parametrize("target", ["sm100", "sm120"])
def test_blackwell_is_emulated(target):
    with Place(target) as place:
        check_conv(*place.layer(1, 16, 5, 4, 24, 3, 3), padding=1)
    assert place.run.chip.target == target


@pytest.mark.gpu
def test_the_driver_gives_the_same_facts():
    if (chip := gpu(0).chip).name != named_chip("h100").name:
        pytest.skip("the card is another")
    assert chip == named_chip("h100")


@pytest.fixture
def survey_on_an_l4(monkeypatch, tmp_path):
    """Takes the error of each result. Plans take about twice their predicted time."""
    chip, noise = named_chip("l4"), random.Random(0)
    monkeypatch.setattr(survey, "require_nvidia_gpu", lambda _: None)
    monkeypatch.setattr(survey, "gpu", lambda _: SimpleNamespace(chip=chip))
    monkeypatch.setattr("torch.cuda.get_device_name", lambda: chip.name)

    def times_us(plans):
        return {survey.name_of(plan): noise.uniform(1.9, 2.1) * plan.predicted_us for plan in plans}

    def run(error):
        result = Result("dense", "", 1, 2, 3, 4, error)
        monkeypatch.setattr(timing, "measure", lambda case, _: (replace(result, name=case.name), 1e-3))
        survey.run_survey(["resnet_7_512", "dcgan_256"], tmp_path / "survey.json")

    monkeypatch.setattr(survey, "times_us", times_us)
    return run


def test_the_fit_reads_a_survey(survey_on_an_l4, tmp_path):
    survey_on_an_l4(1e-4)
    chip, timings = dataset.read_survey(tmp_path / "survey.json")
    timed = dataset.timed_plans(timings, chip)
    assert chip == named_chip("l4")
    assert len(timed) == sum(len(times) for pieces in timings.values() for times in pieces) >= 2 * survey.PLANS
    assert all(1.8 < time_us / plan.predicted_us < 2.2 for plan, time_us in timed)
    with pytest.raises(ValueError, match="exists already"):
        survey_on_an_l4(1e-4)


def test_a_survey_with_wrong_values_is_written_and_fails_and_is_not_fitted(survey_on_an_l4, tmp_path):
    with pytest.raises(RuntimeError, match="these are wrong: resnet_7_512, dcgan_256"):
        survey_on_an_l4(float("nan"))
    with pytest.raises(ValueError, match="has wrong values"):
        dataset.read_survey(tmp_path / "survey.json")


@pytest.mark.gpu
def test_a_survey_on_the_gpu(tmp_path):
    done = command("survey resnet_b1_56 square_1024 dcgan_256", tmp_path, gpu=True)
    assert done.returncode == 0, done.stderr
    saved = json.loads((tmp_path / "tilewright-survey.json").read_text())
    assert len(saved["timings"]) == len(saved["bench"]["results"]) == 3

"""The emulator's instruction meanings, against what a real Hopper did."""

import numpy as np
import pytest
from recordings.probes import PROBES, run_on_gpu
from support import ROOT

import tilewright as tw
from tilewright.runtime import engines
from tilewright.targets.nvidia.dialect import cuda_source


def recorded(name):
    for card in ("H100", "H200"):
        with np.load(ROOT / f"tests/recordings/{card.lower()}.npz") as recording:
            assert card in str(recording["card"])
            if name in recording:
                arrays = {key.partition(".")[2]: recording[key] for key in recording if key.startswith(f"{name}.")}
                return arrays, recording[name]
    raise KeyError(name)


@pytest.mark.parametrize("name", PROBES)
def test_the_emulator_gives_the_recorded_result(name):
    arrays, expected = recorded(name)
    assert (arrays["result"] != expected).any()
    with tw.emulate("sm90"):
        tw.launch(PROBES[name][0], **arrays)
    if name.startswith("rounding"):
        # Tensor cores truncate as they add, where the emulator rounds.
        np.testing.assert_allclose(arrays["result"], expected, rtol=0, atol=2**-21 * abs(expected).max())
    else:
        np.testing.assert_array_equal(arrays["result"], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROBES)
def test_the_gpu_still_gives_the_recorded_result(name):
    arrays, expected = recorded(name)
    np.testing.assert_array_equal(run_on_gpu(PROBES[name][0], arrays), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cvt_e4m3", "cvt_e5m2"])
def test_the_conversions_for_older_chips_give_the_same(name, monkeypatch):
    monkeypatch.setattr(engines, "source_of", lambda kernel, _: cuda_source(kernel).replace("__CUDA_ARCH__", "750"))
    arrays, expected = recorded(name)
    np.testing.assert_array_equal(run_on_gpu(PROBES[name][0], arrays), expected)

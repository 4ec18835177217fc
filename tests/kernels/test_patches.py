"""The portable loop's ring of stages, and its one patch for all taps."""

import math
import random

import pytest
import torch
from nonfinite import assert_same_values, plant
from support import (
    Place,
    assert_close,
    channels_first,
    convolution,
    exact_conv,
    guarded_allocations,
    has_portable_patch,
)

import tilewright as tw
from tilewright.cli import problems
from tilewright.planning import store
from tilewright.targets import named_chip
from tilewright.tiles.warp.ribbons import column_offset_bytes, ribbon_shape

# The layer's sizes, its window, and whether it is channels-first.
LAYERS = {
    "tiles that span samples": ((5, 40, 5, 7, 24, 3, 3), {"padding": 1}, False),
    "channels-first": ((2, 72, 9, 14, 20, 3, 3), {"padding": 1}, True),
    "ragged ribbons": ((1, 24, 4, 67, 16, 3, 3), {"padding": 1, "padding_mode": "reflect"}, False),
    "strided and dilated": ((1, 24, 21, 18, 16, 3, 5), {"padding": 2, "stride": (1, 2), "dilation": (2, 1)}, True),
    "a sequence": ((2, 40, 150, 16, 5), {"padding": ((4, 0),)}, True),
    "two taps": ((1, 72, 70, 16, 2), {}, False),
    "a volume": ((1, 24, 3, 6, 8, 16, 3, 2, 3), {"padding": 1}, False),
    "groups": ((1, 80, 6, 8, 80, 3, 3), {"padding": 1, "groups": 2}, False),
}


def with_patches(*operands, **keywords):
    with tw.force("portable"):
        plans = tw.explain(convolution(operands[1]), *operands, **keywords)
    found = [plan for plan in plans if has_portable_patch(plan)]
    assert found
    return found


def layer_on(place, name, dtype=torch.float16):
    sizes, window, first = LAYERS[name]
    x, w, _ = place.layer(*sizes, dtype=dtype)
    w = w[:, : x.shape[1] // window.get("groups", 1)]
    return *(channels_first(x, w) if first else (x, w)), window


def check(plans, x, w, tolerance=1e-3, **window):
    allowances = {name: window.pop(name) for name in ("accumulate", "precision") if name in window}
    for plan in plans:
        with tw.force("portable", **plan.config), guarded_allocations():
            y = convolution(w)(x, w, **window, **allowances)
        assert_same_values(y, exact_conv(x.cpu(), w.cpu(), **window), tolerance, plan)


@pytest.mark.parametrize("name", LAYERS)
def test_values(kernels, name, sample):
    x, w, window = layer_on(kernels, name)
    check(sample(with_patches(x, w, **window), 1), plant(x, random.Random(0)), w, **window)


@pytest.mark.parametrize(
    ("target", "dtype", "allowance", "tolerance"),
    [
        ("sm75", torch.float16, {}, 1e-3),
        ("sm80", torch.float32, {"precision": "tf32"}, 2e-3),
        ("sm89", torch.float16, {"accumulate": "fp16"}, 1e-2),
    ],
)
def test_other_chips_and_types(target, dtype, allowance, tolerance):
    with Place(target) as place:
        x, w, window = layer_on(place, "tiles that span samples", dtype)
        plans = with_patches(x, w, **window, **allowance)
        plans = [plan for plan in plans if ("instruction" in plan.config) == ("accumulate" in allowance)]
        check(plans[:1], x, w, tolerance, **window, **allowance)


def test_a_split_sum_may_begin_at_any_slice(kernels):
    x, w, _ = kernels.layer(1, 96, 3, 4, 4, 16, 3, 3, 3)
    plans = [plan for plan in with_patches(x, w, padding=1) if (plan.config["splits"], plan.config["depth"]) == (2, 32)]
    check([plans[0]], x, w, padding=1)


def test_statistics_leave_out_what_a_ribbon_lacks(kernels):
    x, w, window = layer_on(kernels, "ragged ribbons")
    with tw.force("portable", **with_patches(x, w, statistics="channel", **window)[0].config):
        y, mean, variance = tw.conv2d(x, w, statistics="channel", **window)
    assert_close(mean, y.double().mean((0, 2, 3)))
    assert_close(variance, y.double().var((0, 2, 3), correction=0))


@pytest.mark.parametrize("size", ["7", "14", "28", "56", "65", "128", "3x500"])
def test_every_tiles_rows_fit_and_neighbouring_pixels_take_different_banks(size):
    (case,) = problems.read([f"conv2d n=9 c=64 k=64 size={size} taps=3 padding=1"])
    shape = ribbon_shape(case.problem, 192, 64)

    def row_of(pixel):
        ribbon, row = divmod(pixel // shape.width, shape.height)
        return ribbon * shape.padded_size[1] + row

    assert max(row_of(first + 191) + 3 - row_of(first) for first in range(0, shape.tiles * 192, 192)) <= shape.rows
    assert shape.tiles * 192 < 1.1 * case.problem.pixels + 192
    pixels = range(shape.width * shape.height // 8 * 8)
    banks = [(row_of(at) * shape.pitch_bytes + column_offset_bytes(at % shape.width, 1, 64)) % 128 for at in pixels]
    assert all(len({*banks[first : first + 8]}) == 8 for first in pixels[::8])


@pytest.mark.parametrize("card", ["a100", "rtx4090"])
def test_a_large_layer_gets_three_stages_and_loads_its_input_about_once(card):
    (case,) = problems.read(["conv2d n=4 c=256 k=256 size=96 taps=3 padding=1"])
    ((plan, *_),) = case.plans(named_chip(card))
    work, taps = plan.main.work, math.prod(case.problem.taps)
    assert work.buffers >= 3
    assert work.loaded_pixels * taps < 1.7 * plan.config["pixels"]


def test_a_winner_that_was_stored_with_no_word_of_patches_still_comes_first(empty_cache):
    (case,), chip = problems.read(["conv2d n=4 c=64 k=64 size=20 taps=3 padding=1"]), named_chip("a100")
    config = {"filters": 64, "pixels": 64, "depth": 32, "warp_filters": 32, "warp_pixels": 32, "splits": 1}
    store.save(case.problem, chip, store.Winner("portable", config, 999.0))
    ((plan, *_),) = case.plans(chip)
    assert (plan.config, plan.measured_us) == (config | {"patch_places": 0}, 999)

"""Transposing and strided kernels, whose speed shared memory's banks decide."""

import pytest
import reference
from support import Place, assert_close

import tilewright as tw
from tilewright.cli import problems

FIRST = "layout=channels-first"
CELLS = {"cells": 4, "channels": 8, "columns": 32, "rows": 8}


@pytest.mark.parametrize(
    ("layer", "kernel", "config", "most_conflicts"),
    [
        (f"conv2d c=64 k=8 size=8x64 taps=1x3 {FIRST}", "gather", {"run": 2, "depth": 64, "pixels": 256}, 0),
        (f"conv2d_weight c=32 k=32 groups=8 size=8x32 taps=3 padding=1 {FIRST}", "patch_gradient", CELLS, 256),
        ("conv2d_weight c=32 k=32 groups=8 size=16x64 taps=3 stride=2 padding=1", "patch_gradient", CELLS, 0),
        ("conv2d c=32 k=32 groups=2 size=16x32 taps=3 stride=2 padding=1", "narrow", {"rows": 4}, 0),
        (
            f"conv2d_input c=64 k=64 groups=4 size=8x32 taps=3 stride=2 padding=1 {FIRST}",
            "narrow",
            {"filters": 64},
            1500,
        ),
    ],
)
def test_few_accesses_conflict(layer, kernel, config, most_conflicts):
    (case,) = problems.read([layer])
    operands = reference.operands_of(case, Place("host"))
    with tw.emulate("sm90") as run, tw.force(kernel, **config):
        assert_close(reference.ours(case, operands), reference.exact(case, operands))
    (launch,) = (each for each in run.launches if kernel in each.kernel)
    assert launch.bank_conflicts <= most_conflicts

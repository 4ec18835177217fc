"""Predicts a plan's time from counts, with no timing."""

from __future__ import annotations

from tilewright.kernels.algorithm import Work
from tilewright.problem import Problem, ceil_div
from tilewright.targets import Chip


def predicted_us(work: Work, problem: Problem, chip: Chip) -> float:
    t = work.tiling
    waves = ceil_div(work.tiles, chip.sms // t.cluster * t.cluster)
    step = max(t.filters * max(t.pixels, 64) * t.depth / 2048, work.requested_bytes / 40) + 30
    return waves * (work.steps_per_tile * step + (0 if t.pingpong else 1000)) / 1500 + 3

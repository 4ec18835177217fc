"""The learnt part of the cost model: a factor on a plan's estimate, for what the counts of its work leave out.

It is a sum of small decision trees, which scripts/cost_model fits to timings on an H100. They see every number in a
plan's settings and work by its name, so a new kernel needs no code here. A tree's value is bounded, so far from the
timed problems the estimate still decides.
"""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from importlib import resources
from operator import itemgetter
from typing import Any

import numpy as np

from tilewright.kernels.core.plan import Plan
from tilewright.problem import AnyProblem, as_gemm, round_up
from tilewright.targets import Chip
from tilewright.tiles.core.spec import spec_of

# Numbers by name. Other values are ignored.
Features = dict[str, Any]

FILE = resources.files("tilewright.planning") / "h100.npz"

# Each level of a tree compares one feature with one threshold, and the answers are the bits of a leaf's index.
TREES = dict(np.load(io.BytesIO(FILE.read_bytes())))


def _without_words(fields: dict[str, Any]) -> Features:
    """A word becomes a feature of its own, such as "kernel=halo", which is 1."""
    return dict((f"{name}={value}", 1) if type(value) is str else (name, value) for name, value in fields.items())


@lru_cache(maxsize=64)
def _of_problem(problem: AnyProblem) -> Features:
    """The features that all plans for one main problem share."""
    gemm = as_gemm(problem)
    layer = getattr(gemm, "layer", gemm)
    spec, last = spec_of(layer), slice(-1, None)
    found: Features = {
        "bytes": problem.bytes,
        "products": gemm.pixels * gemm.filters * gemm.terms * (gemm.batches // gemm.splits),
        "gemm_filters": gemm.group_filters,
        "gemm_pixels": gemm.pixels,
        "gemm_terms": gemm.terms // gemm.splits,
        "batches": gemm.batches // gemm.splits,
        "is_wgrad": layer is not gemm,
        "is_long": spec_of(gemm).product.long_sum,
        "has_residual": bool(layer.residual),
        "structural_padding": layer.structural_padding,
        "groups": layer.groups,
        "rank": layer.rank,
        "layer_channels": layer.channels,
        "layer_filters": layer.group_filters,
        "taps": math.prod(layer.taps),
        "plane": math.prod(layer.output_size),
        **{name: math.prod(getattr(layer, name)[last]) for name in ("stride", "dilation", "output_size")},
        "row_taps": math.prod(layer.taps[last]),
    }
    for role in ("input", "weight", "output"):
        tensor, access = getattr(layer, role), getattr(spec, role)
        pitches = [*sorted(abs(stride) * tensor.itemsize for size, stride in tensor.axes if size > 1), 1, 1]
        own = {"share": tensor.bytes / problem.bytes, "step": pitches[0], "line": math.gcd(pitches[1], 128)}
        named = {name: getattr(access, name) for name in ("along", "suits_tma", "vector_bytes", "row_run_bytes")}
        found |= {f"{role}.{name}": value for name, value in (own | named | {"itemsize": tensor.itemsize}).items()}
    return _without_words(found)


def features(plan: Plan) -> Features:
    """The numbers that the trees see of a plan. Trees cannot divide, so the ratios that matter are among them."""
    main, work, sms = plan.main, plan.main.work, plan.chip.sms
    main_us, slots, found = main.estimated_us(), sms * work.blocks_per_sm, _of_problem(main.problem)
    steps_us = sum(main_us if step is main else step.estimated_us() for step in plan.steps)
    return {
        **found,
        **vars(work),
        **_without_words(plan.config | {"kernel": plan.kernel}),
        "steps": len(plan.steps),
        "screens": bool(main.fallback),
        "estimated_us": plan.chunks * steps_us,
        "main_share": main_us / steps_us,
        "waves": work.tiles / slots,
        "wave_fill": work.tiles / round_up(work.tiles, slots),
        "sm_fill": work.tiles / round_up(work.tiles, sms),
        "occupancy": getattr(work, "warps", 0) * min(work.blocks_per_sm, work.tiles / sms),
        "tile_outputs": main.problem.output.size / work.tiles,
        "memory_rate": found["bytes"] / main_us,
        "l2_rate": work.l2_bytes / main_us,
        "product_rate": found["products"] / (main_us * sms),
    }


def table(names: Sequence[str], plans: Sequence[Features]) -> Any:
    """A row for each name, and a column for each plan. A feature that a plan lacks is 0."""
    zeros, pick = dict.fromkeys(names, 0), itemgetter(*names)
    return np.array([pick(zeros | own) for own in plans], np.float32).reshape(-1, len(names)).T.copy()


def log_factors(plans: Sequence[Features]) -> Any:
    """For each plan, the sum of the leaves that it reaches: the logarithm of its time over its estimate."""
    values, leaves = table(TREES["names"].tolist(), plans), TREES["leaves"]
    reached = np.zeros((len(leaves), len(plans)), np.uint8)
    for tested, thresholds in zip(TREES["features"][::-1], TREES["thresholds"][::-1], strict=True):
        reached += reached + (values[tested] > thresholds[:, None])
    return leaves.ravel().take(reached + np.arange(0, leaves.size, leaves.shape[1])[:, None]).sum(axis=0)


def with_predictions(plans: Sequence[Plan], chip: Chip) -> list[Plan]:
    """Only Hopper has been timed, so other chips keep the estimates."""
    if chip.target != "sm90" or not plans:
        return [replace(plan, predicted_us=plan.estimated_us()) for plan in plans]
    found = [*map(features, plans)]
    logs = log_factors(found) * [getattr(plan.main.work, "is_corrected", True) for plan in plans]
    times_us = (own["estimated_us"] * math.exp(log) for own, log in zip(found, logs, strict=True))
    return [replace(plan, predicted_us=us + plan.last_steps_us()) for plan, us in zip(plans, times_us, strict=True)]

"""Fits the cost model to the timings: each family's rates.json, and then the trees that correct its estimates.

It needs scipy and catboost, and no GPU. It never sees the problems that are held out. Given files from `tilewright
survey`, it fits rates for their targets instead, and no trees.
"""

import json
import random
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from dataset import FITTED, Timed, read_problems, read_survey, read_timings, timed_plans
from scipy.optimize import least_squares

from tilewright.kernels.core.cost import rates_file, rates_of
from tilewright.planning import correction
from tilewright.targets import H100

# Those whose kernels run on any card. Hopper adds its own.
FAMILIES = "direct", "passes", "portable", "wgrad"

# The rates are fitted to so many timings of each kernel at most.
MOST_TIMINGS = 1500
# How hard a rate is held to its value so far. This only settles those that the timings say little about.
INERTIA, NUDGE = 0.5, 1e-5
TREES = {"iterations": 1500, "depth": 6, "learning_rate": 0.15, "rsm": 0.5, "border_count": 64, "random_seed": 0}


def log_errors(timed: Timed) -> np.ndarray:
    return np.log([time_us / plan.estimated_us() for plan, time_us in timed])


def fit_rates(timed: Timed, target: str) -> None:
    """All families at once, since they share the passes. Every rate is positive, so its logarithm is what moves."""
    names = sorted([*FAMILIES, "sm90"] if target == H100.target else FAMILIES)
    families = {rates_file(name, target): vars(rates_of(name, target)) for name in names}
    places, sample = [(rates, name) for rates in families.values() for name in rates], []
    for kernel in sorted({plan.kernel for plan, _ in timed}):
        own = [each for each in timed if each[0].kernel == kernel]
        sample += random.Random(0).sample(own, min(len(own), MOST_TIMINGS))
    start = np.log([rates[name] for rates, name in places])

    def errors(logs: np.ndarray) -> np.ndarray:
        """Given a row of values for each rate, it gives a row for each timing."""
        for (rates, name), value in zip(places, np.exp(logs), strict=True):
            rates[name] = value
        return np.concatenate([log_errors(sample), INERTIA * (logs.T - start).T])

    def slopes(logs: np.ndarray) -> np.ndarray:
        nudged = errors(logs[:, None] + NUDGE * np.eye(len(logs), len(logs) + 1))
        return (nudged[:, :-1] - nudged[:, -1:]) / NUDGE

    errors(least_squares(errors, start, slopes, loss="soft_l1", f_scale=0.15, max_nfev=30).x)
    for path, rates in families.items():
        rates |= {name: float(f"{value:.3g}") for name, value in rates.items()}
        path.write_text(json.dumps(rates, indent=1) + "\n")


def fit_trees(timed: Timed) -> None:
    import catboost

    features = [correction.features(plan) for plan, _ in timed]
    names = sorted({name for each in features for name, value in each.items() if isinstance(value, int | float)})
    table = correction.table(names, features).T
    model = catboost.CatBoostRegressor(**TREES, verbose=False, allow_writing_files=False).fit(table, log_errors(timed))
    with tempfile.TemporaryDirectory() as folder:
        model.save_model(path := Path(folder, "trees.json"), format="json")
        trees = json.loads(path.read_text())["oblivious_trees"]

    # A tree that stopped early gets further levels that no plan passes.
    levels = [(tree["splits"] + [{"float_feature_index": 0, "border": np.inf}] * 8)[: TREES["depth"]] for tree in trees]
    leaves = np.array([np.resize(tree["leaf_values"], 2 ** TREES["depth"]) for tree in trees])
    leaves[0] += model.get_scale_and_bias()[1]
    correction.TREES.update(
        names=np.array(names),
        features=np.int16([[level["float_feature_index"] for level in tree] for tree in levels]).T,
        thresholds=np.float32([[level["border"] for level in tree] for tree in levels]).T,
        # Rounded leaves keep the file small, and add up to the same bits in any order.
        leaves=np.float32(np.round(leaves * 2**12) / 2**12),
    )
    exported = correction.log_factors(features[::100])
    np.testing.assert_allclose(exported, model.predict(table[::100]), atol=0.02)
    np.savez_compressed(correction.FILE, **correction.TREES)


def fit_surveys(paths: list[Path]) -> None:
    by_target = defaultdict(list)
    for chip, timings in map(read_survey, paths):
        if chip.target == H100.target:
            raise ValueError(f"{chip.name} is a Hopper, whose timings collect.py takes")
        by_target[chip.target] += timed_plans(timings, chip)
    for target, timed in by_target.items():
        if not timed:
            raise ValueError(f"no plan that was timed on {target} is offered by this release")
        before = np.abs(log_errors(timed)).mean()
        fit_rates(timed, target)
        print(f"{target}: {len(timed)} estimates were {before:.0%} off, and are {np.abs(log_errors(timed)).mean():.0%}")
        # A target without files of its own has moved the H100's rates.
        rates_of.cache_clear()


def main(surveys: Annotated[list[Path] | None, typer.Argument()] = None, rates: bool = True) -> None:
    """With --no-rates, only the trees are fitted again."""
    if surveys:
        return fit_surveys(surveys)
    _, timings = read_timings(FITTED)
    fitted = (row.text for row in read_problems() if not row.held_out and row.text in timings)
    timed = timed_plans({text: timings[text] for text in fitted}, H100)
    if rates:
        fit_rates(timed, H100.target)
    print(f"{len(timed)} timings differ from their estimates by {log_errors(timed).std():.1%}")
    fit_trees(timed)


if __name__ == "__main__":
    typer.run(main)

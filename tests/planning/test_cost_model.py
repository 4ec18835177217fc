"""The cost model's choices beside the H100's timings."""

from statistics import geometric_mean

import dataset
import pytest
from score import score

ROWS, TIMINGS = dataset.read_problems(), dataset.read_timings()


def slowdowns(rows):
    return [score(row, TIMINGS[row.text]).slowdown for row in rows]


def test_no_problem_is_both_fitted_to_and_held_out():
    assert len({row.text for row in ROWS}) == len(ROWS)


def test_the_committed_fit_still_matches_the_kernels(sample):
    """This fails when counts of work or features change without a refit."""
    rows = sample([row for row in ROWS if not row.held_out and row.text in TIMINGS], 40)
    assert geometric_mean(slowdowns(rows)) < 1.04


@pytest.mark.parametrize("family", dict.fromkeys(row.family for row in ROWS))
def test_the_choice_is_near_the_autotuners_on_problems_that_the_fit_did_not_see(family, sample):
    if not (rows := [row for row in ROWS if row.held_out and row.family == family and row.text in TIMINGS]):
        pytest.skip("the held-out problems have no timings: run scripts/cost_model/collect.py --held-out on an H100")
    found = slowdowns(sample(rows, 16))
    assert geometric_mean(found) < 1.05
    assert max(found) < 1.25

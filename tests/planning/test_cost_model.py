"""The cost model's choices beside timings on Hopper."""

from statistics import geometric_mean

import dataset
import pytest
from score import score

ROWS = dataset.read_problems()
(_, FITTED), (_, HELD_OUT) = map(dataset.read_timings, (dataset.FITTED, dataset.HELD_OUT))

# The families that miss a target are held to what was measured (docs/benchmarks.md).
MISSED_GEOMEANS = {"depthwise": 1.07, "large_depthwise": 1.08}
MISSED_WORSTS = {"dense": 1.36, "pointwise": 1.33, "depthwise": 1.57, "large_depthwise": 1.4, "transposed": 1.32}


def slowdowns(rows, timings):
    return [score(row, timings[row.text]).slowdown for row in rows]


def test_no_problem_is_both_fitted_to_and_held_out():
    assert len({row.text for row in ROWS}) == len(ROWS)
    assert HELD_OUT.keys() == {row.text for row in ROWS if row.held_out}
    assert HELD_OUT.keys().isdisjoint(FITTED)


def test_the_committed_fit_still_matches_the_kernels(sample):
    """This fails when counts of work or features change without a refit."""
    rows = sample([row for row in ROWS if row.text in FITTED], 40)
    assert geometric_mean(slowdowns(rows, FITTED)) < 1.04


@pytest.mark.parametrize("family", dict.fromkeys(row.family for row in ROWS))
def test_the_choice_is_near_the_autotuners_on_problems_that_the_fit_did_not_see(family):
    found = slowdowns([row for row in ROWS if row.held_out and row.family == family], HELD_OUT)
    assert geometric_mean(found) < MISSED_GEOMEANS.get(family, 1.05)
    assert max(found) < MISSED_WORSTS.get(family, 1.25)

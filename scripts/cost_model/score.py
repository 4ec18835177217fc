"""Prints how much longer the cost model's choices take than the autotuner's, on the problems that are held out."""

from collections import defaultdict
from dataclasses import replace
from statistics import geometric_mean
from typing import NamedTuple

from dataset import HELD_OUT, Row, read_problems, read_timings

from tilewright.cli.survey import name_of
from tilewright.planning.candidates import sort_key


class Score(NamedTuple):
    """The time of a problem's untuned plans over that of the best that were timed.

    The autotuner gives up a little GPU time to save the host a launch. So where the two differ in launches, `slowdown`
    counts those as it does, and `gpu_slowdown` does not.
    """

    slowdown: float
    gpu_slowdown: float
    # Whether the model's very first choice for each piece has a time. If not, the first that has one stands in.
    is_timed: bool


def score(row: Row, timings: list[dict[str, float]]) -> Score:
    counted, on_gpu, is_timed = [], [], True
    for plans, times in zip(row.plans(), timings, strict=True):
        timed = [replace(plan, measured_us=times[name]) for plan in plans if (name := name_of(plan)) in times]
        pair = timed[0], min(timed, key=sort_key)
        on_gpu.append([plan.time_us for plan in pair])
        differ = len({plan.launch_count for plan in pair}) > 1
        counted.append([sort_key(plan)[0] for plan in pair] if differ else on_gpu[-1])
        is_timed &= name_of(plans[0]) in times
    ratios = (sum(ours for ours, _ in pairs) / sum(best for _, best in pairs) for pairs in (counted, on_gpu))
    return Score(*ratios, is_timed)


def main() -> None:
    (card, timings), families = read_timings(HELD_OUT), defaultdict(dict)
    for row in (row for row in read_problems() if row.held_out and row.text in timings):
        families[row.family][row.text] = families["all"][row.text] = score(row, timings[row.text])
    print(f"on an {card}")
    for family, scores in families.items():
        slowdowns, on_gpu, timed = zip(*scores.values(), strict=True)
        print(
            f"{family:16} {len(scores):3} problems, {timed.count(False)} untimed: "
            f"{geometric_mean(slowdowns):.3f} / {max(slowdowns):.2f}, "
            f"by GPU time alone {geometric_mean(on_gpu):.3f} / {max(on_gpu):.2f}"
        )
    for text, each in sorted(families["all"].items(), key=lambda item: -item[1].slowdown):
        if each.slowdown > 1.25:
            print(f"{each.slowdown:.2f}  {text}")


if __name__ == "__main__":
    main()

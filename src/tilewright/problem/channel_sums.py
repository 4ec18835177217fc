"""Cuts an activation that sums over the channels into functions of one value, which kernels can follow."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from tilewright.problem.activations import REDUCTIONS, Activation, Step


class ChannelSum(NamedTuple):
    """The sum or the mean of `summand` over a pixel's channels. Later functions have it as the term of this `name`."""

    name: str
    summand: Activation
    is_mean: bool


def _needed_for(steps: list[Step], result: int) -> Activation:
    """Without the steps that the result does not depend on."""
    kept, numbers = list[Step](), {0: 0}

    def number(step: int) -> int:
        if step not in numbers:
            name, *arguments = steps[step - 1]
            kept.append((name, *(arguments if name in ("constant", "term") else [*map(number, arguments)])))
            numbers[step] = len(kept)
        return numbers[step]

    last = number(result)
    return Activation(tuple(kept), last)


@lru_cache(maxsize=256)
def in_stages(activation: Activation) -> tuple[list[ChannelSum], Activation]:
    """Its sums in order, and the function that gives its result."""
    steps, sums = list(activation.steps), list[ChannelSum]()
    for index, (name, *arguments) in enumerate(activation.steps):
        if name in REDUCTIONS:
            sums.append(ChannelSum(f"sum_{len(sums)}", _needed_for(steps, *arguments), name == "mean"))
            steps[index] = "term", sums[-1].name
    return sums, _needed_for(steps, activation.result) if sums else activation

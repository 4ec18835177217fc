"""A norm on host arrays, in float64 through NumPy. kernels/norms has the formulas."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.ops.execute.host import memory_of, moments_of
from tilewright.problem.norm import MOMENTS, Norm

Values = Mapping[str, Any]


class _Grouped:
    """A norm's operands as (samples, groups, channels of a group, pixels), each as far as it varies."""

    def __init__(self, problem: Norm, given: Values) -> None:
        self._problem, self._given = problem, given
        self.input, self.weight, self.bias = self.image("input"), self._terms("weight", 1.0), self._terms("bias", 0.0)

    def image(self, name: str) -> Any:
        (samples, channels, *_), groups = self._problem.input.shape, self._problem.groups
        return self._given[name].astype(np.float64).reshape(samples, groups, channels // groups, -1)

    def _terms(self, name: str, missing: float) -> Any:
        given = self._given.get(name)
        return missing if given is None else given.astype(np.float64).reshape(self._problem.groups, -1, 1)

    def through_activation(self, normed: Any, unchanged: Any = None) -> Any:
        """A derivative takes the gradient, which stays `unchanged` if there is no activation."""
        value = normed * self.weight + self.bias
        value = value + self.image("residual") if "residual" in self._given else value
        if activation := self._problem.activation:
            return np.broadcast_to(activation.follow(value, partial(getattr, np), float, unchanged), value.shape)
        return value if unchanged is None else unchanged


def _forward(problem: Norm, given: Values) -> Iterator[tuple[str, Any]]:
    norm = _Grouped(problem, given)
    moments = moments_of(np.moveaxis(given["input"], 1, -1), problem.sets)
    yield "own_moments", moments
    # Each group's parts are merged by Chan's formula.
    parts = given.get("moments", moments).astype(np.float64).reshape(problem.sets, problem.groups, -1, 1, MOMENTS)
    counts, means, m2 = (parts[..., index] for index in range(3))
    mean = (counts * means).sum(2, keepdims=True) / (count := counts.sum(2, keepdims=True))
    variance = (m2 + counts * (means - mean) ** 2).sum(2, keepdims=True) / count
    rstd = 1 / np.sqrt(variance + given["eps"])
    yield from {"output": norm.through_activation((norm.input - mean) * rstd), "mean": mean, "rstd": rstd}.items()
    scale = np.broadcast_to(rstd * norm.weight, (problem.sets, *norm.input.shape[1:3], 1))
    yield "terms", np.stack([scale, norm.bias - mean * scale])
    if (momentum := given.get("momentum")) is not None:
        unbiased = variance * count / (count - 1)
        for name, latest in (("running_mean", mean), ("running_variance", unbiased)):
            yield f"new_{name}", (1 - momentum) * given[name].astype(np.float64) + momentum * latest.ravel()


def _backward(problem: Norm, given: Values) -> Iterator[tuple[str, Any]]:
    norm = _Grouped(problem, given)
    mean, rstd = (given[name].astype(np.float64).reshape(-1, problem.groups, 1, 1) for name in ("mean", "rstd"))
    normed = (norm.input - mean) * rstd
    gradient = norm.through_activation(normed, norm.image("gradient"))
    own = [each.sum((0, 3) if problem.across_samples else 3, keepdims=True) for each in (gradient, gradient * normed)]
    yield "own_moments", (sums := np.stack(own * 2, axis=-1))
    plain, weighted = (given.get("moments", sums).reshape(sums.shape)[..., index] for index in range(2))
    a, b = ((each * norm.weight).sum(2, keepdims=True) / problem.group_size for each in (plain, weighted))
    yield "input_gradient", rstd * (gradient * norm.weight - a - b * normed)
    yield "weight_gradient", weighted.sum(0)
    yield "bias_gradient", plain.sum(0)
    yield "residual_gradient", gradient


def compute(problem: Norm, operands: Sequence[Any]) -> None:
    """Takes the values of the problem's numbers, and the addresses of its arrays. The norm is not frozen."""
    pairs = zip(problem.tensors.values(), operands, strict=True)
    given = {each.name: memory_of(each, operand) if each.shape else operand for each, operand in pairs}
    with np.errstate(all="ignore"):
        for name, values in (_backward if problem.is_backward else _forward)(problem, given):
            if name in given:
                given[name][...] = values.reshape(given[name].shape)

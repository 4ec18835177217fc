"""A batch, group or instance norm, or its backward pass, as kernels take it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from tilewright.problem.activations import Activation
from tilewright.problem.tensor import Tensor

# The fp32 values in a record of moments: a count, a mean, M2, and in a finished one the variance.
MOMENTS = 4
MEAN, VARIANCE = 1, 3

# Such a record may start with a backward pass's sums instead.
SUMS = 2

IMAGES = "input", "output", "residual", "gradient", "input_gradient", "residual_gradient"
RUNNING = "running_mean", "running_variance"


@dataclass(frozen=True)
class Norm:
    """`output = activation((input - mean) * rstd * weight + bias + residual)`, for an input of (N, C, ...).

    The channels fall into `groups`, each with statistics for every sample, or with one set `across_samples`. Tensors go
    by their names, and any that a call lacks is left out. Those with no dimension are numbers.

    forward:  eps, momentum, input, weight, bias, residual, running_mean, running_variance, moments
              -> output or terms, mean, rstd, new_running_mean, new_running_variance
    backward: input, weight, bias, residual, mean, rstd, gradient, moments
              -> input_gradient, weight_gradient, bias_gradient, residual_gradient

    `moments` are what a convolution's epilogue has given for each set and channel: the input's, or the backward sums.
    `terms` are the scale and the shift, as (2, sets, C), for a convolution's prologue to apply.
    Either pass may give its `own_moments` in the place of all other results.
    A norm that `is_frozen` takes the running statistics in place of the input's own, in both passes. In the backward
    pass the `activation` is the derivative of the forward one.
    """

    groups: int
    across_samples: bool
    activation: Activation | None
    inputs: tuple[Tensor, ...]
    results: tuple[Tensor, ...]

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {each.name: each for each in (*self.inputs, *self.results)}

    @property
    def input(self) -> Tensor:
        return self.tensors["input"]

    @property
    def is_backward(self) -> bool:
        return "gradient" in self.tensors

    @property
    def is_frozen(self) -> bool:
        return "running_variance" in self.tensors and "momentum" not in self.tensors

    @property
    def sets(self) -> int:
        """How many sets of statistics there are, each with a value for every group."""
        return 1 if self.across_samples else self.input.shape[0]

    @property
    def group_size(self) -> int:
        """How many values share a mean."""
        return math.prod(self.input.shape) // (self.sets * self.groups)

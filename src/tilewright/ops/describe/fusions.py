"""Checks the keywords that fuse a norm's work into a convolution: the prologue, statistics, and backward sums."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from tilewright.kernels.norms.layout import MOST_EXTENT, as_planes
from tilewright.ops.describe import checks
from tilewright.ops.describe.epilogue import Tensors
from tilewright.problem import Problem, Tensor, activations, row_major
from tilewright.problem.epilogue import NormGradient
from tilewright.problem.norm import MOMENTS
from tilewright.problem.prologue import PrologueSpec

PROLOGUE_TERMS = "in_scale", "in_shift"
NORM_TERMS = "norm_mean", "norm_rstd", "norm_weight", "norm_bias"


def _check_image(image: Tensor, purpose: str) -> None:
    """The norms' kernels must be able to walk over it."""
    checks.dtype(f"an {image.name} with {purpose}", image.dtype, checks.FLOATS)
    if image.block or as_planes(image) is None or math.prod(image.shape[2:]) >= MOST_EXTENT:
        wanted = f"fewer than {MOST_EXTENT} evenly spaced pixels, and no blocks of channels"
        raise ValueError(
            f"an {image.name} with {purpose} needs {wanted}, but is {image.shape} with strides {image.strides}"
        )


def _check_term(term: Tensor, samples: int, channels: int) -> None:
    checks.dtype(term.name, term.dtype, checks.FLOATS)
    if term.shape not in ((channels,), (1, channels), (samples, channels)):
        raise ValueError(f"{term.name} must have shape {(channels,)} or {(samples, channels)}, not {term.shape}")


def _by_sample(term: Tensor) -> Tensor:
    return term.with_axes((1, 0), *term.axes) if len(term.shape) == 1 else term


def with_prologue(problem: Problem, tensors: Tensors, activation: Any) -> Problem:
    for term in filter(None, map(tensors.get, PROLOGUE_TERMS)):
        _check_term(term, *problem.input.shape[:2])
    scale, shift = (each and _by_sample(each) for each in map(tensors.get, PROLOGUE_TERMS))
    if not (scale or shift or activation is not None):
        return problem
    _check_image(problem.input, "a prologue")
    return replace(problem, prologue=PrologueSpec(scale, shift, activations.of_one_value("in_activation", activation)))


def with_moments(problem: Problem, statistics: Any) -> Problem:
    checks.one_of("statistics", statistics, (None, "channel", "sample"))
    if statistics is None:
        return problem
    _check_image(problem.output, "statistics")
    if 0 in problem.output.shape:
        raise ValueError(f"an empty output, of shape {problem.output.shape}, has no statistics")
    shape = problem.samples if statistics == "sample" else 1, problem.filters, MOMENTS
    moments = Tensor.dense("moments", "float32", shape, row_major(len(shape)))
    return replace(problem, epilogue=problem.epilogue._replace(moments=moments))


def with_norm_sums(problem: Problem, tensors: Tensors, derivative: Any) -> Problem:
    """Only the backend asks for them, by giving an input gradient the operands of the norm that it feeds."""
    if NORM_TERMS[0] not in tensors:
        return problem
    mean, rstd = (_by_sample(tensors[name]) for name in NORM_TERMS[:2])
    weight, bias = (each and _by_sample(each) for each in map(tensors.get, NORM_TERMS[2:]))
    problem = with_moments(problem, "channel" if mean.shape[0] == 1 else "sample")
    return replace(problem, epilogue=problem.epilogue._replace(norm=NormGradient(mean, rstd, weight, bias, derivative)))

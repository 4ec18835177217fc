"""Checks the keywords that fuse a norm's work into a convolution: the prologue, and the output's statistics."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from tilewright.kernels.norms.layout import MOST_EXTENT, as_planes
from tilewright.ops.describe import checks
from tilewright.ops.describe.epilogue import Tensors
from tilewright.problem import Problem, Tensor, activations, row_major
from tilewright.problem.norm import MOMENTS
from tilewright.problem.prologue import PrologueSpec

PROLOGUE_TERMS = "in_scale", "in_shift"


def _check_image(image: Tensor, purpose: str) -> None:
    """The norms' kernels must be able to walk over it."""
    checks.dtype(f"an {image.name} with {purpose}", image.dtype, checks.FLOATS)
    if image.block or as_planes(image) is None or math.prod(image.shape[2:]) >= MOST_EXTENT:
        wanted = f"fewer than {MOST_EXTENT} evenly spaced pixels, and no blocks of channels"
        raise ValueError(
            f"an {image.name} with {purpose} needs {wanted}, but is {image.shape} with strides {image.strides}"
        )


def check_term(name: str, shape: tuple[int, ...], dtype: str, samples: int, channels: int) -> None:
    checks.dtype(name, dtype, checks.FLOATS)
    if shape not in ((channels,), (1, channels), (samples, channels)):
        raise ValueError(f"{name} must have shape {(channels,)} or {(samples, channels)}, not {shape}")


def _by_sample(term: Tensor | None, input: Tensor) -> Tensor | None:
    if term:
        check_term(term.name, term.shape, term.dtype, *input.shape[:2])
    return term.with_axes((1, 0), *term.axes) if term and len(term.shape) == 1 else term


def with_prologue(problem: Problem, tensors: Tensors, activation: Any) -> Problem:
    scale, shift = (_by_sample(tensors.get(name), problem.input) for name in PROLOGUE_TERMS)
    if not (scale or shift or activation is not None):
        return problem
    _check_image(problem.input, "a prologue")
    return replace(problem, prologue=PrologueSpec(scale, shift, activations.resolved(activation)))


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

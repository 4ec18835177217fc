"""Checks the keywords that say what becomes of the sums, and adds them to a problem."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.ops.describe import checks
from tilewright.problem import EpilogueSpec, Problem, Tensor, activations, sum_dtype
from tilewright.problem.activations import TERMS, Activation

# A call's arrays and numbers, by the names of their arguments.
Tensors = Mapping[str, Tensor]


# The options that every operation with an epilogue ends with.
OPTIONS = "out_dtype", "in_layout", "out_layout", "accumulate"


def output_dtype(input: Tensor, out: Tensor | None, asked: Any) -> str:
    """By default the input's type. That of 8-bit operands would saturate, so they give their sums' type."""
    dtype = out.dtype if out else input.dtype if input.itemsize > 1 else sum_dtype(input.dtype)
    if asked is not None:
        dtype = checks.dtype_name(asked)
        if out and out.dtype != dtype:
            raise TypeError(f"out is {out.dtype}, but out_dtype is {dtype}")
    allowed = [*checks.DTYPES, "int32"] if input.dtype == "int8" else checks.DTYPES
    checks.dtype("out" if out else "out_dtype", dtype, allowed)
    return dtype


def _broadcast(residual: Tensor, output: Tensor) -> Tensor:
    given = ((1, 0),) * (len(output.shape) - len(residual.shape)) + residual.axes
    if len(given) > len(output.shape) or any(
        own not in (1, size) for (own, _), size in zip(given, output.shape, strict=True)
    ):
        raise ValueError(f"residual of shape {residual.shape} does not broadcast to the output's {output.shape}")
    return residual.with_axes(
        *((size, stride if own == size else 0) for (own, stride), size in zip(given, output.shape, strict=True))
    )


def _term_dtypes(name: str, input: Tensor, output: Tensor) -> list[str]:
    if output.dtype == "int32":
        return ["int32", "int8"] if name == "residual" else ["int32"]
    own = [input.dtype, output.dtype] if name == "residual" or input.itemsize > 1 else []
    wide = [*checks.FLOATS, sum_dtype(input.dtype)] if input.itemsize == 1 else ["float32"]
    return list(dict.fromkeys(each for each in (*wide, *own) if name == "residual" or np.dtype(each).itemsize > 1))


def _check_types(tensors: Tensors, input: Tensor, output: Tensor, activation: Activation | None) -> None:
    exact = output.dtype == "int32"
    for name in ("shift", "bias", "alpha", *TERMS, "residual"):
        if tensor := tensors.get(name):
            checks.dtype(
                f"{name} for an int32 output" if exact else name, tensor.dtype, _term_dtypes(name, input, output)
            )
    advice = "an int32 output stays in integers, so {}: choose a float or 8-bit out_dtype"
    for name in ("scale", "beta"):
        if exact and name in tensors and tensors[name].dtype != "int32":
            raise TypeError(advice.format(f"{tensors[name].name} must be an int that fits 32 bits, not a float"))
    if exact and activation and not activation.keeps_integers:
        raise TypeError(advice.format("activation may not divide, or use fractions or functions of floats"))


def _per_filter(term: Tensor, filters: int) -> Tensor:
    if term.shape in ((), (1,)):
        return term.with_axes((filters, 0))
    if term.shape != (filters,):
        name = "an activation's parameter" if term.name in TERMS else term.name
        raise ValueError(f"{name} must be a number, or have shape {(filters,)} or (), not {term.shape}")
    return term


def complete(
    bare: Callable[[Tensor], Problem],
    tensors: Tensors,
    result: Tensor,
    activation: Any,
    layout: str | None,
    keeps_preactivation: Any = False,
) -> Problem:
    """`bare` gives the problem with no epilogue, for an output that is shaped as `result`, the array to return."""
    checks.flag("preactivation", keeps_preactivation)
    preactivation = bare(replace(result, name="preactivation")).output if keeps_preactivation else None
    if out := tensors.get("out"):
        if out.shape != result.shape:
            raise ValueError(f"out must have shape {result.shape}, not {out.shape}")
        result = replace(out, name=result.name)
    problem = bare(result)
    activation = activations.resolved(activation)
    _check_types(tensors, problem.input, result, activation)
    shift, bias = tensors.get("shift"), tensors.get("bias")
    for term in (shift, bias):
        if term and term.shape != (problem.filters,):
            raise ValueError(f"{term.name} must have shape {(problem.filters,)}, not {term.shape}")
    alpha = _per_filter(tensors["alpha"], problem.filters) if "alpha" in tensors else tensors.get("scale")
    if residual := tensors.get("residual"):
        if layout and len(residual.shape) != len(result.shape):
            raise ValueError(
                f"residual must be in out_layout {layout}, as {result.shape} is, not of shape {residual.shape}"
            )
        residual = bare(_broadcast(residual, result)).output
    terms: dict[str, Any] = {name: _per_filter(tensors[name], problem.filters) for name in TERMS if name in tensors}
    if activation and not activation.term_names <= tensors.keys():
        raise ValueError("an activation's parameters must be numbers or arrays, not text")
    given = EpilogueSpec(
        bias, alpha, tensors.get("beta"), residual, shift, preactivation=preactivation, activation=activation
    )
    given = given._replace(**terms)
    if given.has_two_stages:
        checks.dtype("an output with a preactivation, or with sums over its channels,", result.dtype, checks.FLOATS)
    return replace(problem, epilogue=given)

"""Describes a matrix product, as a convolution with no spatial dimension."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

from tilewright.ops.describe import checks, epilogue, layouts
from tilewright.ops.describe.layouts import MATRIX
from tilewright.ops.operation import Described, Operation, OpKind
from tilewright.problem import Axis, Ints, Problem, Tensor, row_major


def _matrices(tensor: Tensor, row: Axis | None = None, column: Axis | None = None) -> Tensor:
    """As a batch of matrices. A vector lacks the `row` or the `column` axis that is given."""
    *outer, last = (*tensor.axes, column) if column else tensor.axes
    return MATRIX.read(tensor.with_axes(*outer, *filter(None, [row]), last))


def _batch_shape(tensor: Tensor) -> Ints:
    return tuple(size for size, _ in tensor.batch[::-1])


def _repeated(tensor: Tensor, sizes: Ints) -> Tensor:
    """With a stride of zero along the batch axes where the tensor is broadcast."""
    given = zip(sizes[::-1], itertools.chain(tensor.batch, itertools.repeat((1, 0))), strict=False)
    return replace(tensor, batch=tuple((size, stride if own > 1 else 0) for size, (own, stride) in given))


def _describe(
    tensors: epilogue.Tensors,
    activation: Any,
    out_dtype: Any,
    in_layout: Any,
    out_layout: Any,
    accumulate: Any,
    precision: Any,
) -> Described:
    a, b = tensors["a"], tensors["b"]
    checks.operands(a, b)
    shapes = f"a of shape {a.shape} and b of shape {b.shape}"
    if not a.shape or not b.shape:
        raise ValueError(f"{shapes} need at least one dimension each")
    has_rows, has_columns = len(a.shape) > 1, len(b.shape) > 1
    input = _matrices(a, row=None if has_rows else (1, 0))
    weight = _matrices(b, column=None if has_columns else (1, 0)).permuted((1, 0))
    if layout := layouts.named("in_layout", in_layout, for_matrices=True):
        layouts.check_stored(a, in_layout)
        input = layout.crop(layout.read(a), weight.shape[1])
    if input.shape[1] != weight.shape[1]:
        raise ValueError(f"{shapes} cannot be multiplied: {input.shape[1]} columns against {weight.shape[1]} rows")
    pairs = list(itertools.zip_longest(*(_batch_shape(each)[::-1] for each in (input, weight)), fillvalue=1))[::-1]
    # NumPy's own broadcasting would turn the sizes that PyTorch traces into constants.
    sizes = tuple(second if first == 1 else first for first, second in pairs)
    if any(second not in (1, size) for (_, second), size in zip(pairs, sizes, strict=True)):
        raise ValueError(f"{shapes} have batch dimensions that do not broadcast")
    allowances = checks.allowances(accumulate, precision)

    dtype = epilogue.output_dtype(a, tensors.get("out"), out_dtype)
    if layout := layouts.named("out_layout", out_layout, for_matrices=True):
        result = layout.dense("output", dtype, (*sizes, input.shape[0], weight.shape[0]))
    else:
        shape = (*sizes, *input.shape[:has_rows], *weight.shape[:has_columns])
        result = Tensor.dense("output", dtype, shape, row_major(len(shape)))

    def bare(output: Tensor) -> Problem:
        row, column = None if has_rows else (1, max(weight.shape[0], 1)), None if has_columns else (1, 1)
        logical = layout.read(output) if layout else _matrices(output, row, column)
        return Problem(_repeated(input, sizes), _repeated(weight, sizes), _repeated(logical, sizes), **allowances)

    return epilogue.complete(bare, tensors, result, activation, out_layout), result


OPERATION = Operation(OpKind.MATMUL, 0, ("a", "b"), epilogue.OPTIONS, _describe)

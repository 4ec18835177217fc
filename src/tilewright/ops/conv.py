"""Convolution, with PyTorch's arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.ops import checks
from tilewright.ops.call import Operation, Request, public
from tilewright.problem import Ints, Problem, Tensor, channels_last, row_major

RANK = 2

Sizes = int | Sequence[int]


def _per_dimension(name: str, value: Any, least: int) -> Ints:
    values = value if isinstance(value, tuple | list) else (value,)
    if len(values) not in (1, RANK):
        raise ValueError(f"{name} must be one integer or {RANK}, not {value!r}")
    return tuple(checks.integer(name, each, least, value) for each in values) * (RANK // len(values))


def _padding(padding: Any) -> tuple[tuple[int, int], ...]:
    if isinstance(padding, str):
        checks.one_of("padding", padding, ("same", "valid"))
        raise NotImplementedError(f"padding={padding!r} is not supported yet: give it in numbers")
    if isinstance(padding, tuple | list) and any(isinstance(each, tuple | list) for each in padding):
        raise NotImplementedError(f"padding for each side, such as {padding!r}, is not supported yet")
    return tuple((pad, pad) for pad in _per_dimension("padding", padding, least=0))


def _suggests_channels_last(tensor: Tensor) -> bool:
    """PyTorch's reading of strides: they never shrink from channels out to samples. If in doubt, it says no."""
    ordered = tensor.permuted(channels_last(len(tensor.shape)))
    ends = [size * stride for size, stride in zip(ordered.shape, ordered.strides, strict=True)]
    nested = all(stride >= end for stride, end in zip(ordered.strides[1:], ends, strict=False))
    return nested and tensor.size > 0 and 0 != ordered.strides[0] != ends[-2]


def _check_shapes(input: Tensor, weight: Tensor, groups: int) -> None:
    if len(input.shape) not in (RANK + 1, RANK + 2):
        raise ValueError(f"input must have shape (N, C, H, W), not {input.shape}")
    if len(weight.shape) != RANK + 2 or 0 in weight.shape[2:]:
        raise ValueError(f"weight must have shape (K, C, R, S) with at least one tap, not {weight.shape}")
    channels = input.shape[-RANK - 1]
    if weight.shape[0] % groups:
        raise ValueError(f"groups={groups} does not divide the {weight.shape[0]} filters of weight {weight.shape}")
    if weight.shape[1] * groups != channels:
        raise ValueError(
            f"weight of shape {weight.shape} with groups={groups} needs {weight.shape[1] * groups} channels, "
            f"but input of shape {input.shape} has {channels}"
        )


def _describe(
    tensors: Sequence[Tensor], stride: Any, padding: Any, dilation: Any, groups: Any, padding_mode: Any, *keywords: Any
) -> Problem:
    input, weight, bias = tensors[0], tensors[1], next(iter(tensors[2:]), None)
    checks.operands(input, weight)
    _check_shapes(input, weight, checks.integer("groups", groups, least=1))
    checks.bias(bias, input.dtype, weight.shape[0])
    checks.one_of("padding_mode", padding_mode, ("zeros", "reflect", "replicate", "circular"))
    strides, dilations = _per_dimension("stride", stride, least=1), _per_dimension("dilation", dilation, least=1)
    pads = _padding(padding)

    padded = tuple(size + sum(pad) for size, pad in zip(input.shape[-RANK:], pads, strict=True))
    window = tuple((taps - 1) * step + 1 for taps, step in zip(weight.shape[2:], dilations, strict=True))
    if any(size < needed for size, needed in zip(padded, window, strict=True)):
        raise ValueError(
            f"weight of shape {weight.shape} with dilation={dilation!r} spans {window}, which is larger than "
            f"input of shape {input.shape} with padding={padding!r}, which spans {padded}"
        )
    sizes = [(size - needed) // step + 1 for size, needed, step in zip(padded, window, strides, strict=True)]
    shape = (input.shape[0], weight.shape[0], *sizes)
    checks.extents(f"the output for padding={padding!r}", shape)

    checks.keywords(*keywords)
    if len(input.shape) == RANK + 1:
        raise NotImplementedError(f"unbatched input is not supported yet: add a dimension before {input.shape}")
    if groups != 1:
        raise NotImplementedError(f"grouped convolution is not supported yet: got groups={groups}")
    if padding_mode != "zeros":
        raise NotImplementedError(f"padding_mode={padding_mode!r} is not supported yet")

    order = channels_last if _suggests_channels_last(input) or _suggests_channels_last(weight) else row_major
    output = Tensor.dense("output", input.dtype, shape, order(len(shape)))
    return Problem(input, weight, output, bias, strides, pads, dilations)


_CONV2D = Operation(("input", "weight", "bias"), _describe)


def _hashable(sizes: Any) -> Any:
    return tuple(sizes) if type(sizes) is list else sizes


@public
def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    padding_mode: str = "zeros",
    alpha: Any = 1.0,
    residual: Any = None,
    beta: float = 1.0,
    activation: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    in_layout: str | None = None,
    out_layout: str | None = None,
    precision: str | None = None,
    accumulate: str = "fp32",
) -> Request:
    """As `torch.nn.functional.conv2d`: `input` is (N, C, H, W), `weight` is (K, C, R, S), and `bias` is (K,).

    The layout is read from the strides. The result is of the input's kind and type, in the memory format that PyTorch
    would give it. Sums are fp32, and are rounded once.
    """
    window = _hashable(stride), _hashable(padding), _hashable(dilation), groups, padding_mode
    keywords = alpha, residual, beta, activation, out, out_dtype, in_layout, out_layout, precision, accumulate
    return _CONV2D, (input, weight) if bias is None else (input, weight, bias), window + keywords

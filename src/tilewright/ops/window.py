"""Reads a convolution's stride, padding and dilation in all their spellings, and works out the output's size."""

from __future__ import annotations

from typing import Any

from tilewright.ops import checks
from tilewright.problem import Ints, Tensor, ceil_div

Pads = tuple[tuple[int, int], ...]


def _spread(name: str, value: Any, rank: int) -> list[Any]:
    values = list(value) if isinstance(value, tuple | list) else [value]
    if len(values) not in (1, rank):
        raise ValueError(f"{name} must be one value, or one for each of the {rank} dimensions, not {value!r}")
    return values * (rank // len(values))


def _positive(name: str, value: Any, rank: int) -> Ints:
    return tuple(checks.integer(name, each, 1, value) for each in _spread(name, value, rank))


def _pads(padding: Any, sizes: Ints, spans: Ints, strides: Ints) -> Pads:
    if isinstance(padding, str):
        checks.one_of("padding", padding, ("same", "valid"))
        totals = [
            max((ceil_div(size, stride) - 1) * stride + span - size, 0) if padding == "same" else 0
            for size, span, stride in zip(sizes, spans, strides, strict=True)
        ]
        return tuple((total // 2, total - total // 2) for total in totals)
    pads = []
    for each in _spread("padding", padding, len(sizes)):
        sides = each if isinstance(each, tuple | list) else (each, each)
        if len(sides) != 2:
            raise ValueError(f"padding for each side must be (before, after) pairs, not {padding!r}")
        before, after = (checks.integer("padding", side, 0, padding) for side in sides)
        pads.append((before, after))
    return tuple(pads)


def _check_mode(mode: Any, padding: Any, pads: Pads, input: Tensor) -> None:
    checks.one_of("padding_mode", mode, ("zeros", "reflect", "replicate", "circular"))
    for size, pad in zip(input.shape[-len(pads) :], pads, strict=True):
        most = {"reflect": size - 1, "circular": size, "replicate": checks.LIMIT if size else 0}.get(mode, checks.LIMIT)
        if any(pad) and max(pad) > most:
            raise ValueError(
                f"padding={padding!r} is too wide for padding_mode={mode!r} on input of shape {input.shape}"
            )


def resolve(
    input: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, mode: Any
) -> tuple[Ints, Pads, Ints, Ints]:
    """The strides, the (before, after) pads, the dilations, and the output's size."""
    rank = len(weight.shape) - 2
    strides, dilations, sizes = (
        _positive("stride", stride, rank),
        _positive("dilation", dilation, rank),
        input.shape[-rank:],
    )
    spans = tuple((taps - 1) * step + 1 for taps, step in zip(weight.shape[2:], dilations, strict=True))
    pads = _pads(padding, sizes, spans, strides)
    _check_mode(mode, padding, pads, input)
    padded = tuple(size + sum(pad) for size, pad in zip(sizes, pads, strict=True))
    if any(size < span for size, span in zip(padded, spans, strict=True)):
        raise ValueError(
            f"weight of shape {weight.shape} with dilation={dilation!r} spans {spans}, which is larger than "
            f"input of shape {input.shape} with padding={padding!r}, which spans {padded}"
        )
    output_size = tuple((size - span) // step + 1 for size, span, step in zip(padded, spans, strides, strict=True))
    checks.extents(f"the output for padding={padding!r}", output_size)
    return strides, pads, dilations, output_size

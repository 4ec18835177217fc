"""Reads a convolution's stride, padding and dilation in all their spellings, and works out the output's size."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.ops.describe import checks
from tilewright.problem import Ints, ceil_div

Sizes = int | Sequence[int]
Padding = Sizes | str | Sequence[tuple[int, int]]
OPTIONS = "stride", "padding", "dilation", "groups", "padding_mode"

Pads = tuple[tuple[int, int], ...]


def _spread(name: str, value: Any, rank: int) -> list[Any]:
    values = list(value) if isinstance(value, tuple | list) else [value]
    if len(values) not in (1, rank):
        raise ValueError(f"{name} must be one value, or one for each of the {rank} dimensions, not {value!r}")
    return values * (rank // len(values))


def integers(name: str, value: Any, rank: int, least: int = 1) -> Ints:
    return tuple(checks.integer(name, each, least, value) for each in _spread(name, value, rank))


def _spans(weight: Ints, dilations: Ints) -> Ints:
    return tuple((taps - 1) * step + 1 for taps, step in zip(weight[2:], dilations, strict=True))


def _pads(padding: Any, sizes: Ints, spans: Ints, strides: Ints) -> Pads:
    if isinstance(padding, str):
        checks.one_of("padding", padding, ("same", "valid"))
        totals = [
            max((ceil_div(size, stride) - 1) * stride + span - size, 0) if padding == "same" else 0
            for size, span, stride in zip(sizes, spans, strides, strict=True)
        ]
        return tuple((total // 2, total - total // 2) for total in totals)
    return numeric_pads(padding, len(sizes))


def numeric_pads(padding: Any, rank: int) -> Pads:
    pads = []
    for each in _spread("padding", padding, rank):
        sides = each if isinstance(each, tuple | list) else (each, each)
        if len(sides) != 2:
            raise ValueError(f"padding for each side must be (before, after) pairs, not {padding!r}")
        before, after = (checks.integer("padding", side, 0, padding) for side in sides)
        pads.append((before, after))
    return tuple(pads)


def _check_mode(mode: Any, padding: Any, pads: Pads, input: Ints) -> None:
    checks.one_of("padding_mode", mode, ("zeros", "reflect", "replicate", "circular"))
    for size, pad in zip(input[-len(pads) :], pads, strict=True):
        most = {"reflect": size - 1, "circular": size, "replicate": checks.LIMIT if size else 0}.get(mode, checks.LIMIT)
        if any(pad) and max(pad) > most:
            raise ValueError(f"padding={padding!r} is too wide for padding_mode={mode!r} on input of shape {input}")


def resolve(
    input: Ints, weight: Ints, stride: Any, padding: Any, dilation: Any, mode: Any
) -> tuple[Ints, Pads, Ints, Ints]:
    """From two shapes: the strides, the (before, after) pads, the dilations, and the output's size."""
    rank = len(weight) - 2
    strides, dilations = integers("stride", stride, rank), integers("dilation", dilation, rank)
    sizes, spans = input[-rank:], _spans(weight, dilations)
    pads = _pads(padding, sizes, spans, strides)
    _check_mode(mode, padding, pads, input)
    padded = tuple(size + sum(pad) for size, pad in zip(sizes, pads, strict=True))
    if any(size < span for size, span in zip(padded, spans, strict=True)):
        raise ValueError(
            f"weight of shape {weight} with dilation={dilation!r} spans {spans}, which is larger than "
            f"input of shape {input} with padding={padding!r}, which spans {padded}"
        )
    output_size = tuple((size - span) // step + 1 for size, span, step in zip(padded, spans, strides, strict=True))
    checks.extents(f"the output for padding={padding!r}", output_size)
    return strides, pads, dilations, output_size


def resolve_transposed(
    input: Ints, weight: Ints, stride: Any, padding: Any, output_padding: Any, dilation: Any
) -> tuple[Ints, Pads, Ints, Ints]:
    """The same for a transposed convolution, whose pads are cut from its output."""
    rank = len(weight) - 2
    strides, dilations = integers("stride", stride, rank), integers("dilation", dilation, rank)
    pads, extras = numeric_pads(padding, rank), integers("output_padding", output_padding, rank, least=0)
    if any(extra >= max(steps) for extra, *steps in zip(extras, strides, dilations, strict=True)):
        raise ValueError(
            f"output_padding={output_padding!r} must be smaller than stride={stride!r} or dilation={dilation!r}"
        )
    each_axis = zip(input[-rank:], strides, _spans(weight, dilations), pads, extras, strict=True)
    output_size = tuple((size - 1) * step + span - sum(pad) + extra for size, step, span, pad, extra in each_axis)
    if any(size < 1 for size in (*input[-rank:], *output_size)):
        raise ValueError(
            f"input of shape {input} and weight of shape {weight} with padding={padding!r} leave no output: "
            f"its size would be {output_size}"
        )
    checks.extents(f"the output for stride={stride!r}", output_size)
    return strides, pads, dilations, output_size


def untransposed(output_size: Sequence[int], padding: Any, output_padding: Any) -> tuple[Pads, Ints]:
    """The pads of the convolution whose input gradient is this transposed one, and the size of its input, which is
    smaller than the output where `output_padding` puts some outputs past every tap."""
    rank = len(output_size)
    extras = integers("output_padding", output_padding, rank, least=0)
    sides = list(zip(output_size, numeric_pads(padding, rank), extras, strict=True))
    pads = tuple((before, max(after - extra, 0)) for _, (before, after), extra in sides)
    return pads, tuple(size - max(extra - after, 0) for size, (_, after), extra in sides)

"""Applies a sliding window to a spatially sharded image, with no padded copy of a shard.

The outputs whose windows lie within a rank's own rows are computed from the shard itself. The few at each seam are
computed from a small image of the rows around that seam, which one exchange brings together.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed import _functional_collectives as collectives

from tilewright.autograd.sharded.shards import Shards, chunks, is_channels_last, laid_out, refuse_idle_ranks, waited

# From some rows of the output to the rows of the input that they need.
Needs = Callable[[range], range]


class Segment(NamedTuple):
    """Rows of the output, and the rows of the input that give them. A seam's come by the exchange."""

    outputs: range
    inputs: range
    is_seam: bool


def _segments(outputs: range, own: range, needs: Needs, extra: int) -> list[Segment]:
    """The first seam takes so many `extra` rows."""
    first = bisect_left(outputs, own.start, key=lambda row: needs(range(row, row + 1)).start) + extra
    stop = bisect_right(outputs, own.stop, key=lambda row: needs(range(row, row + 1)).stop)
    cuts = [(outputs[:first], True), (outputs[first:stop], False), (outputs[stop:], True)]
    return [
        Segment(rows, needs(rows), is_seam) for rows, is_seam in (cuts if first < stop else [(outputs, True)]) if rows
    ]


def _common(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


class _Exchange(torch.autograd.Function):
    """Each rank gets the rows that it wants, in order. `sent` has the rows of this rank's shard for each rank.

    The shard passes through too, so that the seams' gradients are added to its own in place.
    """

    @staticmethod
    def forward(context: Any, shard: Any, sent: list[list[range]], received: list[int], group: Any) -> tuple[Any, Any]:
        context.rows, context.counts = [rows for each in sent for rows in each], [sum(map(len, each)) for each in sent]
        context.received, context.group = received, group
        pieces = torch.cat([shard[:0], *(shard[rows.start : rows.stop] for rows in context.rows)]).contiguous()
        return shard.view_as(shard), waited(collectives.all_to_all_single(pieces, received, context.counts, group))

    @staticmethod
    def backward(context: Any, of_shard: Any, of_seams: Any) -> tuple[Any, ...]:
        exchanged = collectives.all_to_all_single(
            of_seams.contiguous(), context.counts, context.received, context.group
        )
        total, exchanged = of_shard.clone(), waited(exchanged)
        pieces = exchanged.split([*map(len, context.rows)]) if context.rows else ()
        for rows, piece in zip(context.rows, pieces, strict=True):
            total[rows.start : rows.stop] += piece
        return total, None, None, None


def _exchanged(
    shards: Shards, shard: Any, owned: Sequence[range], seams: Sequence[Sequence[range]]
) -> tuple[Any, list[Any]]:
    """The shard, and an image for each of this rank's seams."""
    rank, dims = shards.mesh.get_local_rank(shards.across), ((shards.axis, 1), (0, -1))
    own, start = owned[rank], owned[rank].start
    sent = [
        [range(rows.start - start, rows.stop - start) for each in wanted if (rows := _common(each, own))]
        for wanted in seams
    ]
    # The rows arrive by their owner, and then by their seam.
    counts = [[len(_common(each, rows)) for each in seams[rank]] for rows in owned]
    group = shards.mesh, shards.across
    shard, received = _Exchange.apply(shard.movedim(*dims), sent, [*map(sum, counts)], group)
    pieces = received.split([count for each in counts for count in each]) if seams[rank] else ()
    shard, step = shard.movedim(*dims[::-1]), len(seams[rank])
    images = [torch.cat(pieces[index::step]).movedim(*dims[::-1]) for index in range(step)]
    return shard, [laid_out(each, is_channels_last(shard)) for each in images]


def own_segments(shards: Shards, image: Any, output_rows: int, needs: Needs) -> tuple[list[tuple[Segment, Any]], int]:
    """This rank's segments in order, each with its input, and how many of their outputs are its own.

    A rank with no outputs works on the last one, so that it too has a result to differentiate.
    """
    ranks, rank = shards.mesh.size(shards.across), shards.mesh.get_local_rank(shards.across)
    owned, outputs = chunks(int(image.shape[shards.axis]), ranks), chunks(output_rows, ranks)
    last = range(output_rows - 1, output_rows)
    segments = [_segments(rows or last, own, needs, 0) for rows, own in zip(outputs, owned, strict=True)]
    if any(each.is_seam for own in segments for each in own) and image.requires_grad and torch.is_grad_enabled():
        # Then each rank both gives and takes in the backward exchange, if only to itself.
        segments = [_segments(rows or last, own, needs, 1) for rows, own in zip(outputs, owned, strict=True)]
    shard, seams = shards.local_image(image), [[each.inputs for each in own if each.is_seam] for own in segments]
    is_unwanted = any(seams) and not all(
        any(_common(each, own) for wanted in seams for each in wanted) for own in owned
    )
    if is_unwanted or not all(outputs):
        refuse_idle_ranks([image])
    shard, images = _exchanged(shards, shard, owned, seams) if any(seams) else (shard, [])

    def input_of(segment: Segment) -> Any:
        if segment.is_seam:
            return images.pop(0)
        return shard.narrow(shards.axis, segment.inputs.start - owned[rank].start, len(segment.inputs))

    return [(each, input_of(each)) for each in segments[rank]], len(outputs[rank])


def joined(results: Sequence[Any], axis: int, rows: int) -> Any:
    """A rank's segments as one tensor, with so many rows."""
    whole = torch.cat(results, axis) if len(results) > 1 else results[0]
    return whole if rows else whole.narrow(axis, 0, 0)

"""Removes concatenations: our calls write their results straight into slices of one channels-last buffer.

Inductor copies the other pieces in. A concatenation whose pieces are a run of a longer one's, as in a dense block, is a
view of that one's buffer. The new nodes have the targets below, which lowering.py replaces.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from tilewright.autograd.norms import NORM
from tilewright.problem import VECTOR_BYTES
from tilewright.torch.inductor.call_nodes import INPUT, CallNode, call_nodes
from tilewright.torch.inductor.editing import Editor, before_copy, marked_node, whole_views
from tilewright.torch.nodes import LAYERS, base, depends_on_data, same, value

_aten = torch.ops.aten
_CAT = _aten.cat.default
_SPLITS = _aten.split.Tensor, _aten.split_with_sizes.default


def new_buffer() -> None:
    """Memory for the node's value."""


def slice_of(buffer: Any, *written: Any) -> None:
    """The view of the buffer that the node's value is, once those pieces have been written."""


def copied(place: Any, source: Any) -> None:
    """The place, with the source's values in it."""


def _axis(cat: Node) -> int:
    return int((*cat.args, 0)[1] % value(cat).dim())


def _whole_splits(pieces: Sequence[Node], axis: int) -> Iterator[Node]:
    """With the tensor that was split along the axis, in the place of all its parts in order."""
    pieces = list(pieces)
    while pieces:
        split = pieces[0].args[0] if pieces[0].target is operator.getitem else None
        if split and split.target in _SPLITS and (*split.args, 0)[2] % value(pieces[0]).dim() == axis:
            parts = [(operator.getitem, (split, index)) for index in range(len(value(split)))]
            if [(each.target, each.args) for each in pieces[: len(parts)]] == parts:
                pieces[: len(parts)] = [split.args[0]]
        yield pieces.pop(0)


def _pieces(cat: Node) -> list[Node]:
    """Through copies, splits and inner concatenations."""
    found, axis = list[Node](), _axis(cat)
    for piece in map(before_copy, _whole_splits(cat.args[0], axis)):
        found += _pieces(piece) if piece.target == _CAT and _axis(piece) == axis else [piece]
    return found


def _is_seen(node: Node) -> bool:
    """Whether the graph returns it, or a view of it. Then it must stay a tensor of its own."""
    return any(
        user.op == "output"
        or (base(user) is not user and _is_seen(user))
        or (user.target in _SPLITS and _is_seen(user))
        for user in node.users
    )


def _can_be_shared(cat: Node) -> bool:
    whole, pieces = value(cat), [*map(value, _pieces(cat))]
    if whole.dim() < 3 or _axis(cat) == 0 or cat.kwargs or depends_on_data(whole) or _is_seen(cat):
        return False
    is_alike = all((each.dtype, each.device, each.dim()) == (whole.dtype, whole.device, whole.dim()) for each in pieces)
    # TMA needs every slice to start at a multiple of 16 bytes.
    return is_alike and all(same(each.shape[1] * each.itemsize % VECTOR_BYTES, 0) for each in pieces)


def _writer(piece: Node, axis: int) -> Node | None:
    """The node with our channels-last result of which this piece is a whole view, if that can go into a slice."""
    result, image = base(piece), value(piece).movedim(1, -1)
    is_norm = result.target is operator.getitem and result.args[0].target == NORM and result.args[1] == 0
    if not (is_norm or result.target in LAYERS) or "place" in result.meta or _is_seen(result):
        return None
    if result.target in LAYERS and CallNode(result).op_call.options["shuffle"] != 1:
        return None
    if (way := next((each for each in whole_views(result) if [result, *each][-1] is piece), None)) is None:
        return None
    own = value(result).movedim(1, -1) if result is piece else value(result)
    if not (image.is_contiguous() and own.is_contiguous() and same(own.shape[-1], image.shape[-1])):
        return None
    # A result with other dimensions than the piece, such as a batch of frames, needs a slice with no gaps.
    if not same(own.shape, image.shape):
        return result if axis == 2 and same(image.shape[0], 1) else None
    # Norms and statistics need evenly spaced pixels.
    return result if axis <= 2 or (not is_norm and all(len(each.users) == 1 for each in (result, *way))) else None


def _run_in(pieces: list[Node], longer: list[Node]) -> int | None:
    return next((at for at in range(len(longer)) if longer[at : at + len(pieces)] == pieces), None)


class _Buffer:
    """Holds the `pieces` of the longest of some concatenations. Each is written when it is first needed."""

    def __init__(self, editor: Editor, cat: Node) -> None:
        self._editor, self._axis, self._pieces = editor, _axis(cat), _pieces(cat)
        self._starts = [0, *itertools.accumulate(value(each).shape[self._axis] for each in self._pieces)]
        self._written: dict[int, Node] = {}
        with (whole := value(cat)).fake_mode:
            self._example = whole.new_empty(whole.movedim(1, -1).shape).movedim(-1, 1)
        self._buffer: Node | None = None

    def _slice(self, before: Node, first: int, stop: int, *written: Node) -> Node:
        if self._buffer is None:
            self._buffer = marked_node(before, new_buffer, self._example)
        elif self._buffer > before:
            before.prepend(self._buffer)
        with self._example.fake_mode:
            view = _aten.slice(self._example, self._axis, self._starts[first], self._starts[stop])
        return marked_node(before, slice_of, view, self._buffer, *written)

    def _write(self, index: int, before: Node) -> Node:
        piece = self._pieces[index]
        if not (result := _writer(piece, self._axis)):
            place = self._slice(before, index, index + 1)
            return marked_node(before, copied, value(place), place, piece)
        call = result.args[0] if result.target is operator.getitem else result
        place = result.meta["place"] = self._slice(call, index, index + 1)
        with self._example.fake_mode:
            place.meta["val"] = (
                value(place) if result is piece else value(place).movedim(1, -1).view(value(result).shape)
            )
        # It is no argument of the operator, so until lowering only this keeps it alive.
        place.is_impure = lambda *_, **__: True
        result.meta["val"] = value(place)
        self._editor.changed.add(result)
        return piece

    def serves(self, cat: Node) -> bool:
        return _axis(cat) == self._axis and _run_in(_pieces(cat), self._pieces) is not None

    def view_for(self, cat: Node) -> Node:
        """Concatenations must come in the graph's order."""
        first = _run_in(pieces := _pieces(cat), self._pieces)
        assert first is not None
        for index in (indices := range(first, first + len(pieces))):
            self._written[index] = self._written.get(index) or self._write(index, cat)
        return self._slice(cat, first, indices.stop, *map(self._written.__getitem__, indices))


def _skip_copies_of_slices(graph: Any) -> None:
    """A layer that was given a channels-last copy of a concatenation reads the slice itself."""
    for layer in (each for each in call_nodes(graph) if each.node.target in LAYERS):
        if (source := before_copy(layer.tensors[INPUT])).target is slice_of:
            layer.change(layer.op_call, layer.replacing(INPUT, source))


def remove_concatenations(graph: Any) -> None:
    editor, buffers = Editor(graph), dict[Node, _Buffer]()
    cats = [each for each in graph.find_nodes(op="call_function", target=_CAT) if _can_be_shared(each)]
    for cat in sorted(cats, key=lambda each: -len(_pieces(each))):
        if shared := next((each for each in buffers.values() if each.serves(cat)), None):
            buffers[cat] = shared
        elif any(_writer(piece, _axis(cat)) for piece in _pieces(cat)):
            buffers[cat] = _Buffer(editor, cat)
    for cat, view in [(cat, buffers[cat].view_for(cat)) for cat in sorted(buffers)]:
        cat.replace_all_uses_with(view)
        editor.changed.add(view)
    _skip_copies_of_slices(graph)
    editor.refresh_all()

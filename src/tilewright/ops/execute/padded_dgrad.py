"""An input gradient under any padding mode: that of the padded input, with the padding's share folded back."""

from __future__ import annotations

from typing import Any

from tilewright.ops.describe import checks, images, window
from tilewright.ops.describe.window import Pads
from tilewright.ops.execute.dispatch import Perform, dispatch
from tilewright.ops.request import Request
from tilewright.runtime import dlpack


def _folded(gradient: Any, pads: Pads, mode: str) -> Any:
    """Adds the gradient of the padding to that of the inputs which it copies, in place and in a fixed order."""
    array, kind = dlpack.with_kind("gradient", gradient)
    library = kind.library
    for axis, (before, after) in enumerate(pads, -len(pads)):
        along = library.moveaxis(array, axis, 0)
        size = along.shape[0] - before - after
        head, inner, tail = along[:before], along[before : before + size], along[before + size :]
        if mode == "reflect":
            inner[1 : 1 + before] += library.flip(head, (0,))
            inner[size - 1 - after : size - 1] += library.flip(tail, (0,))
        elif mode == "circular":
            inner[size - before :] += head
            inner[:after] += tail
        else:
            inner[:1] += head.sum(0)
            inner[size - 1 :] += tail.sum(0)
        array = library.moveaxis(inner, 0, axis)
    return kind.dense_copy(array)


def dispatch_dgrad(request: Request, through_pytorch: Perform) -> Any:
    """As `dispatch`. Padding that copies inputs is first treated as more input."""
    (operation, names, numbers, _, *options), _, arrays, precision = request
    size, stride, padding, dilation, groups, mode, winograd = options
    if mode == "zeros":
        return dispatch(request, through_pytorch)
    rank, shape, weight = (
        operation.rank,
        checks.shape("input_size", size),
        tuple(dlpack.with_kind(names[1], arrays[1])[0].shape),
    )
    images.check_dimensions(rank, "input", shape)
    images.check_weight(rank, weight, 1)
    pads = window.resolve(shape, weight, stride, padding, dilation, mode)[1]
    padded = *shape[:-rank], *(extent + sum(pad) for extent, pad in zip(shape[-rank:], pads, strict=True))
    structure = operation, names, numbers, None, padded, stride, 0, dilation, groups, "zeros", winograd
    # Another library's arrays may be immutable, so the result stays one of ours until it is complete.
    gradient, _ = dlpack.with_kind(names[0], arrays[0])
    if gradient is arrays[0]:
        return _folded(dispatch((structure, (), arrays, precision), through_pytorch), pads, mode)
    padded_gradient = dispatch((structure, (), [gradient, arrays[1]], precision or "ieee"), through_pytorch)
    return dlpack.hand_back(_folded(padded_gradient, pads, mode), arrays[0])

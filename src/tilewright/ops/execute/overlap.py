"""Whether `out` shares memory with anything, exactly: two slices of one buffer may interleave and yet be apart."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilewright.problem import Tensor

# The search is exponential for contrived strides. Views made by slicing and transposing need a few steps.
_MAX_WORK = 1_000_000
_ORIGIN = 1 << 60


def _outline(tensor: Tensor, offset_bytes: int = 0) -> Any:
    """An array with the tensor's strides over memory that is never touched."""
    strides = tuple(stride * tensor.itemsize for stride in tensor.strides)
    place = {"data": (_ORIGIN + offset_bytes, True), "shape": tensor.shape, "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__={"version": 3, "typestr": f"V{tensor.itemsize}", **place}))


def _may_meet(first: Any, second: Any) -> bool:
    return np.may_share_memory(first, second, _MAX_WORK)  # type: ignore[arg-type]


def _check_distinct(out: Tensor) -> None:
    """If two elements coincide, so do two whose indices first differ from zero in the same dimension."""
    view = _outline(out)
    while view.ndim and view.size:
        if _may_meet(view[:1], view[1:]):
            raise ValueError(f"out has elements that share memory: its shape is {out.shape}, its strides {out.strides}")
        view = view[0, ...]


@lru_cache(maxsize=4096)
def _check_apart(out: Tensor, other: Tensor, offset_bytes: int) -> None:
    def places(tensor: Tensor) -> Any:
        return tensor.itemsize, [axis for axis in enumerate(tensor.axes[::-1]) if axis[1][0] > 1]

    if other.name == "residual" and offset_bytes == 0 and places(other) == places(out):
        return
    if _may_meet(_outline(out), _outline(other, offset_bytes)):
        exception = ", and is not the very same view" if other.name == "residual" else ""
        raise ValueError(f"out overlaps {other.name}{exception}")


def checker(inputs: Sequence[Tensor], out: Tensor) -> Callable[[Sequence[int]], None]:
    """A function of the inputs' addresses and then out's, which raises if they overlap."""
    _check_distinct(out)
    span = out.span_bytes
    near = [range(span.start - each.span_bytes.stop + 1, span.stop - each.span_bytes.start) for each in inputs]

    def check(addresses: Sequence[int]) -> None:
        for tensor, offsets, address in zip(inputs, near, addresses, strict=False):
            if (offset := address - addresses[-1]) in offsets:
                _check_apart(out, tensor, offset)

    return check

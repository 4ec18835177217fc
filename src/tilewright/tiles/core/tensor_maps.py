"""Describing a problem's tensors to TMA."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from tilewright.lang import Value, parameter, thread_index, when
from tilewright.problem import Ints, Tensor, channels_last
from tilewright.targets.nvidia import tma
from tilewright.targets.nvidia.swizzle import SPANS_BYTES
from tilewright.targets.nvidia.tensor_map import ALIGNMENT_BYTES, MAX_RANK, MAX_STRIDE_BYTES, TENSOR_MAP, TensorMap


def geometry(tensor: Tensor) -> tuple[str, int, Ints, Ints]:
    """A tensor map's first fields, for an (N, C, ...) tensor whose channels are adjacent. Batch axes come next, and
    blocks of channels last."""
    tensor = tensor.unblocked()
    axes = tuple(tensor.axes[dimension] for dimension in channels_last(len(tensor.shape))) + tensor.batch
    # A dimension of size one may have any stride, but TMA checks them all.
    strides = (stride * tensor.itemsize if size > 1 else ALIGNMENT_BYTES for size, stride in axes[1:])
    return tensor.name, tensor.itemsize, tuple(size for size, _ in axes), tuple(strides)


def box_map(tensor: Tensor, *box: int, rounds_to_tf32: bool = False) -> TensorMap:
    """The box is one element thick in the dimensions that it leaves out."""
    thin = [1] * (len(geometry(tensor)[2]) - len(box))
    return TensorMap(*geometry(tensor), (*box, *thin), rounds_to_tf32=rounds_to_tf32)


@lru_cache(maxsize=64)
def can_describe(tensor: Tensor) -> bool:
    """Whether the channels are adjacent, and every row of them starts on a 16-byte boundary."""
    _, _, shape, strides = geometry(tensor)
    if tensor.block and (tensor.shape[1] % shape[0] or shape[0] * tensor.itemsize < SPANS_BYTES[0]):
        return False
    return (
        (tensor.strides[1] == 1 or tensor.shape[1] == 1)
        and tensor.alignment_bytes >= ALIGNMENT_BYTES
        and len(shape) <= MAX_RANK
        and all(stride % ALIGNMENT_BYTES == 0 and 0 <= stride < MAX_STRIDE_BYTES for stride in strides)
    )


def declare_map(name: str, value: Callable[[Any], TensorMap]) -> Value:
    map = parameter(name, value, TENSOR_MAP)
    with when(thread_index() == 0):
        tma.prefetch(map)
    return map

"""Describing a problem's tensors to TMA."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.lang import Value, parameter, thread_index, when
from tilewright.problem import Ints, Problem, Tensor, channels_last
from tilewright.targets.nvidia import tma
from tilewright.targets.nvidia.tensor_map import ALIGNMENT_BYTES, MAX_STRIDE_BYTES, TENSOR_MAP, TensorMap


def geometry(tensor: Tensor) -> tuple[str, int, Ints, Ints]:
    """A tensor map's first fields, for an (N, C, ...) tensor whose channels are adjacent."""
    ordered = tensor.permuted(channels_last(len(tensor.shape)))
    # A dimension of size one may have any stride, but TMA checks them all.
    strides = (
        stride * tensor.itemsize if size > 1 else ALIGNMENT_BYTES
        for size, stride in zip(ordered.shape[1:], ordered.strides[1:], strict=True)
    )
    return tensor.name, tensor.itemsize, ordered.shape, tuple(strides)


def can_describe(tensor: Tensor) -> bool:
    """Whether the channels are adjacent, and every row of them starts on a 16-byte boundary."""
    return (
        (tensor.strides[1] == 1 or tensor.shape[1] == 1)
        and tensor.alignment_bytes >= ALIGNMENT_BYTES
        and all(stride % ALIGNMENT_BYTES == 0 and 0 <= stride < MAX_STRIDE_BYTES for stride in geometry(tensor)[3])
    )


def declare_map(name: str, value: Callable[[Problem], TensorMap]) -> Value:
    map = parameter(name, value, TENSOR_MAP)
    with when(thread_index() == 0):
        tma.prefetch(map)
    return map

"""The kinds of array that calls take. No array library is imported here until one of its arrays has been seen."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from operator import attrgetter
from typing import Any

import numpy as np

from tilewright.problem import FP8_DTYPES, VECTOR_BYTES, Tensor

# All that planning depends on, in the library's own objects so that it is quick to make:
# (kind, device, dtype, shape, strides, address modulo 16). The last is None unless the array is plain memory, whose
# bytes at its address are its values. No other array is ever read or written by its address.
Signature = tuple[Any, ...]

# No offset into a tensor is this large, and nearly every real address is, which spares most calls a closer look.
LEAST_USUAL_ADDRESS = 1 << 40


class NoStorage(ValueError):
    """A tensor wraps others, as a batched gradient does, so only PyTorch's dispatcher can reach its values."""


def _alignment_bytes(remainder: int) -> int:
    return remainder & -remainder or VECTOR_BYTES


class ArrayKind(ABC):
    """What a call needs of one array library: to describe, address and allocate its arrays, and to find its stream."""

    name: str
    library: Any
    # The address of an array's first element. An attribute and not a method, since every call uses it several times.
    address: Callable[[Any], int]

    @abstractmethod
    def signature(self, array: Any) -> Signature: ...

    def outline(self, array: Any) -> Signature:
        """The signature of an array that may have no memory, as while PyTorch traces."""
        return *self.signature(array)[:-1], 0

    def is_plain(self, array: Any) -> bool:
        return self.signature(array)[-1] is not None

    @abstractmethod
    def as_plain(self, name: str, array: Any) -> Any:
        """A copy of an array that is not plain memory. Raises if it has no values to copy."""

    @abstractmethod
    def describe(self, name: str, signature: Signature) -> Tensor: ...

    @abstractmethod
    def dtype(self, name: str) -> Any: ...

    def converted(self, array: Any, dtype: str) -> Any:
        return array.astype(self.dtype(dtype))

    @abstractmethod
    def dense_copy(self, array: Any) -> Any:
        """With no gaps, and its dimensions in the same order."""

    @abstractmethod
    def gpu(self, device: Any) -> int | None:
        """The CUDA device's index, or None for the host."""

    @abstractmethod
    def allocator(self, tensor: Tensor, device: Any) -> Callable[[], Any]:
        """A function that gets a new dense array like `tensor` from the library's own allocator."""

    def stream_getter(self, device: Any) -> Callable[[], int]:
        """A function that gives the handle of the caller's current stream."""
        return lambda: 0

    @abstractmethod
    def wait_for(self, array: Any) -> None:
        """Waits for the caller's stream on an array's device, unless that stream is being captured."""

    def is_deterministic(self) -> bool:
        """Whether the library's settings ask for the same bits in every process."""
        return False

    @abstractmethod
    def is_read_only(self, array: Any) -> bool: ...

    def announce_write(self, out: Any, name: str = "out") -> None:
        """Comes before each write to an array of the caller's."""
        if self.is_read_only(out):
            raise ValueError(f"{name} is read-only")

    def default_precision(self, dtype: Any, flag: str) -> str | None:
        """Gives "tf32" if the library's own settings allow that for this type, in its "conv" or its "matmul"."""
        return None


class NumPy(ArrayKind):
    """NumPy's arrays, which are on the host."""

    name = "NumPy"

    def __init__(self) -> None:
        self.library, self.address = np, attrgetter("ctypes.data")

    def signature(self, array: Any) -> Signature:
        # Asking NumPy would import its masked arrays.
        is_masked = type(array) is not np.ndarray and np.any(getattr(array, "mask", False))
        return (
            self,
            "cpu",
            array.dtype,
            array.shape,
            array.strides,
            None if is_masked else self.address(array) % VECTOR_BYTES,
        )

    def as_plain(self, name: str, array: Any) -> Any:
        raise ValueError(f"{name} has masked elements, which have no value: fill them first")

    def dtype(self, name: str) -> Any:
        return np.dtype(name)

    def dense_copy(self, array: Any) -> Any:
        return array.copy(order="K")

    def wait_for(self, array: Any) -> None:
        """The host has no stream."""

    def describe(self, name: str, signature: Signature) -> Tensor:
        _, _, dtype, shape, strides_bytes, remainder = signature
        size = dtype.itemsize
        if not dtype.isnative or not size:
            raise TypeError(f"{name} must hold numbers in this machine's byte order, not {dtype}")
        if dtype.kind in "fiV" and any(offset % size for offset in (*strides_bytes, remainder)):
            raise ValueError(f"{name} has elements that are not aligned to their size: its strides are {strides_bytes}")
        return Tensor(
            name, dtype.name, shape, tuple(step // size for step in strides_bytes), _alignment_bytes(remainder)
        )

    def gpu(self, device: Any) -> int | None:
        return None

    def allocator(self, tensor: Tensor, device: Any) -> Callable[[], Any]:
        return _dense_allocator(np.empty, tensor)

    def is_read_only(self, array: Any) -> bool:
        return not getattr(array.flags, "writeable", True)


def _dense_allocator(empty: Callable[..., Any], tensor: Tensor) -> Callable[[], Any]:
    # Dimensions of size one share their stride with the next slower one, and must come after it.
    order = sorted(range(len(tensor.shape)), key=lambda d: (-tensor.strides[d], tensor.shape[d] <= 1))
    stored, axes = tuple(tensor.shape[d] for d in order), tuple(order.index(d) for d in range(len(order)))
    dtype = np.dtype(tensor.dtype)
    return lambda: empty(stored, dtype).transpose(axes)


class CuPy(NumPy):
    """CuPy's arrays, which follow NumPy's interface on a GPU."""

    name = "CuPy"

    def __init__(self) -> None:
        self.library = sys.modules["cupy"]
        self.address = attrgetter("data.ptr")

    def signature(self, array: Any) -> Signature:
        data = array.data
        return self, data.device_id, array.dtype, array.shape, array.strides, data.ptr % VECTOR_BYTES

    def gpu(self, device: Any) -> int | None:
        return int(device)

    def allocator(self, tensor: Tensor, device: Any) -> Callable[[], Any]:
        def empty(shape: Any, dtype: Any) -> Any:
            with self.library.cuda.Device(device):
                return self.library.empty(shape, dtype)

        if tensor.dtype not in FP8_DTYPES:
            return _dense_allocator(empty, tensor)
        # CuPy allocates no fp8, but lets bytes be viewed as that.
        new_bytes = _dense_allocator(empty, replace(tensor, dtype="uint8"))
        return lambda: new_bytes().view(self.dtype(tensor.dtype))

    def wait_for(self, array: Any) -> None:
        if not (stream := self.library.cuda.get_current_stream(array.device.id)).is_capturing():
            stream.synchronize()

    def stream_getter(self, device: Any) -> Callable[[], int]:
        return lambda: self.library.cuda.get_current_stream(device).ptr


class PyTorch(ArrayKind):
    """PyTorch's tensors on the CPU or a GPU, with its flags for TF32 and for determinism."""

    name = "PyTorch"

    def __init__(self) -> None:
        self.library = sys.modules["torch"]
        self.address, flags = self.library.Tensor.data_ptr, self.library._C
        self._is_deterministic = flags._get_deterministic_algorithms
        self._is_cudnn_deterministic = flags._get_cudnn_deterministic

    def signature(self, array: Any) -> Signature:
        """A lazily negated tensor holds its values' opposites. A ZeroTensor, or one whose storage has been freed, has
        only its offset for an address. Sparse, nested and wrapped ones lack an address, a shape or strides."""
        try:
            address = array.data_ptr()
            if (
                address >= LEAST_USUAL_ADDRESS
                or address != array.storage_offset() * array.itemsize
                or not array.numel()
            ):
                remainder = None if array.is_neg() else address % VECTOR_BYTES
                return self, array.device, array.dtype, array.shape, array.stride(), remainder
        except RuntimeError:
            pass
        return self, array.device, array.dtype, None, None, None

    def as_plain(self, name: str, array: Any) -> Any:
        self._check_device(name, array.device)
        if array.layout != self.library.strided or array.is_nested:
            kind = "nested" if array.is_nested else str(array.layout).removeprefix("torch.")
            raise TypeError(f"{name} must be a dense tensor, not a {kind} one")
        if not self.library._C._has_storage(array):
            raise NoStorage(f"{name} wraps other tensors, and has no memory of its own")
        if array._is_zerotensor():
            if name == "out":
                raise ValueError("out is read-only: it is a ZeroTensor")
            return self.dense_copy(array)
        if array.is_neg() and self.is_plain(array._neg_view()):
            return self.dense_copy(array)
        raise ValueError(f"{name} has no memory behind it: its storage may have been freed")

    def dtype(self, name: str) -> Any:
        return getattr(self.library, name)

    def converted(self, array: Any, dtype: str) -> Any:
        return array.to(self.dtype(dtype))

    def dense_copy(self, array: Any) -> Any:
        return array.clone()

    @staticmethod
    def _check_device(name: str, device: Any) -> None:
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"{name} must be on the CPU or a CUDA device, not on {device}")

    def outline(self, array: Any) -> Signature:
        return self, array.device, array.dtype, array.shape, array.stride(), 0

    def describe(self, name: str, signature: Signature) -> Tensor:
        _, device, dtype, shape, strides, remainder = signature
        self._check_device(name, device)
        return Tensor(name, str(dtype).removeprefix("torch."), tuple(shape), strides, _alignment_bytes(remainder))

    def gpu(self, device: Any) -> int | None:
        return int(device.index) if device.type == "cuda" else None

    def allocator(self, tensor: Tensor, device: Any) -> Callable[[], Any]:
        torch, dtype = self.library, getattr(self.library, tensor.dtype)
        if device.type == "cuda" and torch.cuda.device_count() == 1:
            # Inductor's own way takes half as long, but knows only the current device.
            shape, strides = (tuple(map(int, each)) for each in (tensor.shape, tensor.strides))
            return partial(torch._C._dynamo.guards._empty_strided_cuda, shape, strides, dtype)
        # Taking the type and the device from a tensor is quicker than parsing them.
        model = torch.empty(0, dtype=dtype, device=device)
        return partial(model.new_empty_strided, tensor.shape, tensor.strides)

    def stream_getter(self, device: Any) -> Callable[[], int]:
        if device.type == "cpu":
            return super().stream_getter(device)
        # torch.cuda.current_stream() takes 6 us, which is half of a whole call.
        return partial(self.library._C._cuda_getCurrentRawStream, device.index)

    def wait_for(self, array: Any) -> None:
        cuda = self.library.cuda
        if array.is_cuda and not cuda.is_current_stream_capturing():
            cuda.current_stream(array.device).synchronize()

    def is_deterministic(self) -> bool:
        return self._is_deterministic() or self._is_cudnn_deterministic()

    def is_read_only(self, array: Any) -> bool:
        return False

    def announce_write(self, out: Any, name: str = "out") -> None:
        # Autograd then refuses to use the values that it saved from before.
        self.library.autograd.graph.increment_version(out)

    def default_precision(self, dtype: Any, flag: str) -> str | None:
        if dtype is not self.library.float32:
            return None
        flags = self.library._C
        # Without cuDNN, PyTorch convolves by matrix products.
        flag = flag if flags._get_cudnn_enabled() else "matmul"
        # This is `fp32_precision` in a tenth of the time. The older `allow_tf32` raises once that has been set.
        return "tf32" if flags._get_fp32_precision_getter("cuda", flag) == "tf32" else None


def pytorch_for(values: Sequence[Any]) -> Any:
    """The `torch` module if any of the values may be its tensor, and otherwise None.

    Dynamo traces this. It would go through all of `sys.modules` for one look there, and fail if that grew meanwhile.
    """
    for value in values:
        if hasattr(type(value), "__torch_function__"):
            import torch

            return torch
    return None


_CLASSES = {("numpy", "ndarray"): NumPy, ("cupy", "ndarray"): CuPy, ("torch", "Tensor"): PyTorch}


@cache
def _instance(kind: type[ArrayKind]) -> ArrayKind:
    return kind()


def _kind_of(array_type: type) -> ArrayKind | None:
    for (module, name), kind in _CLASSES.items():
        if module in sys.modules and issubclass(array_type, getattr(sys.modules[module], name)):
            return _instance(kind)
    return None


class _Kinds(dict[type, ArrayKind | None]):
    def __missing__(self, array_type: type) -> ArrayKind | None:
        return self.setdefault(array_type, _kind_of(array_type))


# Every call asks for each of its arrays, and a dict is three times as quick as a cached function.
kind_of: Callable[[type], ArrayKind | None] = _Kinds().__getitem__

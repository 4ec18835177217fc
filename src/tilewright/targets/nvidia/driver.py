"""Devices, loading and launching, through the CUDA driver. Importing this needs cuda-bindings."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from tilewright.lang import Kernel, Launch
from tilewright.lang.tree import Items, Pointer
from tilewright.targets.chip import H100, Chip, Speeds
from tilewright.targets.nvidia import compiler
from tilewright.targets.nvidia.tensor_map import Im2colMap, TensorMap
from tilewright.targets.nvidia.threads import starts_early


class DriverError(RuntimeError):
    pass


def call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        raise DriverError(f"{function.__name__} failed with {status.name}")
    return results[0] if len(results) == 1 else results


class Device:
    """One GPU, through the primary context that PyTorch and CuPy also use."""

    def __init__(self, index: int) -> None:
        call(cu.cuInit, 0)
        self.newest_cuda = call(cu.cuDriverGetVersion) // 1000
        handle = call(cu.cuDeviceGet, index)

        def fact(name: str) -> int:
            return int(
                call(cu.cuDeviceGetAttribute, getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle)
            )

        self.context = call(cu.cuDevicePrimaryCtxRetain, handle)
        name = call(cu.cuDeviceGetName, 256, handle).split(b"\0")[0].decode()
        # Clocks are in kHz, and memory moves its bus's bits twice in each of its cycles.
        memory_gb_per_s = round(2 * fact("MEMORY_CLOCK_RATE") * fact("GLOBAL_MEMORY_BUS_WIDTH") / 8e6)
        own = fact("CLOCK_RATE") // 1000, memory_gb_per_s
        self.chip = Chip(
            name=name,
            target=f"sm{fact('COMPUTE_CAPABILITY_MAJOR')}{fact('COMPUTE_CAPABILITY_MINOR')}",
            sms=fact("MULTIPROCESSOR_COUNT"),
            shared_bytes=fact("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            l2_bytes=fact("L2_CACHE_SIZE"),
            # A chip that shares the host's memory may report no rate for it.
            speeds=Speeds(*own, is_geforce="GeForce" in name) if all(own) else H100.speeds,
        )

    def check_compiler(self) -> None:
        if (needed := compiler.version()[0]) > self.newest_cuda:
            raise DriverError(
                f"NVRTC {needed} makes code that this driver, for CUDA {self.newest_cuda}, cannot load: "
                f"update the driver, or install tilewright[cu{self.newest_cuda}]"
            )

    @contextmanager
    def current(self) -> Iterator[None]:
        call(cu.cuCtxPushCurrent, self.context)
        try:
            yield
        finally:
            call(cu.cuCtxPopCurrent)

    def load(self, kernel: Kernel, code: bytes) -> Any:
        with self.current():
            function = call(cu.cuModuleGetFunction, call(cu.cuModuleLoadData, code), kernel.name.encode())
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call(cu.cuFuncSetAttribute, function, limit, kernel.shared_bytes)
        return function

    def launcher(
        self, launches: Sequence[tuple[Any, Launch]], operands: Sequence[str]
    ) -> Callable[[Sequence[int], int], None]:
        return _launcher(self, launches, operands)

    def call(self, function: Any, *arguments: Any) -> Any:
        with self.current():
            return call(function, *arguments)

    def is_capturing(self, stream: int) -> bool:
        return bool(self.call(cu.cuStreamIsCapturing, stream))


def _encode(map: TensorMap) -> Any:
    def wide(values: Sequence[int]) -> list[Any]:
        return [cu.cuuint64_t(value) for value in values]

    def narrow(values: Sequence[int]) -> list[Any]:
        return [cu.cuuint32_t(value) for value in values]

    element = "TFLOAT32" if map.rounds_to_tf32 else f"UINT{8 * map.itemsize}"
    array = (
        getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
        len(map.shape),
        map.address,
        wide(map.shape),
        wide(map.strides_bytes),
    )
    modes = (
        cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{map.row_bytes}B"),
        cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if isinstance(map, Im2colMap):
        walk = list(map.lower), list(map.upper), *map.box, narrow((1, *map.traversal, 1))
        return call(cu.cuTensorMapEncodeIm2col, *array, *walk, *modes)
    return call(cu.cuTensorMapEncodeTiled, *array, narrow(map.box), narrow([1] * len(map.box)), *modes)


class _BoundLaunch:
    """A launch whose arguments are laid out once, so that a call only patches addresses."""

    def __init__(self, function: Any, launch: Launch, operands: Sequence[str], addresses: Sequence[int]) -> None:
        self.function = function
        # Each with its operand's index, and its offset into that.
        self.maps: list[tuple[Any, int, int]] = []
        self.pointers: list[tuple[Any, int, int]] = []
        self._numbers: list[Any] = []
        places = []
        for parameter, argument in zip(launch.kernel.parameters, launch.arguments, strict=True):
            if isinstance(argument, TensorMap):
                index = operands.index(argument.operand)
                self.maps.append((_encode(argument.at(addresses[index])), index, argument.offset_bytes))
                places.append(self.maps[-1][0].getPtr())
            elif isinstance(argument, Pointer):
                cell = np.ctypeslib.as_ctypes_type(parameter.symbol.type.numpy)()
                self.pointers.append((cell, operands.index(argument.operand), argument.offset_bytes))
                places.append(ctypes.addressof(cell))
            elif isinstance(argument, Items):
                places.append(self._lay_out(argument, operands))
            else:
                self._numbers.append(np.array(argument, parameter.symbol.type.numpy))
                places.append(self._numbers[-1].ctypes.data)
        self._places = (ctypes.c_void_p * len(places))(*places)
        self.arguments = ctypes.addressof(self._places)

        self.config = config = cu.CUlaunchConfig()
        config.gridDimX, config.blockDimX = launch.blocks, launch.kernel.grid.threads
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.sharedMemBytes = launch.kernel.shared_bytes
        if starts_early(launch.kernel):
            early = cu.CUlaunchAttribute()
            early.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [early], 1

    def _lay_out(self, items: Items, operands: Sequence[str]) -> int:
        """Gives the array's address. Each pointer in it is patched like one that is an argument of its own."""
        array = np.array([0 if isinstance(each, Pointer) else each for each in items.values], items.type.numpy)
        cell = np.ctypeslib.as_ctypes_type(array.dtype)
        for index, each in enumerate(items.values):
            if isinstance(each, Pointer):
                place = cell.from_buffer(array, index * array.itemsize)
                self.pointers.append((place, operands.index(each.operand), each.offset_bytes))
        self._numbers.append(array)
        return array.ctypes.data


def _launcher(
    gpu: Device, launches: Sequence[tuple[Any, Launch]], operands: Sequence[str]
) -> Callable[[Sequence[int], int], None]:
    """A function of the operands' addresses and a stream that starts each (loaded function, launch) in turn.

    It is on the path of every call, so it calls the driver directly, in whatever context the thread has. If that is
    another GPU's, or none, the driver refuses, and is asked again in ours.
    """
    bound: list[_BoundLaunch] = []
    # The addresses that the tensor maps hold. A weight's seldom changes.
    unknown: Sequence[int] = [-1] * len(operands)
    last_addresses = unknown
    lock, last_stream = threading.Lock(), 0
    replace, launch_kernel = cu.cuTensorMapReplaceAddress, cu.cuLaunchKernelEx

    def start(addresses: Sequence[int], stream: int) -> None:
        nonlocal last_stream, last_addresses
        # The driver copies the arguments during the launch; until then they are this thread's.
        with lock:
            if not bound:
                with gpu.current():
                    bound.extend([_BoundLaunch(function, launch, operands, addresses) for function, launch in launches])
            if stream != last_stream:
                for each in bound:
                    each.config.hStream = stream
                last_stream = stream
            known, last_addresses = last_addresses, unknown
            for each in bound:
                for map, index, offset in each.maps:
                    if addresses[index] != known[index] and replace(map, addresses[index] + offset)[0]:
                        gpu.call(replace, map, addresses[index] + offset)
                for pointer, index, offset in each.pointers:
                    # Adding 0 would lose the sign of a number that is -0.0.
                    pointer.value = addresses[index] + offset if offset else addresses[index]
                if launch_kernel(each.config, each.function, each.arguments, 0)[0]:
                    gpu.call(launch_kernel, each.config, each.function, each.arguments, 0)
            last_addresses = addresses

    return start

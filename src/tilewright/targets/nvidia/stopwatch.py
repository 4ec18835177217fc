"""Times GPU work by replaying it as a CUDA graph on a stream of its own, so that the host's speed does not count."""

from __future__ import annotations

import ctypes
import statistics
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

from cuda.bindings import driver as cu

from tilewright.targets.nvidia.driver import Device, DriverError, call


def copy(gpu: Device, destination: int, source: int, size_bytes: int, stream: int) -> None:
    with gpu.current():
        call(cu.cuMemcpyDtoDAsync, destination, source, size_bytes, stream)


@cache
def _event_elapsed_time() -> Any:
    """The function as CUDA 12.0 has it. cuda-bindings 13 would call a later version, which drivers before 12.8 lack."""
    address, _ = call(cu.cuGetProcAddress, b"cuEventElapsedTime", 12000, 0)
    handle = ctypes.c_void_p
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_float), handle, handle)(int(address))


def _elapsed_us(start: Any, end: Any) -> float:
    milliseconds = ctypes.c_float()
    if status := _event_elapsed_time()(milliseconds, int(start), int(end)):
        raise DriverError(f"cuEventElapsedTime failed with {cu.CUresult(status).name}")
    return 1e3 * milliseconds.value


def median_times_us(gpu: Device, contenders: Sequence[Callable[[int], None]], rounds: int, after: int) -> list[float]:
    """Each contender puts its work on the stream that it is given. They run in turns, once stream `after` is idle."""
    with gpu.current(), ExitStack() as cleanup:

        def owned(handle: Any, destroy: Any) -> Any:
            cleanup.callback(call, destroy, handle)
            return handle

        call(cu.cuStreamSynchronize, after)
        stream = owned(call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING), cu.cuStreamDestroy)
        start, end = (owned(call(cu.cuEventCreate, 0), cu.cuEventDestroy) for _ in range(2))
        graphs = []
        for contender in contenders:
            call(cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
            try:
                contender(int(stream))
            finally:
                graph = owned(call(cu.cuStreamEndCapture, stream), cu.cuGraphDestroy)
            graphs.append(owned(call(cu.cuGraphInstantiate, graph, 0), cu.cuGraphExecDestroy))

        def time_us(graph: Any) -> float:
            # The first replay keeps the GPU busy while the host queues the timed one.
            call(cu.cuGraphLaunch, graph, stream)
            call(cu.cuEventRecord, start, stream)
            call(cu.cuGraphLaunch, graph, stream)
            call(cu.cuEventRecord, end, stream)
            call(cu.cuEventSynchronize, end)
            return _elapsed_us(start, end)

        times = [[time_us(graph) for graph in graphs] for _ in range(rounds)]
        return [statistics.median(column) for column in zip(*times, strict=True)]

"""Times our call beside PyTorch's, on the same tensors. docs/benchmarks.md gives the reasons for the method."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

import tilewright
from tilewright.cli.results import Method, Result
from tilewright.cli.suite import Layer

ROUNDS = 15
ROTATION_BYTES = 150_000_000
MAX_SETS = 256
MIN_GRAPH_CALLS = 6
EAGER_CALLS = 200

Call = Callable[..., Any]
Operands = Sequence[Any]

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


def random_operands(layer: Layer, method: Method, device: str = "cuda") -> Operands:
    def normal(*shape: int, scale: float = 1.0) -> Any:
        return (torch.randn(shape, device=device) * scale).to(DTYPES[method.dtype])

    if layer.op in ("matmul", "linear"):
        a, scale = normal(layer.n, layer.c), layer.c**-0.5
        return a, normal(layer.c, layer.k, scale=scale) if layer.op == "matmul" else normal(
            layer.k, layer.c, scale=scale
        ).T
    weight_shape = (layer.k, *layer.taps, layer.c // layer.groups)
    weight = normal(*weight_shape, scale=torch.Size(weight_shape[1:]).numel() ** -0.5)
    operands = normal(layer.n, *layer.size, layer.c).movedim(-1, 1), weight.movedim(-1, 1)
    if method.layout == "channels-last" and len(layer.size) > 1:
        return operands
    return [operand.clone(memory_format=torch.contiguous_format) for operand in operands]


def calls(layer: Layer) -> tuple[Call, Call]:
    """Ours, and the peer's."""
    if layer.op in ("matmul", "linear"):
        return tilewright.matmul, torch.matmul
    ours, peer = getattr(tilewright, layer.op), getattr(torch.nn.functional, layer.op)
    stride, padding, dilation, groups = layer.stride, layer.padding, layer.dilation, layer.groups
    return (
        lambda x, w: ours(x, w, None, stride, padding, dilation, groups),
        lambda x, w: peer(x, w, None, stride, padding, dilation, groups),
    )


def _graph_timer(call: Call, sets: Sequence[Operands]) -> Callable[[], float]:
    graph, count = torch.cuda.CUDAGraph(), max(len(sets), MIN_GRAPH_CALLS)
    with torch.cuda.graph(graph):
        # Holding the outputs makes them rotate too.
        outputs = [call(*sets[index % len(sets)]) for index in range(count)]
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def time_us() -> float:
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / len(outputs)

    return time_us


def _eager_timer(call: Call, sets: Sequence[Operands]) -> Callable[[], float]:
    sequence = [sets[index % len(sets)] for index in range(max(len(sets), EAGER_CALLS))]

    def time_us() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for operands in sequence:
            call(*operands)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6 / len(sequence)

    return time_us


def median_times_us(contenders: Sequence[Call], sets: Sequence[Operands], method: Method) -> list[float]:
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.benchmark_limit = 10 if method.quick else 0
    for call in contenders:
        call(*sets[0])
    timers = [(_eager_timer if method.eager else _graph_timer)(call, sets) for call in contenders]
    times = [[timer() for timer in timers] for _ in range(ROUNDS)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def measure(layer: Layer, method: Method) -> Result:
    """Raises NotImplementedError for a layer that we cannot run yet."""
    ours, peer = calls(layer)
    first = random_operands(layer, method)
    output = ours(*first)
    torch.backends.cudnn.benchmark = False
    exact = peer(*(operand.double() for operand in first))
    error = float((output - exact).norm() / exact.norm())
    del exact

    size_bytes = sum(tensor.nbytes for tensor in (*first, output))
    count = min(ROTATION_BYTES // size_bytes + 1, MAX_SETS - 1)
    sets = [first, *(random_operands(layer, method) for _ in range(count))]
    ours_us, peer_us = median_times_us([ours, peer], sets, method)
    flops = 2 * output.numel() * first[1].numel() // layer.k
    return Result(layer.family, layer.name, ours_us, peer_us, flops, size_bytes, error)

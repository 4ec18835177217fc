"""Times our call beside PyTorch's, on the same tensors. docs/benchmarks.md gives the reasons for the method."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewright.cli.bench.calls import Call, Operands
from tilewright.cli.bench.comparison import comparison_for
from tilewright.cli.bench.results import Method, Result
from tilewright.cli.problems import Case
from tilewright.cli.roofline import floor_of
from tilewright.runtime.engines import gpu

ROUNDS = 15
ROTATION_BYTES = 150_000_000
MAX_SETS = 256
MIN_GRAPH_CALLS = 6
EAGER_CALLS = 200


Timer = Callable[[], float]


def graph_timer(call: Call, sets: Sequence[Operands], least_calls: int = MIN_GRAPH_CALLS) -> Timer:
    graph, count = torch.cuda.CUDAGraph(), max(len(sets), least_calls)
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


def eager_timer(call: Call, sets: Sequence[Operands], least_calls: int = EAGER_CALLS) -> Timer:
    sequence = [sets[index % len(sets)] for index in range(max(len(sets), least_calls))]

    def time_us() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for operands in sequence:
            call(*operands)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6 / len(sequence)

    return time_us


def medians(timers: Sequence[Timer]) -> list[float]:
    times = [[timer() for timer in timers] for _ in range(ROUNDS)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def median_times_us(contenders: Sequence[tuple[Call, Sequence[Operands]]], method: Method) -> list[float]:
    """Each contender comes with its sets of operands."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.benchmark_limit = 10 if method.quick else 0
    for call, sets in contenders:
        call(*sets[0])
    return medians([(eager_timer if method.eager else graph_timer)(*contender) for contender in contenders])


def _several(results: Any) -> Operands:
    return results if isinstance(results, tuple) else [results]


def measure(case: Case, method: Method) -> tuple[Result, float]:
    """With the most error that would be right."""
    if case.op_call.precision:
        torch.backends.cudnn.conv.fp32_precision = torch.backends.cuda.matmul.fp32_precision = case.op_call.precision
    comparison = comparison_for(case, method)
    first = comparison.operands()
    results = _several(comparison.ours(*first))
    torch.backends.cudnn.benchmark = False
    pairs = zip(results, _several(comparison.exact(*first)), strict=True)
    # Python's own max would let a NaN pass.
    error = float(torch.stack([(ours - exact).norm() / exact.norm() for ours, exact in pairs]).max())
    del pairs

    count = min(ROTATION_BYTES // sum(each.nbytes for each in (*first, *results)) + 1, MAX_SETS - 1)
    sets = [first, *(comparison.operands() for _ in range(count))]
    peer_sets = [comparison.for_peers(each) for each in sets]
    ours_us, *peers_us = median_times_us(
        [(comparison.ours, sets), *((peer, peer_sets) for peer in comparison.peers())], method
    )
    flops, size_bytes = comparison.passes * case.flops, comparison.passes * case.bytes
    about = first[0].itemsize, case.text, comparison.passes * floor_of(case, gpu(0).chip).us
    result = Result(case.family, case.name, ours_us, min(peers_us), flops, size_bytes, error, *about)
    return result, comparison.tolerance

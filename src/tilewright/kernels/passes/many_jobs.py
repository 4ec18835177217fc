"""Runs many elementwise jobs in one launch. A graph uses it for all the arithmetic that it does on weights alone.

The formulas are compiled in, and the jobs are rows of two tables among the arguments. A block finds its job by a binary
search. A thread has one place in the first and last dimensions, and walks the middle one. For a filter that becomes
channels-last those are its taps, so a warp reads one stretch of memory, and each of its stores is to adjacent channels.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tilewright.kernels.core.plan import traced
from tilewright.lang import (
    Launch,
    Value,
    block_index,
    constant,
    element_type,
    f32,
    grid,
    i32,
    i64,
    load,
    loop,
    maths,
    minimum,
    pointer,
    select,
    store,
    thread_index,
    when,
)
from tilewright.lang.tree import Pointer
from tilewright.problem import Tensor, ceil_div
from tilewright.problem.elementwise import Formula, Job
from tilewright.targets import Chip
from tilewright.targets.capabilities import follow_previous_kernel
from tilewright.targets.nvidia.table import MOST_ARGUMENT_BYTES, Table

THREADS = 128
LOADS_IN_FLIGHT = 9

# A job's row has these numbers, and then three strides for each source.
END_BLOCK, FORMULA, OUTER, MIDDLE, INNER, OFFSET_BYTES, STRIDES = range(7)


def _sqrt(x: Value) -> Value:
    """The chip's own takes a subnormal number for zero, so a tiny one is scaled up first."""
    return select(maths.absolute(x) < 2.0**-100, maths.sqrt(x * 2.0**48) * 2.0**-24, maths.sqrt(x))


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "sqrt": _sqrt,
}


def _most_sources(formulas: Sequence[Formula]) -> int:
    return max(1, *(len(each.source_dtypes) for each in formulas))


def capacity(formulas: Sequence[Formula]) -> int:
    """How many jobs with these formulas fit among the arguments, beside the output's address."""
    sources = _most_sources(formulas)
    return (MOST_ARGUMENT_BYTES - i64.bytes) // ((STRIDES + 3 * sources) * i32.bytes + sources * i64.bytes)


@dataclass(frozen=True)
class Batch:
    """The jobs of one launch. Their results lie in one buffer, in the same order."""

    jobs: Sequence[Job]
    chip: Chip

    @cached_property
    def formulas(self) -> tuple[Formula, ...]:
        return tuple(sorted({job.formula for job in self.jobs}, key=repr))

    @cached_property
    def sources(self) -> list[list[Tensor]]:
        return [job.sources(f"source_{index}") for index, job in enumerate(self.jobs)]

    @property
    def arrays(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        size_bytes = self.jobs[-1].offset_bytes + self.jobs[-1].bytes
        return [*itertools.chain(*self.sources)], [Tensor("output", "uint8", (size_bytes,), (1,))]

    @cached_property
    def end_blocks(self) -> list[int]:
        threads = min(THREADS, self.chip.threads)
        return [*itertools.accumulate(ceil_div(job.shape[0] * job.shape[2], threads) for job in self.jobs)]

    def numbers(self) -> Iterator[int]:
        most = _most_sources(self.formulas)
        for job, end_block in zip(self.jobs, self.end_blocks, strict=True):
            yield from (end_block, self.formulas.index(job.formula), *job.shape, job.offset_bytes)
            yield from itertools.chain(*job.strides, *[(0, 0, 0)] * (most - len(job.strides)))

    def addresses(self) -> Iterator[int | Pointer]:
        most = _most_sources(self.formulas)
        for own in self.sources:
            yield from (Pointer(each.name) for each in own)
            yield from [0] * (most - len(own))

    @cached_property
    def launches(self) -> list[Launch]:
        return [traced(many_jobs, self.formulas, self.chip).bind(self)]


def _evaluate(formula: Formula, elements: Sequence[Value]) -> Value:
    values: list[Value] = []
    unread = iter(elements)
    for name, first, *rest in formula.steps:
        if name == "load":
            values.append(next(unread).to(f32))
        elif name == "constant":
            values.append(constant(first, f32))
        elif name == "round":
            values.append(values[first].to(element_type(*rest)).to(f32))
        else:
            values.append(_FUNCTIONS[name](*(values[step] for step in (first, *rest))))
    return values[-1].to(element_type(formula.dtype))


def _run_job(formula: Formula, row: Sequence[Value], starts: Sequence[Value], output: Value, index: Value) -> None:
    """`starts` has the sources' addresses, and `index` counts the job's threads."""
    types, result_bytes = [*map(element_type, formula.source_dtypes)], element_type(formula.dtype).bytes
    outer, inner, middles = index // row[INNER], index % row[INNER], row[MIDDLE]

    def element(source: int, middle: Value, inside: Value) -> Value:
        strides = (row[STRIDES + 3 * source + axis] for axis in range(3))
        offset: Any = sum(map(operator.mul, (outer, middle, inner), strides))
        return load(types[source], starts[source] + offset.to(i64) * types[source].bytes, inside)

    for first in loop(0, middles, LOADS_IN_FLIGHT, "middle"):
        loaded = []
        for middle in (first + step for step in range(LOADS_IN_FLIGHT)):
            inside = (outer < row[OUTER]) & (middle < middles)
            loaded.append((middle, inside, [element(source, middle, inside) for source in range(len(types))]))
        for middle, inside, elements in loaded:
            offset_bytes = row[OFFSET_BYTES] + ((outer * middles + middle) * row[INNER] + inner) * result_bytes
            store(output + offset_bytes.to(i64), _evaluate(formula, elements), inside)


def many_jobs(formulas: tuple[Formula, ...], chip: Chip) -> None:
    threads, rows, sources = min(THREADS, chip.threads), capacity(formulas), _most_sources(formulas)
    width, output = STRIDES + 3 * sources, pointer("output")
    addresses = Table("addresses", lambda batch: [*batch.addresses()], i64, rows * sources)
    numbers = Table("numbers", lambda batch: [*batch.numbers()], i32, rows * width)
    grid(lambda batch: batch.end_blocks[-1], threads)

    # Counts the jobs that end at or before this block, and keeps the last such end. An unused row's is 0.
    job = first_block = constant(0, i32)
    for step in (1 << bit for bit in reversed(range(rows.bit_length()))):
        end = numbers[minimum(job + step - 1, rows - 1) * width + END_BLOCK]
        is_past = (end > 0) & (end <= block_index())
        job, first_block = select(is_past, job + step, job), select(is_past, end, first_block)
    row = [numbers[job * width + column] for column in range(width)]
    starts = [addresses[job * sources + source] for source in range(sources)]
    follow_previous_kernel(chip)

    for index, formula in enumerate(formulas):
        with when(row[FORMULA] == index):
            _run_job(formula, row, starts, output, (block_index() - first_block) * threads + thread_index())

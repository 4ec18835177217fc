"""The end of a split sum: adds the parts in a fixed order, and applies the epilogue once.

The parts are dense, so a thread takes the same offset in all of them.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.kernels.core.plan import Pass, traced
from tilewright.kernels.passes.cost import pass_cost
from tilewright.lang import Launch, Value, block_index, grid, i64, load, parameter, pointer, store, thread_index
from tilewright.problem import Fallback, Ints, Problem, ceil_div
from tilewright.problem.rewrites import PARTS, parts_order, split_k
from tilewright.targets import Chip
from tilewright.targets.capabilities import follow_previous_kernel
from tilewright.tiles.core.divide import Divisor, unravel
from tilewright.tiles.core.pixels import Pixel
from tilewright.tiles.core.spec import KernelSpec, spec_of
from tilewright.tiles.core.strided import Strided
from tilewright.tiles.epilogue.epilogue import Epilogue
from tilewright.tiles.epilogue.fallback import exact_total
from tilewright.tiles.epilogue.terms import OutputTerms

THREADS = 256


def sum_parts(spec: KernelSpec, splits: int, order: Ints, chip: Chip) -> None:
    def extent(dimension: int) -> Divisor:
        return Divisor.declare("extent", lambda p: (*p.output.shape, *(size for size, _ in p.output.batch))[dimension])

    parts, size = pointer(PARTS), parameter("size", lambda problem: problem.output.size)
    epilogue = Epilogue(spec.output)
    threads = min(THREADS, chip.threads)
    grid(lambda problem: ceil_div(problem.output.size, threads), threads)
    index = block_index() * threads + thread_index()
    dimensions = [*order, *range(len(order), len(order) + spec.input.batch_axes)]
    digits = unravel(index, [extent(dimension) for dimension in dimensions[:-1]])
    sample, filter, *rest = (digits[dimensions.index(dimension)] for dimension in sorted(dimensions))

    def place_in(tensor: Strided) -> Value:
        pixel = tensor.pixel(rest[spec.rank :], sample, rest[: spec.rank][::-1])
        return tensor.at_channel(pixel, filter)

    output, inside = place_in(Strided("output", spec.output)), index < size
    follow_previous_kernel(chip)
    terms, type = epilogue.terms(filter), spec.product.sum_type
    residual = None
    if added := spec.output.residual:
        residual = load(added.type, place_in(Strided("residual", added)), inside & epilogue.adds_residual)
    first, *others = [load(type, parts + (size * part + index).to(i64) * type.bytes, inside) for part in range(splits)]
    total = sum(others, first)
    if spec.fallback:
        pixel = Pixel(rest[: spec.rank][::-1], sample, inside)
        total = exact_total(spec.fallback, OutputTerms, total, lambda own: own.of(rest[spec.rank :], pixel, filter))
    store(output, epilogue.apply(total, terms, residual).to(spec.output.type), inside)


def step(problem: Problem, splits: int, fallback: Fallback | None, chip: Chip) -> Pass:
    def launch(_: int) -> Launch:
        whole = replace(problem, fallback=fallback)
        return traced(sum_parts, spec_of(whole), splits, parts_order(problem.output), chip).bind(whole)

    parts = split_k(problem, splits).output
    return Pass(pass_cost("sum_parts", parts.bytes, chip), launch, parts)

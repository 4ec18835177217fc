"""The end of a split sum: adds the fp32 parts in a fixed order, and applies the epilogue once.

Each part lies as the dense output does, so a thread takes the same offset in all of them.
"""

from __future__ import annotations

from tilewright.lang import block_index, f32, grid, i64, load, parameter, pointer, store, thread_index
from tilewright.problem import ceil_div
from tilewright.rewrites import PARTS
from tilewright.targets import Chip
from tilewright.targets.capabilities import follow_previous_kernel
from tilewright.tiles.divide import Divisor
from tilewright.tiles.epilogue import Epilogue
from tilewright.tiles.form import Form

THREADS = 256


def sum_parts(form: Form, splits: int, chip: Chip) -> None:
    parts, output, epilogue = pointer(PARTS), pointer("output"), Epilogue(form)
    size = parameter("size", lambda problem: problem.output.size)
    filter_stride = Divisor.declare("filter_stride", lambda problem: max(problem.output.strides[1], 1))
    filters = Divisor.declare("filter_count", lambda problem: problem.filters)
    grid(lambda problem: ceil_div(problem.output.size, THREADS), THREADS)
    follow_previous_kernel(chip)

    index, type = block_index() * THREADS + thread_index(), form.output.type
    terms = epilogue.terms(filters.divmod(filter_stride.quotient(index))[1])
    first, *rest = [
        load(f32, parts + (size * part + index).to(i64) * f32.bytes, index < size) for part in range(splits)
    ]
    store(output + index.to(i64) * type.bytes, epilogue.apply(sum(rest, first), terms).to(type), index < size)

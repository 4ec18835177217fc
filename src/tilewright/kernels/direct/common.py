"""What the kernels that work on boxes have in common: the problems that they take, and how their work is counted."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from tilewright.kernels.core.algorithm import Unsuitable
from tilewright.kernels.direct.cost import BoxWork
from tilewright.problem import VECTOR_BYTES, Problem, Tensor, ceil_div
from tilewright.targets import Chip
from tilewright.targets.capabilities import warp_instructions
from tilewright.tiles.core.box_memory import CHANNELS, COLUMNS
from tilewright.tiles.core.spec import NARROW_LIMIT, KernelSpec, spec_of
from tilewright.tiles.direct.block import BoxGeometry
from tilewright.tiles.direct.box_copy import copies_directly
from tilewright.tiles.direct.box_loaders import Patch
from tilewright.tiles.direct.box_writers import staged_thread_map
from tilewright.tiles.direct.boxes import sweeps

# A box reaches this many outputs at most, and positions must stay in an i32 that far past the input's end.
MAX_SIDE = 4096

# Each of a thread's copies is unrolled.
MAX_COPIES = 128

# A geometry holds no size, so every new shape of a layer asks for the same thousand again.
remembered = lru_cache(maxsize=4096)


class Traffic(NamedTuple):
    """Of one patch, in the units of `BoxWork`."""

    copies: float
    loads: float
    transposing_accesses: float
    requested_bytes: float
    stretches: float


def check_extents(problem: Problem) -> None:
    window = zip(problem.input_size, problem.padding, problem.stride, problem.dilation, strict=True)
    furthest = max(size + sum(pad) + 2 * MAX_SIDE * stride * dilation for size, pad, stride, dilation in window)
    if not problem.input.size or max(furthest, problem.filters) >= NARROW_LIMIT:
        raise Unsuitable("it takes neither empty inputs, nor extents and strides near 2^31")


def check_supported(problem: Problem) -> KernelSpec:
    if not problem.rank or problem.groups == 1:
        raise Unsuitable("it takes only grouped convolutions that are not plain matrix products")
    check_extents(problem)
    if problem.splits > 1:
        raise Unsuitable("it cannot split its sums")
    return spec_of(problem)


def check_product_types(spec: KernelSpec, chip: Chip) -> None:
    if spec.itemsize != 2 or "mma" not in warp_instructions(chip, spec.product.types):
        raise Unsuitable(f"it needs 16-bit operands and mma.sync for them, not {spec.input.type} on {chip.target}")


def check_for_tensor_cores(problem: Problem, chip: Chip) -> KernelSpec:
    spec = check_supported(problem)
    if problem.rank != 2:
        raise Unsuitable("it takes only 2-D convolutions")
    check_product_types(spec, chip)
    return spec


def extents(problem: Problem) -> list[int]:
    """What the boxes of one phase of the dilation must cover, the fastest axis first."""
    return [
        ceil_div(size, sweep.gap)
        for size, sweep in zip(problem.output_size[::-1], sweeps(spec_of(problem).window), strict=True)
    ]


def fits(problem: Problem, geometry: BoxGeometry) -> bool:
    copies = geometry.patch.thread_map.runs
    return geometry.blocks_per_sm > 0 and copies <= MAX_COPIES and geometry.blocks(problem) < NARROW_LIMIT


def least_wasteful(sizes: Iterable[int], extent: int, slack: float = 1.15) -> list[int]:
    """The sizes whose tiles cover an extent with little more left over than the best do."""
    covered = {size: ceil_div(extent, size) * size for size in sizes}
    return [size for size in covered if covered[size] <= slack * min(covered.values())]


def sample_counts(problem: Problem, chip: Chip) -> list[int]:
    """How many samples a block might take. Several pay only where the copies run on by themselves."""
    overlaps = chip.generation >= 80 and spec_of(problem).input.channel_run_bytes == VECTOR_BYTES
    return [count for count in (1, 2, 4, 8) if count == 1 or (overlaps and count <= problem.samples)]


def _stretches(box: Sequence[int], along: int, extents: Sequence[int]) -> float:
    """In memory. A box that spans the tensor along its fastest axis is one stretch along the next one too."""
    return math.prod(box) / box[along] / (box[along + 1] if box[along] >= extents[along] and box[along + 1 :] else 1)


def traffic(copy: Patch, input: Tensor, channels: int, chip: Chip) -> Traffic:
    """`channels` counts those that there are to load, with their repeats."""
    patch, thread_map = copy.memory, copy.thread_map
    direct, sizes = copies_directly(patch, patch.type, thread_map, chip), input.shape[:1:-1]
    real = list(map(min, patch.sizes, (channels, *sizes)))
    return Traffic(
        thread_map.steps * direct,
        thread_map.runs * (not direct),
        (thread_map.along != patch.along) * thread_map.runs * thread_map.width,
        math.prod(real) * patch.type.bytes,
        _stretches(real, thread_map.along, (input.shape[1], *sizes)),
    )


def work(
    problem: Problem,
    geometry: BoxGeometry,
    chip: Chip,
    arithmetic: float,
    shared_accesses: float,
    products: float = 0,
    *,
    filter_loads: float = 0,
    direct_stores: int = 0,
    scattered: bool = False,
) -> BoxWork:
    """Adds the copies' and the epilogue's share to a kernel's counts. `direct_stores` count unless sums are staged."""
    spec, threads, table = spec_of(problem), geometry.threads, geometry.table
    patch, sizes = traffic(geometry.patch, problem.input, problem.filters, chip), geometry.tiling.sizes(spec.window)
    filter_loads += ceil_div(math.prod(table.sizes), threads) if table else 0
    outputs, along = math.prod(sizes) / threads, COLUMNS if spec.output.along == "rows" else CHANNELS
    return BoxWork(
        tiles=geometry.blocks(problem),
        boxes_per_block=min(geometry.samples, problem.samples),
        warps=threads // chip.lanes,
        blocks_per_sm=geometry.blocks_per_sm,
        arithmetic=arithmetic + outputs,
        shared_accesses=shared_accesses + (outputs if geometry.staged else 0),
        copies=patch.copies,
        loads=patch.loads + filter_loads / geometry.samples,
        stores=staged_thread_map(spec, geometry.tiling, threads).steps if geometry.staged else direct_stores,
        products=products,
        transposing_accesses=patch.transposing_accesses,
        scattered_stores=direct_stores if scattered and not geometry.staged else 0,
        requested_bytes=patch.requested_bytes + math.prod(sizes) * spec.output.type.bytes,
        stretches=patch.stretches + _stretches(sizes, along, (problem.filters, *problem.output_size[::-1])),
    )

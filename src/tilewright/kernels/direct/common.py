"""What the kernels that work on boxes have in common: the problems that they take, and how their work is counted."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol

from tilewright.kernels.core.algorithm import Unsuitable
from tilewright.kernels.direct.cost import BoxWork
from tilewright.lang import grid
from tilewright.problem import VECTOR_BYTES, Problem, Tensor, ceil_div
from tilewright.targets import Chip
from tilewright.targets.capabilities import warp_instructions
from tilewright.tiles.core.box_memory import CHANNELS, COLUMNS, SharedBox
from tilewright.tiles.core.spec import NARROW_LIMIT, KernelSpec, spec_of
from tilewright.tiles.core.thread_map import ThreadMap
from tilewright.tiles.direct.box_copy import copies_directly
from tilewright.tiles.direct.box_writers import staged_thread_map
from tilewright.tiles.direct.boxes import BoxTiling, box_grid, sweeps

# A box reaches this many outputs at most, and positions must stay in an i32 that far past the input's end.
MAX_SIDE = 4096

# Each of a thread's copies is unrolled.
MAX_COPIES = 128

# A geometry holds no size, so every new shape of a layer asks for the same thousand again.
remembered = lru_cache(maxsize=4096)


class Geometry(Protocol):
    """What every such kernel works out from its config."""

    patch: SharedBox
    thread_map: ThreadMap
    blocks_per_sm: int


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
    if spec.itemsize != 2 or "mma" not in warp_instructions(chip, spec.product_types):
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
        for size, sweep in zip(problem.output_size[::-1], sweeps(spec_of(problem)), strict=True)
    ]


def fits(problem: Problem, tiling: BoxTiling, geometry: Geometry) -> bool:
    return (
        geometry.blocks_per_sm > 0
        and geometry.thread_map.runs <= MAX_COPIES
        and block_count(problem, tiling) < NARROW_LIMIT
    )


def least_wasteful(sizes: Iterable[int], extent: int, slack: float = 1.15) -> list[int]:
    """The sizes whose tiles cover an extent with little more left over than the best do."""
    covered = {size: ceil_div(extent, size) * size for size in sizes}
    return [size for size in covered if covered[size] <= slack * min(covered.values())]


def sample_counts(problem: Problem, chip: Chip) -> list[int]:
    """How many samples a block might take. Several pay only where the copies run on by themselves."""
    overlaps = chip.generation >= 80 and spec_of(problem).input.channel_run_bytes == VECTOR_BYTES
    return [count for count in (1, 2, 4, 8) if count == 1 or (overlaps and count <= problem.samples)]


def block_count(problem: Problem, tiling: BoxTiling, samples: int = 1) -> int:
    return math.prod(box_grid(problem, tiling)) * ceil_div(problem.samples, samples)


def launch(tiling: BoxTiling, geometry: Geometry, samples: int) -> None:
    grid(
        lambda problem: block_count(problem, tiling, samples),
        geometry.thread_map.threads,
        blocks_per_sm=geometry.blocks_per_sm,
    )


def _stretches(box: Sequence[int], along: int, extents: Sequence[int]) -> float:
    """In memory. A box that spans the tensor along its fastest axis is one stretch along the next one too."""
    return math.prod(box) / box[along] / (box[along + 1] if box[along] >= extents[along] and box[along + 1 :] else 1)


def traffic(patch: SharedBox, thread_map: ThreadMap, input: Tensor, channels: int, chip: Chip) -> Traffic:
    """`channels` counts those that there are to load, with their repeats."""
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
    tiling: BoxTiling,
    geometry: Geometry,
    chip: Chip,
    *,
    samples: int,
    direct_stores: int | None,
    arithmetic: float,
    shared_accesses: float,
    other_loads: float,
    products: float = 0,
    scattered: bool = False,
) -> BoxWork:
    """Adds the patch's and the epilogue's share to a kernel's own counts. With no `direct_stores`, sums are staged."""
    spec, threads = spec_of(problem), geometry.thread_map.threads
    patch = traffic(geometry.patch, geometry.thread_map, problem.input, problem.filters, chip)
    sizes = tiling.sizes(spec)
    outputs, along = math.prod(sizes) / threads, COLUMNS if spec.output.along == "rows" else CHANNELS
    return BoxWork(
        tiles=block_count(problem, tiling, samples),
        boxes_per_block=min(samples, problem.samples),
        warps=threads // chip.lanes,
        blocks_per_sm=geometry.blocks_per_sm,
        arithmetic=arithmetic + outputs,
        shared_accesses=shared_accesses + (0 if direct_stores else outputs),
        copies=patch.copies,
        loads=patch.loads + other_loads,
        stores=direct_stores or staged_thread_map(spec, tiling, threads).steps,
        products=products,
        transposing_accesses=patch.transposing_accesses,
        scattered_stores=(direct_stores or 0) * scattered,
        requested_bytes=patch.requested_bytes + math.prod(sizes) * spec.output.type.bytes,
        stretches=patch.stretches + _stretches(sizes, along, (problem.filters, *problem.output_size[::-1])),
    )

"""Convolution with stride 1 on Hopper, from one input patch for all taps.

Tiles:    `filters` by a strip of one image, 8 pixels wide, dealt to one persistent block on each SM.
Memory:   two rings. A patch is `depth` channels of a strip's inputs with their halo; each tap reads it from its own
          first pixel, so a 3x3 layer loads its input about 1.3 times and not 9. A filter stage is `depth` channels of
          one tap. Filters that fit stay resident.
Barriers: each ring has its own producer, which fills a stage when it is empty. Consumers read it when it is full, and
          empty it one step after its last use.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilewright.kernels import hopper
from tilewright.kernels.algorithm import Work, algorithm
from tilewright.lang import loop, parameter
from tilewright.problem import Problem, ceil_div
from tilewright.targets import Chip
from tilewright.targets.nvidia.tensor_map import MAX_BOX
from tilewright.tiles.crew import THREADS, crew_for
from tilewright.tiles.epilogue import Epilogue, TmaWriter
from tilewright.tiles.form import PROMOTION_TERMS, Form, Tiling
from tilewright.tiles.loaders import PatchLoader, filter_loader, patch_layout
from tilewright.tiles.pixels import Strips, strip_grid
from tilewright.tiles.ring import Resident, Ring
from tilewright.tiles.schedule import Schedule, cluster_tiles
from tilewright.tiles.warpgroup_gemm import WarpgroupGemm


@dataclass(frozen=True)
class Config(Tiling):
    stages: int
    patches: int
    resident: bool


def configs(problem: Problem, chip: Chip) -> Iterator[Config]:
    hopper.check_supported(problem, chip)
    if problem.stride != (1, 1):
        raise NotImplementedError("the halo kernel takes only 2-D filters of more than one tap, with stride 1")
    form, taps = Form.of(problem), math.prod(problem.taps)
    for tiling in hopper.tilings(problem, form, ("none", "filters")):
        patch = patch_layout(form, tiling.pixels, tiling.depth)
        if max(patch.pitch, patch.rows // patch.pitch) > MAX_BOX or taps * tiling.depth > PROMOTION_TERMS:
            continue
        stage_bytes = tiling.filters * tiling.depth * form.type.bytes
        steps = ceil_div(problem.channels, tiling.depth) * taps
        last, last_patches = 2, 1
        for passes in (1, 2, 4):
            split = replace(tiling, store_passes=passes)
            room = hopper.ring_room_bytes(form, split, chip)
            patches = min((room - steps * stage_bytes) // patch.aligned_bytes, 4)
            if problem.filters <= tiling.filters and tiling.cluster == 1 and steps <= 64 and patches > last_patches:
                last_patches = patches
                yield Config(**vars(split), stages=steps, patches=patches, resident=True)
            stages = min((room - 2 * patch.aligned_bytes) // stage_bytes, hopper.MAX_STAGES)
            if stages > last and last < 6:
                last = stages
                yield Config(**vars(split), stages=stages, patches=2, resident=False)


def work(problem: Problem, config: Config) -> Work:
    strips, taps = problem.samples * math.prod(strip_grid(problem, config.pixels)), math.prod(problem.taps)
    patch_bytes = patch_layout(Form.of(problem), config.pixels, config.depth).bytes / taps
    filter_bytes = 0 if config.resident else config.filters * config.depth * problem.weight.itemsize
    return Work(
        config,
        tiles=math.prod(cluster_tiles(problem, config, strips)) * config.cluster,
        steps_per_tile=ceil_div(problem.channels, config.depth) * taps,
        lookahead_steps=(config.patches - 1) * taps if config.resident else config.stages - 1,
        received_bytes=patch_bytes + filter_bytes,
        requested_bytes=patch_bytes + filter_bytes / config.cluster,
    )


@algorithm(configs, work, hopper.tma_reads)
def halo(form: Form, config: Config, chip: Chip) -> None:
    crew = crew_for(config)
    strips = Strips(config.pixels)
    schedule = Schedule(config, strips, THREADS, chip)
    rows, columns = form.taps
    channel_blocks = parameter("channel_blocks", lambda problem: ceil_div(problem.channels, config.depth))

    image, filters = PatchLoader(form, config.depth, strips), filter_loader(form, config)
    patch_ring = Ring("patches", config.patches, [image], crew.readers)
    filter_ring = (Resident if config.resident else Ring)("filters", config.stages, [filters], crew.readers)
    epilogue, writer = Epilogue(form), TmaWriter(form, config, strips, crew)
    crew.start()

    with crew.producers():
        with crew.producer(0):
            for tile in schedule:
                patch_at = image.locate(tile)
                for channel in loop(0, channel_blocks * config.depth, config.depth, "channel"):
                    with patch_ring.filling() as stage:
                        image.load(stage, patch_at, channel)

        with crew.producer(1):
            for tile in [schedule.first()] if config.resident else schedule:
                filters_at = filters.locate(tile)
                for channel in loop(0, channel_blocks * config.depth, config.depth, "channel"):
                    for row in loop(0, rows, name="tap_row"):
                        for column in range(columns):
                            with filter_ring.filling() as stage:
                                filters.load(stage, filters_at, channel, (column, row))
            filter_ring.drain()

    with crew.consumers():
        for tile in schedule:
            with crew.taking_tile({patch_ring: channel_blocks, filter_ring: channel_blocks * (rows * columns)}):
                gemm = WarpgroupGemm(form, config, crew, [patch_ring, filter_ring])
                outputs = epilogue.outputs(gemm.fragment, tile)
                with crew.multiplying():
                    for _ in gemm.steps(channel_blocks, terms=config.depth * rows * columns):
                        with gemm.reading(patch_ring) as patch:
                            for row in loop(0, rows, name="tap_row"):
                                for column in range(columns):
                                    view = patch[image].shifted(image.tap_offset(row, column))
                                    with gemm.reading(filter_ring) as stage:
                                        gemm.accumulate(stage[filters], view)
                gemm.finish()
                writer.write(outputs, tile)
        writer.wait()

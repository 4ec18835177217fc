"""The parts of a bias's gradient, for a weight gradient whose kernel does not sum them on its way.

A warp sums one part of a few filters. Its lanes take neighbouring filters, or in a channels-first gradient
neighbouring pixels of one filter.
"""

from __future__ import annotations

from tilewright.kernels.core.plan import Pass, traced
from tilewright.kernels.passes.cost import pass_cost
from tilewright.lang import Variable, block_index, f32, grid, load, loop, parameter, thread_index, warp_sum
from tilewright.problem import Problem, ceil_div
from tilewright.targets import Chip
from tilewright.targets.capabilities import follow_previous_kernel
from tilewright.tiles.core.divide import Divisor, unravel
from tilewright.tiles.core.spec import KernelSpec, spec_of
from tilewright.tiles.core.strided import Strided
from tilewright.tiles.core.window import per_dimension
from tilewright.tiles.epilogue.bias_parts import BiasParts

WARPS, WARPS_PER_SM, LOADS_IN_FLIGHT = 4, 32, 8


def _warp_tile(spec: KernelSpec, chip: Chip) -> tuple[int, int]:
    """The filters and the pixels that a warp's lanes load at once."""
    return (1, chip.lanes) if spec.output.along == "rows" else (chip.lanes, 1)


def part_count(layer: Problem, chip: Chip) -> int:
    """Enough to fill the chip, if each part still has a few pixels for each lane."""
    filters, pixels = _warp_tile(spec_of(layer), chip)
    filling = chip.sms * WARPS_PER_SM // ceil_div(layer.filters, filters)
    return max(min(filling, layer.pixels // (pixels * LOADS_IN_FLIGHT)), 1)


def bias_sums(spec: KernelSpec, chip: Chip) -> None:
    (filters, pixels), type = _warp_tile(spec, chip), spec.window.index_type
    gradient, parts = Strided("output", spec.output), BiasParts()
    grid(lambda p: ceil_div(ceil_div(p.filters, filters) * part_count(p, chip), WARPS), WARPS * chip.lanes)
    sizes = per_dimension("output", spec.rank, lambda layer: layer.output_size, Divisor.declare, type)
    count, layer_pixels = (
        parameter("parts", lambda p: part_count(p, chip)),
        parameter("pixels", lambda p: p.pixels, type),
    )
    warp, lane = block_index() * WARPS + thread_index() // chip.lanes, thread_index() % chip.lanes
    part, tile = Divisor.declare("tiles", lambda layer: ceil_div(layer.filters, filters)).divmod(warp)
    filter, step, total = tile * filters + lane % filters, (count * pixels).to(type), Variable("total", 0.0)
    wanted = (part < count) & (filter < parts.filters)
    follow_previous_kernel(chip)

    for first in loop(0, layer_pixels, step * LOADS_IN_FLIGHT, "pixel"):
        values = []
        for each in range(LOADS_IN_FLIGHT):
            pixel = first + step * each + (part * pixels + lane // filters).to(type)
            *position, sample = unravel(pixel, sizes)
            address = gradient.at_channel(gradient.pixel((), sample, position), filter)
            values.append(load(spec.output.type, address, wanted & (pixel < layer_pixels)).to(f32))
        total.set(total + sum(values[1:], values[0]))
    result = warp_sum(total) if pixels > 1 else total
    parts.store(part, filter, result, wanted & (lane < filters))


def step(layer: Problem, chip: Chip) -> Pass:
    """It reads the gradient once, as `to_channels_last` does, and so takes that pass's rates."""
    estimate = pass_cost("to_channels_last", layer.output.bytes, chip)
    return Pass(estimate, lambda _: traced(bias_sums, spec_of(layer), chip).bind(layer))

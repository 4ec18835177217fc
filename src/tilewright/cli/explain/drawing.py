"""The picture of `explain --draw`: who sums which part of a tile, down to the lane, and the roofline."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import FuncFormatter, NullFormatter

from tilewright.cli import outputs
from tilewright.cli.roofline import Floor
from tilewright.kernels.core.plan import Plan
from tilewright.kernels.direct.cost import BoxWork
from tilewright.kernels.portable.cost import PortableWork
from tilewright.kernels.sm90.cost import HopperWork
from tilewright.targets.nvidia import mma, wgmma
from tilewright.targets.warp_instruction import Map

# A rectangle's row and column, its height and width, and who sums it.
Share = tuple[int, int, int, int, int]


def _draw_shares(axes: Axes, shares: list[Share], title: str, down: str, across: str) -> None:
    rows, columns = (max(share[axis] + share[axis + 2] for share in shares) for axis in range(2))
    size = min(10, 200 / max(rows / shares[0][2] * 0.8, columns / shares[0][3]))
    for row, column, height, width, owner in shares:
        axes.add_patch(Rectangle((column, row), width, height, color=f"C{owner % 10}", alpha=0.3, linewidth=0.5))
        axes.text(column + width / 2, row + height / 2, str(owner), ha="center", va="center", fontsize=size)
    axes.set(xlim=(0, columns), ylim=(rows, 0), title=title, ylabel=down, xlabel=across)
    axes.set(xticks=range(0, columns + 1, max(columns // 4, 1)), yticks=range(0, rows + 1, max(rows // 4, 1)))


def _grid(rows: int, columns: int, height: int, width: int) -> list[Share]:
    corners = itertools.product(range(0, rows, height), range(0, columns, width))
    return [(*corner, height, width, owner) for owner, corner in enumerate(corners)]


def _lanes(lanes: int, registers: int, lane_origin: Map, register_offset: Map) -> list[Share]:
    pairs = itertools.product(range(lanes), range(registers))
    places = ((np.add(lane_origin(lane), register_offset(register)), lane) for lane, register in pairs)
    return [(int(row), int(column), 1, 1, lane) for (row, column), lane in places]


def _mma_lanes() -> list[Share]:
    return _lanes(32, 8, mma.lane_origin, mma.register_offset)


def _hopper(tile: Axes, lanes: Axes, work: HopperWork) -> None:
    tiling, (rows, columns) = work.tiling, work.tiling.group_shape
    sides = ("filters", "pixels") if tiling.on_rows == "filters" else ("pixels", "filters")
    strips, warps = _grid(getattr(tiling, sides[0]), columns, wgmma.WARP_ROWS, columns), wgmma.ROWS // wgmma.WARP_ROWS
    shares = [(*strip[:4], strip[0] // rows * warps + strip[4] % warps) for strip in strips]
    turns = "\nwarps 4 to 7 take every second tile" if tiling.pingpong else ""
    _draw_shares(tile, shares, f"a tile, by warp{turns}", *sides)
    _draw_shares(lanes, _mma_lanes(), "a warp's first sums of wgmma, by lane", *sides)


def _portable(tile: Axes, lanes: Axes, work: PortableWork, plan: Plan) -> None:
    config, instruction = plan.main.settings, work.instruction
    shares = _grid(config.pixels, config.filters, config.warp_pixels, config.warp_filters)
    _draw_shares(tile, shares, "a tile, by warp", "pixels", "filters")
    places = _lanes(plan.chip.lanes, instruction.registers, instruction.lane_origin, instruction.register_offset)
    _draw_shares(lanes, places, "one instruction's sums, by lane", "pixels", "filters")


def _box(tile: Axes, lanes: Axes, work: BoxWork, config: dict[str, Any]) -> None:
    rows, columns = config["rows"], config["columns"]
    title = f"a box of {config['filters']} filters, shared by {work.warps} warps"
    if "thread_columns" in config:
        shares = _grid(rows, columns, config["thread_rows"], config["thread_columns"])
        title += f"\neach part is a thread's, for {config['thread_filters']} filters"
    else:
        shares = _grid(rows, columns, rows, columns)
    _draw_shares(tile, shares, title, "rows", "columns")
    if work.products:
        _draw_shares(lanes, _mma_lanes(), "the sums of mma.sync, by lane", "rows", "columns")
    else:
        lanes.text(0.5, 0.5, "no matrix instruction:\neach lane sums by itself", ha="center", va="center")
        lanes.set_axis_off()


def _roofline(axes: Axes, floor: Floor, time_us: float) -> None:
    intensity, ridge = floor.flops / floor.bytes, floor.flops_per_us / floor.bytes_per_us
    corners = np.array([min(intensity / 4, 1), ridge, max(intensity, ridge) * 4])
    axes.loglog(corners, np.minimum(corners * floor.bytes_per_us, floor.flops_per_us) / 1e6, "k", label="the limit")
    for name, us, marker in (("floor", floor.us, "x"), ("this plan", time_us, "o")):
        axes.plot(intensity, floor.flops / us / 1e6, marker, label=f"{name}, {us:.1f} us")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set(major_formatter=FuncFormatter(lambda value, _: f"{value:g}"), minor_formatter=NullFormatter())
    axes.set(title="roofline", xlabel="FLOP for each byte", ylabel="TFLOP/s")
    axes.legend(loc="lower right")


def draw(path: Path, name: str, plan: Plan, floor: Floor, time_us: float) -> None:
    with outputs.picture(path, 15, 5.4) as figure:
        tile, lanes, roofline = figure.subplots(1, 3)
        match plan.main.work:
            case HopperWork() as work:
                _hopper(tile, lanes, work)
            case PortableWork() as work:
                _portable(tile, lanes, work, plan)
            case BoxWork() as work:
                _box(tile, lanes, work, plan.config)
        _roofline(roofline, floor, time_us)
        figure.suptitle(f"{outputs.shortened(name)}: {plan.kernel} on {plan.chip.name}")

"""A list of plans in words that a C program can act on: the arrays, and each launch's sizes and arguments."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from tilewright.kernels.core.plan import Plan, workspace_bytes
from tilewright.lang import Kernel, Launch
from tilewright.lang.tree import Pointer
from tilewright.problem import Tensor, as_gemm, round_up
from tilewright.targets.nvidia import tensor_map
from tilewright.targets.vortex import arguments as vortex

VERSION = 1


def _packed_offsets(kernel: Kernel) -> Iterator[int]:
    """As in a C struct, but for where that starts."""
    end = start = tensor_map.FIRST_ARGUMENT_ADDRESS
    for type in (parameter.symbol.type for parameter in kernel.parameters):
        size, alignment = tensor_map.RECORD_BYTES if type == tensor_map.TENSOR_MAP else (type.bytes, type.bytes)
        yield round_up(end, alignment) - start
        end = round_up(end, alignment) + size


def place_of(argument: Any, plan: Plan) -> tuple[str, int]:
    """The array that a pointer or a tensor map is for, and its offset in bytes. A plan's operand may be a slice."""
    tensor = next(each for each in (*plan.problem.operands, *plan.workspace) if each.name == argument.operand)
    return tensor.name, tensor.offset * tensor.itemsize + argument.offset_bytes


def _argument(argument: Any, plan: Plan, numbers: Mapping[str, float]) -> dict[str, Any]:
    if not hasattr(argument, "operand"):
        return {"value": int(argument)}
    if argument.operand in numbers:
        return {"value": numbers[argument.operand]}
    place = dict(zip(("array", "array_offset_bytes"), place_of(argument, plan), strict=True))
    if isinstance(argument, Pointer):
        return place
    placing = "operand", "offset_bytes", "address"
    return place | {"tensor_map": {key: value for key, value in asdict(argument).items() if key not in placing}}


def _arguments(launch: Launch, plan: Plan, numbers: Mapping[str, float]) -> list[dict[str, Any]]:
    kernel, problem = launch.kernel, as_gemm(plan.problem)
    offsets = vortex.offsets(kernel) if plan.chip.vendor == "vortex" else _packed_offsets(kernel)
    found = [
        {"name": parameter.symbol.name, "type": parameter.symbol.type.name, "offset": offset}
        | _argument(argument, plan, numbers)
        for parameter, offset, argument in zip(kernel.parameters, offsets, launch.arguments, strict=True)
    ]
    if plan.chip.vendor != "vortex":
        return found
    header = vortex.header(problem.pixels, problem.filters, problem.terms, launch.blocks)
    found += [{"name": name, "type": "u32", "offset": offset, "value": value} for name, offset, value in header]
    return sorted(found, key=lambda argument: argument["offset"])


def manifest(plans: Sequence[Plan], arrays: Sequence[Tensor], numbers: Mapping[str, float]) -> dict[str, Any]:
    """`numbers` has the values of the operands that are passed by value."""
    return {
        "version": VERSION,
        "target": plans[0].chip.target,
        "multiprocessors": plans[0].chip.sms,
        "arrays": {each.name: {"dtype": each.dtype, "shape": each.shape, "strides": each.strides} for each in arrays},
        "workspace_bytes": workspace_bytes(plans),
        "launches": [
            {
                "kernel": launch.kernel.name,
                "blocks": launch.blocks,
                "threads": launch.kernel.grid.threads,
                "cluster": launch.kernel.grid.cluster,
                "shared_bytes": launch.kernel.shared_bytes,
                "arguments": _arguments(launch, plan, numbers),
            }
            for plan in plans
            for launch in plan.launches
        ],
    }

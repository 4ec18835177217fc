"""The Tensor Memory Accelerator: asynchronous copies between global and shared memory.

Elements outside the tensor load as zeros, and are not stored. PTX ISA: "cp.async.bulk.tensor".
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.lang import Int, Type, Value, i32, u16
from tilewright.lang.machine import RANK_SHIFT, Addresses, Machine
from tilewright.targets.nvidia import groups
from tilewright.targets.nvidia.mbarrier import barrier_at
from tilewright.targets.nvidia.mma import rounded_to_tf32
from tilewright.targets.nvidia.ptx import InOut, Instruction, instruction
from tilewright.targets.nvidia.swizzle import CHUNK_BYTES, swizzled
from tilewright.targets.nvidia.tensor_map import ALIGNMENT_BYTES, TENSOR_MAP, Coordinates, TensorMap

_SHARED_ALIGNMENT_BYTES = 128


def _elements(machine: Machine, map: TensorMap, first: int, rows: Coordinates) -> tuple[Addresses, NDArray[np.bool_]]:
    """The global addresses of a box's elements that lie inside the tensor, and which those are."""
    if map.address % ALIGNMENT_BYTES or first * map.itemsize % ALIGNMENT_BYTES:
        machine.fault("misaligned", f"a TMA copy must start at a multiple of {ALIGNMENT_BYTES} bytes in {map.operand}")
    columns = first + np.arange(map.box[0])
    inside = np.outer(((rows >= 0) & (rows < map.shape[1:])).all(axis=1), (columns >= 0) & (columns < map.shape[0]))
    addresses = map.address + (rows @ map.strides_bytes)[:, None] + columns * map.itemsize
    return addresses[inside], inside


def _chunks(machine: Machine, map: TensorMap, tile: int, rows: int) -> Addresses:
    if tile % _SHARED_ALIGNMENT_BYTES:
        machine.fault("misaligned", f"a TMA copy needs a shared address that is a multiple of 128, not {tile:#x}")
    chunks: Addresses = swizzled(np.arange(tile, tile + rows * map.row_bytes, CHUNK_BYTES), map.row_bytes)
    return chunks


def _list(names: list[str]) -> str:
    return "{" + ", ".join(f"${name}" for name in names) + "}"


@cache
def _load(rank: int, im2col: bool, blocks: int) -> Instruction:
    coordinates = [f"at{index}" for index in range(rank)]
    offsets = [f"tap{index}" for index in range(rank - 2)] if im2col else []
    text = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global{'.im2col' * im2col}.mbarrier::complete_tx::bytes"
    text += f"{'.multicast::cluster' * (blocks > 1)} [$tile], [$map, {_list(coordinates)}], [$barrier]"
    text += f", {_list(offsets)}" * im2col + f", {(1 << blocks) - 1}" * (blocks > 1) + ";"

    def meaning(machine: Machine, map: TensorMap, *operands: Any) -> None:
        for tile, barrier, *place in machine.each_lane(*operands):
            rows = map.rows(tuple(place[:rank]))
            rows[:, : len(offsets)] += np.array(place[rank:], np.int64)
            addresses, inside = _elements(machine, map, place[0], rows)
            data = np.zeros((*inside.shape, map.itemsize), np.uint8)
            data[inside] = machine.read_global(addresses, map.itemsize)
            if map.rounds_to_tf32:
                data = rounded_to_tf32(data.view(np.float32), ties="even").view(np.uint8)
            chunks = _chunks(machine, map, tile, len(rows))
            for block in range(blocks) if blocks > 1 else [machine.rank]:
                shift = (block - machine.rank) << RANK_SHIFT
                counter = barrier_at(machine, barrier + shift, by_copy=True)
                machine.write_shared(chunks + shift, data.reshape(-1, CHUNK_BYTES), queue=counter)
                counter.received_bytes += data.size
                counter.signal(machine.issued(counter))

    operands: dict[str, Type | InOut] = {"map": TENSOR_MAP, "tile": i32, "barrier": i32}
    operands |= dict.fromkeys(coordinates, i32) | dict.fromkeys(offsets, u16)
    name = f"tma_load_{rank}d{'_im2col' * im2col}" + f"_to_{blocks}_blocks" * (blocks > 1)
    return Instruction(name, text, meaning, operands)


def load(map: Value, tile: Value, barrier: Value, at: Sequence[Int], blocks: int = 1) -> None:
    """Copies the box at `at` to `tile`, and counts its bytes on `barrier`, in each of the cluster's `blocks`."""
    _load(len(at), False, blocks)(map, tile, barrier, *at)


def load_im2col(
    map: Value, tile: Value, barrier: Value, at: Sequence[Int], offsets: Sequence[Value], blocks: int = 1
) -> None:
    """As `load`, for the run of pixels that starts at `at`, with each pixel moved by one tap's `offsets`."""
    _load(len(at), True, blocks)(map, tile, barrier, *at, *(offset.to(u16) for offset in offsets))


@cache
def _store(rank: int) -> Instruction:
    coordinates = [f"at{index}" for index in range(rank)]
    text = f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group [$map, {_list(coordinates)}], [$tile];"

    def meaning(machine: Machine, map: TensorMap, *operands: Any) -> None:
        for tile, *place in machine.each_lane(*operands):
            if min(place) < 0:
                machine.fault("illegal", f"a TMA store cannot start at the negative coordinates {place}")
            if map.shape[0] * map.itemsize % CHUNK_BYTES:
                machine.fault("out of bounds", f"a TMA store fills whole chunks, past the rows of {map.operand}")
            rows = map.rows(tuple(place))
            addresses, inside = _elements(machine, map, place[0], rows)
            chunks = _chunks(machine, map, tile, len(rows))
            data = machine.read_shared(chunks, CHUNK_BYTES, queue=groups.queue(machine, "TMA store"))
            machine.write_global(addresses, data.reshape(*inside.shape, map.itemsize)[inside])

    operands: dict[str, Type | InOut] = {"map": TENSOR_MAP, "tile": i32, **dict.fromkeys(coordinates, i32)}
    return Instruction(f"tma_store_{rank}d", text, meaning, operands)


def store(map: Value, tile: Value, at: Sequence[Int]) -> None:
    _store(len(at))(map, tile, *at)


@instruction("cp.async.bulk.commit_group;")
def commit_stores(machine: Machine) -> None:
    groups.commit(machine, "TMA store")


@instruction("cp.async.bulk.wait_group.read 0;")
def wait_for_stores(machine: Machine) -> None:
    """Waits until this thread's committed stores have read their shared memory."""
    groups.wait(machine, "TMA store", pending=0)


@instruction("fence.proxy.async.shared::cta;")
def fence_proxy(machine: Machine) -> None:
    """Lets TMA and wgmma see the ordinary writes to shared memory that came before."""
    machine.fence_async()


@instruction("prefetch.tensormap [$map];", map=TENSOR_MAP)
def prefetch(machine: Machine, map: TensorMap) -> None:
    """Only a hint to the cache."""

"""Hopper's asynchronous matrix instruction: 64 x N sums in a warpgroup's registers, from two tiles in shared memory.

PTX ISA: "Asynchronous Warpgroup Level Matrix Multiply-Accumulate Instructions".
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.lang import Registers, Type, Value, boolean, i8, i64
from tilewright.lang.machine import RANK_SHIFT, Addresses, Machine, RegisterFile, uniform, whole_warp
from tilewright.targets.nvidia import groups
from tilewright.targets.nvidia.mma import operand_values, sum_positions, sum_type, type_suffix
from tilewright.targets.nvidia.ptx import InOut, Instruction, instruction
from tilewright.targets.nvidia.swizzle import CHUNK_BYTES, swizzled
from tilewright.targets.nvidia.threads import WARPGROUP_WARPS

ROWS = 64
WARP_ROWS = ROWS // WARPGROUP_WARPS
MAX_COLUMNS = 256
DEPTH_BYTES = 32

# A descriptor describes a tile in groups of this many rows.
GROUP_ROWS = 8

_ADDRESS_MASK = (1 << 18) - 1
_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}
_SWIZZLE_SPANS = {code: span for span, code in _SWIZZLE_CODES.items()}


def descriptor(address: Value, span_bytes: int, group_bytes: int, panel_bytes: int = CHUNK_BYTES) -> Value:
    """Describes a swizzled tile whose rows of `span_bytes` come in groups that are `group_bytes` apart.

    In a transposed tile a row holds one k, and the tile goes on sideways in panels that are `panel_bytes` apart.
    """
    fields = panel_bytes >> 4 << 16 | group_bytes >> 4 << 32 | _SWIZZLE_CODES[span_bytes] << 62
    return ((address & _ADDRESS_MASK) >> 4).to(i64) | int(np.uint64(fields).astype(np.int64))


def advanced(descriptor: Value, offset_bytes: int) -> Value:
    return descriptor + (offset_bytes >> 4)


@lru_cache(maxsize=4096)
def _chunks(descriptor: int, first_row: int, rows: int, transposed: bool) -> Addresses:
    """The addresses of the 16-byte chunks of some rows: by (row, k), or by (k, row) if transposed."""
    start, panel_bytes, group_bytes = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    span = _SWIZZLE_SPANS[descriptor >> 62 & 3]
    if transposed:
        line, along = np.arange(16)[:, None], np.arange(first_row * 2, (first_row + rows) * 2, CHUNK_BYTES)
        along = along // span * panel_bytes + along % span
    else:
        line, along = np.arange(first_row, first_row + rows)[:, None], np.arange(0, DEPTH_BYTES, CHUNK_BYTES)
    addresses: Addresses = swizzled(start + line // GROUP_ROWS * group_bytes + line % GROUP_ROWS * span + along, span)
    return addresses.ravel()


@dataclass(frozen=True)
class Wgmma:
    """sums (64 x columns) += a (64 x depth) times the transpose of b (columns x depth)."""

    a_type: Type
    b_type: Type
    columns: int
    a_transposed: bool = False
    b_transposed: bool = False

    @property
    def depth(self) -> int:
        return DEPTH_BYTES // self.a_type.bytes

    @property
    def registers(self) -> int:
        return self.columns // 2

    def __call__(self, sums: Registers, a: Value, b: Value, accumulate: Value | bool) -> None:
        """Starts one product. Where `accumulate` is false, it replaces the sums."""
        _instruction(self)(sums, a, b, accumulate)

    def _read(self, machine: Machine, descriptor: Any, rows: range, type: Type, transposed: bool) -> NDArray[Any]:
        chunks = _chunks(uniform(machine, descriptor, "a wgmma descriptor"), rows.start, len(rows), transposed)
        data = machine.read_shared(chunks + (machine.rank << RANK_SHIFT), CHUNK_BYTES, groups.queue(machine, "wgmma"))
        values = operand_values(data, type)
        return values.reshape(self.depth, -1).T if transposed else values.reshape(-1, self.depth)

    def meaning(self, machine: Machine, sums: RegisterFile, a: Any, b: Any, accumulate: Any) -> None:
        whole_warp(machine, "wgmma")
        first_row = machine.warp % WARPGROUP_WARPS * WARP_ROWS
        left = self._read(machine, a, range(first_row, first_row + WARP_ROWS), self.a_type, self.a_transposed)
        right = self._read(machine, b, range(self.columns), self.b_type, self.b_transposed)
        product = (left @ right.T)[sum_positions(self.columns)].astype(sums.values.dtype)
        sums.values = sums.values + product if uniform(machine, accumulate, "wgmma's accumulate flag") else product
        machine.lend(sums, groups.queue(machine, "wgmma"))


@cache
def _instruction(shape: Wgmma) -> Instruction:
    size = f"m{ROWS}n{shape.columns}k{shape.depth}"
    type, sums = shape.a_type, InOut(sum_type(shape.a_type), shape.registers)
    mnemonic = f"wgmma.mma_async.sync.aligned.{size}.{type_suffix(type, shape.b_type)}"
    # Only floats can be negated, and only 16-bit ones transposed.
    flags = ", 1, 1" * (type != i8) + f", {shape.a_transposed:d}, {shape.b_transposed:d}" * (type.bytes == 2)
    text = f"{{ .reg .pred p; setp.ne.b32 p, $accumulate, 0; {mnemonic} $sums, $a, $b, p{flags}; }}"
    operands: dict[str, Type | InOut] = {"sums": sums, "a": i64, "b": i64, "accumulate": boolean}
    name = f"wgmma_{size}_{type}{'_at' * shape.a_transposed}{'_bt' * shape.b_transposed}"
    return Instruction(name, text, shape.meaning, operands, mnemonic=mnemonic)


@instruction("wgmma.fence.sync.aligned;")
def wgmma_fence(machine: Machine) -> None:
    """Orders ordinary uses of the sums before the next wgmma."""
    whole_warp(machine, "wgmma.fence")


@instruction("wgmma.commit_group.sync.aligned;")
def wgmma_commit(machine: Machine) -> None:
    whole_warp(machine, "wgmma.commit_group")
    groups.commit(machine, "wgmma")


@cache
def _wait(pending: int, *arrays: InOut) -> Instruction:
    def meaning(machine: Machine, *sums: RegisterFile) -> None:
        whole_warp(machine, "wgmma.wait_group")
        groups.wait(machine, "wgmma", pending)

    operands: dict[str, Type | InOut] = {f"sums{index}": array for index, array in enumerate(arrays)}
    return Instruction(f"wgmma_wait_{pending}", f"wgmma.wait_group.sync.aligned {pending};", meaning, operands)


def wgmma_wait(pending: int, *sums: Registers) -> None:
    """Waits until at most `pending` groups are running. Naming the sums keeps the compiler from reading them early."""
    _wait(pending, *(InOut(each.type, len(each)) for each in sums))(*sums)

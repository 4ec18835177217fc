"""The matrix cores: a table of MFMA instructions, their lane maps, and the wave tiles that are made of them.

An instruction multiplies one or two blocks, each `size` x `depth` by `depth` x `size`. The maps follow AMD's Matrix
Instruction Calculator, and the tiles Composable Kernel's xdlops GEMM.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from tilewright.lang import VECTORS, Registers, Type, Value, bf16, f16, f32, i8, i32, load, pack, u32, u32x4, unpack
from tilewright.lang.machine import Machine, RegisterFile, per_lane, whole_warp
from tilewright.lang.tree import Operation, Spelling
from tilewright.lang.types import FNUZ
from tilewright.lang.values import operand, perform
from tilewright.problem import VECTOR_BYTES
from tilewright.targets.warp_instruction import WarpInstruction

LANES = 64

_CDNA1, _CDNA2, _CDNA3 = "gfx908", "gfx90a", "gfx942"
_TYPE_NAMES = {f32: "f32", f16: "f16", bf16: "bf16", i8: "i8", FNUZ[0]: "fp8", FNUZ[1]: "bf8"}


@dataclass(frozen=True)
class Mfma:
    a_type: Type
    b_type: Type
    size: int
    depth: int
    blocks: int
    targets: tuple[str, ...]

    @property
    def sum_type(self) -> Type:
        return i32 if self.a_type == i8 else f32

    @property
    def elements(self) -> int:
        """Of each operand, in each lane."""
        return self.blocks * self.size * self.depth // LANES

    @property
    def registers(self) -> int:
        return self.blocks * self.size**2 // LANES

    def _name(self, between: str, after: str) -> str:
        types = "_".join(_TYPE_NAMES[each] for each in (self.a_type, self.b_type)[: 1 + (self.a_type in FNUZ)])
        return f"mfma_{self.sum_type}_{self.size}x{self.size}x{self.depth}{between}{types}{after}"

    @property
    def builtin(self) -> str:
        is_new = self.targets == (_CDNA3,)
        return self._name("_" * is_new, "_1k" * (self.a_type == bf16 and self.elements == 4))

    def mnemonic(self, target: str) -> str:
        return "v_" + (self._name("_2b_" if self.blocks == 2 else "_", "") if target == _CDNA3 else self.builtin)

    def operand_place(self, lane: Any, slot: Any) -> tuple[Any, Any, Any]:
        """The block, the row of A or the column of B, and the place along the depth."""
        group = lane // self.size
        return (
            (group, lane % self.size, slot) if self.blocks == 2 else (0, lane % self.size, group * self.elements + slot)
        )

    def lane_origin(self, lane: Any) -> tuple[Any, Any]:
        return lane // self.size * 4, lane % self.size

    def register_place(self, register: Any) -> tuple[Any, Any]:
        """The block, and the rows from the lane's origin."""
        return register // 16, register % 16 // 4 * 8 + register % 4


def _family(types: tuple[Type, Type], elements: int, *targets: str, blocks: tuple[int, ...] = (1, 2)) -> list[Mfma]:
    """The forms with so many elements in each lane. The 16x16 one comes first, and so is the default."""
    shapes = ((16, 1), (32, 1), (32, 2))
    return [Mfma(*types, size, LANES * elements // (size * n), n, targets) for size, n in shapes if n in blocks]


TABLE = [
    *_family((f32, f32), 1, _CDNA1, _CDNA2, _CDNA3),
    *_family((f16, f16), 4, _CDNA1, _CDNA2, _CDNA3),
    *_family((bf16, bf16), 4, _CDNA2, _CDNA3),
    *_family((bf16, bf16), 2, _CDNA1, _CDNA2),
    *_family((i8, i8), 8, _CDNA3, blocks=(1,)),
    *_family((i8, i8), 4, _CDNA1, _CDNA2, blocks=(1,)),
    *_family((i8, i8), 4, _CDNA1, _CDNA2, _CDNA3, blocks=(2,)),
    *(each for a, b in itertools.product(FNUZ, FNUZ) for each in _family((a, b), 8, _CDNA3, blocks=(1,))),
]


@dataclass(frozen=True)
class Broadcast:
    """With `cbsz`, block `abid` of A feeds both blocks. `blgp` picks the lanes that B is read from."""

    cbsz: int = 0
    abid: int = 0
    blgp: int = 0

    def a_lane(self, lane: Any) -> Any:
        return lane % 32 + 32 * self.abid if self.cbsz else lane

    def b_lane(self, lane: Any) -> Any:
        halves, quarters = [lane % 32, lane % 32 + 32], [lane % 16 + 16 * each for each in range(4)]
        return [lane, *halves, (lane + 16) % LANES, *quarters][self.blgp]


# By their rows and columns, the tiles that two-block instructions make, with each instruction's broadcast.
WAVE_TILES = {
    (64, 64): (Broadcast(1, 0), Broadcast(1, 1)),
    (32, 64): (Broadcast(1, 0),),
    (64, 32): (Broadcast(blgp=1),),
}


def _c_operand(mfma: Mfma) -> str:
    if mfma.a_type.bytes == 2:
        return f"Vector<{'_Float16' if mfma.a_type == f16 else 'short'}, {mfma.elements}>"
    return "f32" if mfma.a_type == f32 else "i32" if mfma.elements == 4 else "i64"


@cache
def instruction(mfma: Mfma, broadcast: Broadcast, first: int, target: str) -> Operation:
    """Takes an array of sums, of which it uses those from `first` on, and the bits of the two operands."""
    lanes, slots, registers = np.arange(LANES), np.arange(mfma.elements), np.arange(mfma.registers)[:, None]

    def matrices(bits: Any, type: Type, sources: Any) -> Any:
        values = np.empty((mfma.blocks, mfma.size, mfma.depth))
        held = bits[sources, None].view(type.numpy)
        values[mfma.operand_place(lanes[:, None], slots)] = held.astype(np.float32)
        return values

    def meaning(machine: Machine, sums: RegisterFile, a: Any, b: Any) -> None:
        whole_warp(machine, "MFMA")
        left = matrices(per_lane(machine, a), mfma.a_type, broadcast.a_lane(lanes))
        right = matrices(per_lane(machine, b), mfma.b_type, broadcast.b_lane(lanes))
        (row, column), (block, below) = mfma.lane_origin(lanes), mfma.register_place(registers)
        products = (left @ right.swapaxes(1, 2))[block, row + below, column]
        machine.own(sums)[first : first + mfma.registers] += products.astype(mfma.sum_type.numpy)

    modifiers, each = (broadcast.cbsz, broadcast.abid, broadcast.blgp), f"for (int i = 0; i < {mfma.registers}; i++)"
    name, bits = "_".join(map(str, [mfma.builtin, *modifiers])), VECTORS[mfma.elements * mfma.a_type.bytes]
    operands = ", ".join(f"__builtin_bit_cast({_c_operand(mfma)}, {side})" for side in "ab")
    helper = f"""INLINE void {name}({mfma.sum_type}* sums, {bits} a, {bits} b) {{
    Vector<{mfma.sum_type}, {mfma.registers}> c;
    _Pragma("unroll") {each} c[i] = sums[i];
    c = __builtin_amdgcn_{mfma.builtin}({operands}, c, {", ".join(map(str, modifiers))});
    _Pragma("unroll") {each} sums[i] = c[i];
}}"""
    return Operation(mfma.mnemonic(target), None, meaning, Spelling(f"{name}({{0}} + {first}, {{1}}, {{2}})", helper))


def _wave_tile(mfma: Mfma, rows: int, columns: int, broadcasts: tuple[Broadcast, ...], target: str) -> WarpInstruction:
    """Each lane fetches a whole chunk, which feeds several instructions. They take the depth in another order than
    memory has it, but in the same one for both operands."""
    words, chunks = mfma.elements * mfma.a_type.bytes // u32.bytes, LANES // (mfma.size * mfma.blocks)

    def multiply(sums: Registers, a: Value, b: Value) -> None:
        sides = unpack(a, u32), unpack(b, u32)
        for word in range(0, VECTOR_BYTES // u32.bytes, words):
            parts = [pack(side[word : word + words]) for side in sides]
            for index, broadcast in enumerate(broadcasts):
                issued = instruction(mfma, broadcast, index * mfma.registers, target)
                perform(issued, operand(sums, mfma.sum_type), *(operand(part, part.type) for part in parts))

    def register_offset(register: int) -> tuple[int, int]:
        block, below = mfma.register_place(register)
        down, across = divmod(block, columns // mfma.size)
        return down * mfma.size + below, across * mfma.size

    return WarpInstruction(
        a_type=mfma.a_type,
        b_type=mfma.b_type,
        sum_type=mfma.sum_type,
        rows=rows,
        columns=columns,
        chunks=chunks,
        registers=len(broadcasts) * mfma.registers,
        # Lanes that a broadcast passes over fetch a row again, and so stay within the tile.
        a_source=lambda lane: (lane % rows, lane // rows % chunks),
        b_source=lambda lane: (lane % columns, lane // columns % chunks),
        fetch=lambda address: load(u32x4, address),
        multiply=multiply,
        lane_origin=mfma.lane_origin,
        register_offset=register_offset,
    )


@cache
def wave_tiles(a_type: Type, b_type: Type, target: str) -> dict[str, WarpInstruction]:
    """By the tile's rows and columns, and the instruction's depth."""
    found = {}
    for mfma in TABLE:
        if (mfma.a_type, mfma.b_type) == (a_type, b_type) and target in mfma.targets:
            tiles = WAVE_TILES if mfma.blocks == 2 else {(mfma.size, mfma.size): (Broadcast(),)}
            for (rows, columns), broadcasts in tiles.items():
                found[f"{rows}x{columns}x{mfma.depth}"] = _wave_tile(mfma, rows, columns, broadcasts, target)
    return found

"""The parts for a matrix product of one's own, which take no `KernelSpec` and declare no argument. They are public."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tilewright.lang import Int, TraceError, Type, Value, constant, element_type, f32, i32, shared, thread_index
from tilewright.problem import VECTOR_BYTES
from tilewright.targets import Chip
from tilewright.targets.capabilities import array_types, warp_instruction
from tilewright.targets.nvidia.dialect import SHARED_ALIGNMENT_BYTES
from tilewright.targets.nvidia.swizzle import SPANS_BYTES, swizzled
from tilewright.targets.warp_instruction import WarpInstruction
from tilewright.tiles.warp.warp_gemm import WarpGemm


class SharedMatrix:
    """A matrix in the block's shared memory. A swizzle spreads each column over the banks."""

    def __init__(self, name: str, type: Type, rows: int, columns: int, swizzle: bool = True) -> None:
        self.type, self.row_bytes, self._swizzle = type, columns * type.bytes, swizzle
        if self.row_bytes not in SPANS_BYTES:
            raise TraceError(f"a row of {name} must take 32, 64 or 128 bytes, not {self.row_bytes}")
        self._start = shared(name, rows * self.row_bytes, SHARED_ALIGNMENT_BYTES)

    def address(self, row: Int, column: Int) -> Value:
        """The elements of each aligned 16 bytes of a row are adjacent."""
        offset = row * self.row_bytes + column * self.type.bytes
        return self._start + (swizzled(offset, self.row_bytes) if self._swizzle else offset)

    def chunk(self, row: Value, chunk: Int) -> Callable[[int], Value]:
        return lambda below: self.address(row + below, chunk * (VECTOR_BYTES // self.type.bytes))


def _instruction(chip: Chip, a: Type, b: Type) -> WarpInstruction:
    if a == b != i32 and a in map(element_type, array_types(chip)):
        instruction = warp_instruction(chip, None if a == f32 else (a, b))
        if instruction.a_type == a:
            return instruction
    raise TraceError(f"{chip.target} has no instruction that multiplies {a} by {b}")


class WarpProduct:
    """One warp's rectangle of `a @ b.T`, in registers. It has this `size` and `origin`, as (row of a, row of b)."""

    def __init__(
        self, chip: Chip, a: SharedMatrix, b: SharedMatrix, size: tuple[int, int], origin: tuple[Int, Int]
    ) -> None:
        self._a, self._b, instruction = a, b, _instruction(chip, a.type, b.type)
        if size[0] % instruction.rows or size[1] % instruction.columns:
            raise TraceError(f"size must be a multiple of {instruction.rows, instruction.columns} here, not {size}")
        if a.row_bytes != b.row_bytes or a.row_bytes < instruction.chunks * VECTOR_BYTES:
            raise TraceError(f"a and b need equal rows of at least {instruction.chunks * VECTOR_BYTES} bytes here")
        corner = constant(origin[0], i32), constant(origin[1], i32)
        self._gemm = WarpGemm(instruction, size, corner, thread_index() % chip.lanes, a.row_bytes, period=None)
        self._gemm.clear()

    def accumulate(self) -> None:
        """Adds the product of what the two matrices hold now."""
        self._gemm.accumulate(self._b.chunk, self._a.chunk, meanwhile=())

    def __iter__(self) -> Iterator[tuple[Value, Value, Value]]:
        """This thread's sums, each after its row and its column."""
        (sums,) = self._gemm.fragments
        return sums.placed_sums()

"""Hopper's parts for a matrix product of one's own. They are public, and put our kernels' parts on plain arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from tilewright.lang import Array, Int, TraceError, Value, bf16, f16, f32
from tilewright.problem import Tensor
from tilewright.targets.nvidia import tma, wgmma
from tilewright.targets.nvidia.swizzle import SPANS_BYTES
from tilewright.targets.nvidia.tensor_map import ALIGNMENT_BYTES, MAX_BOX, TensorMap
from tilewright.tiles.core.smem_layouts import KMajor
from tilewright.tiles.core.tensor_maps import box_map, can_describe, declare_map
from tilewright.tiles.epilogue import stmatrix_store
from tilewright.tiles.sm90.pipeline import Pipeline, Stage
from tilewright.tiles.sm90.roles import CONSUMER_GROUPS, CooperativeRoles, check_hopper
from tilewright.tiles.sm90.staging import Staging
from tilewright.tiles.sm90.warpgroup_sums import WarpgroupSums

# A store sends squares of this side, so many at a time.
PIECE, PIECES = wgmma.ROWS, 2

# The most sums that a consumer's thread has registers for.
MOST_SUMS = 192


def _matrix_map(array: Array, rows: int, columns: int) -> Value:
    check_hopper()
    if not isinstance(array, Array) or not array.is_global or len(array.shape) != 2:
        raise TraceError(f"TMA takes one of the kernel's arguments that is a matrix, not {array!r}")
    if array.vector_bytes < ALIGNMENT_BYTES:
        raise TraceError(f"TMA needs dense rows that start and end at multiples of 16 bytes, which {array.name} lacks")

    def map(arrays: Mapping[str, Tensor]) -> TensorMap:
        if not (tensor := arrays[array.name]).size or not can_describe(tensor):
            raise ValueError(f"TMA cannot describe {array.name}, of shape {tensor.shape} and strides {tensor.strides}")
        return box_map(tensor, columns, rows)

    return declare_map(f"{array.name}_map", map)


class TmaLoader:
    """Brings tiles of a matrix into a pipeline. What lies outside the matrix arrives as zeros."""

    blocks = 1

    def __init__(self, array: Array, rows: int, columns: int) -> None:
        self._map, self.dtype = _matrix_map(array, rows, columns), array.dtype
        if not isinstance(rows, int) or rows not in range(wgmma.GROUP_ROWS, MAX_BOX + 1, wgmma.GROUP_ROWS):
            raise TraceError(f"a tile's rows must be a multiple of {wgmma.GROUP_ROWS} up to {MAX_BOX}, not {rows!r}")
        if not isinstance(columns, int) or columns * array.dtype.bytes not in SPANS_BYTES:
            raise TraceError(f"a tile's row must take 32, 64 or 128 bytes, and {columns!r} of {array.dtype} do not")
        self.layout = KMajor(rows, columns, array.dtype.bytes)

    def load(self, stage: Stage, row: Int, column: Int) -> None:
        """Starts the copy of the tile whose first element this is."""
        tma.load(self._map, stage[self].address, stage.full, [column, row])


class WarpgroupProduct(WarpgroupSums):
    """The fp32 sums of one tile of `a @ b.T`. Each of the two consumer warpgroups holds half of the rows."""

    def __init__(self, roles: CooperativeRoles, pipeline: Pipeline, a: TmaLoader, b: TmaLoader) -> None:
        if a.dtype != b.dtype or a.dtype not in (f16, bf16) or a.layout.depth != b.layout.depth:
            raise TraceError("a and b must both be f16 or both bf16, in tiles with equally many columns")
        self.shape = rows, columns = a.layout.rows, b.layout.rows
        most = MOST_SUMS * roles.consumer_threads
        if rows % (CONSUMER_GROUPS * wgmma.ROWS) or rows * columns > most:
            raise TraceError(f"a's tile needs 128 or 256 rows, and the product at most {most} sums, not {self.shape}")
        self._pipeline, self._loaders = pipeline, (a, b)
        super().__init__(roles, (a.dtype, b.dtype), f32, (rows // CONSUMER_GROUPS, columns), [pipeline])

    def accumulate(self) -> None:
        """Waits for the pipeline's next stage, and starts to add its product. The stage before it is released."""
        with self.consumer_wait(self._pipeline) as stage:
            a, b = (stage[each] for each in self._loaders)
            self._multiply(a, b, self._sums, self._started)
            self._overlap(self._started)

    def finish(self) -> None:
        """Waits for the products. It comes after at least one `accumulate`, and before any sum is read."""
        self._drain()

    def __iter__(self) -> Iterator[tuple[Value, Value, Value]]:
        """This thread's sums, each after its row and its column in the tile."""
        return self.accumulators.placed_sums()


class TmaStore:
    """Stores products in a 16-bit matrix, while the next one is multiplied. What lies outside the matrix is dropped."""

    def __init__(self, roles: CooperativeRoles, array: Array) -> None:
        self._map, self._type, self._roles = _matrix_map(array, PIECE, PIECE), array.dtype, roles
        if array.dtype not in (f16, bf16):
            raise TraceError(f"{array.name} must be f16 or bf16 to be stored by TMA, not {array.dtype}")
        self._piece_bytes = PIECE * PIECE * array.dtype.bytes
        self._staging = Staging(roles, PIECES * self._piece_bytes)
        array.is_written = True

    def store(
        self,
        product: WarpgroupProduct,
        row: Int,
        column: Int,
        epilogue: Callable[[Value, Value, Value], Value] = lambda row, column, total: total,
    ) -> None:
        """The tile's first element goes to this place. `epilogue` takes a sum's place in the matrix and the sum."""
        rows, columns = product.shape
        if columns % PIECE:
            raise TraceError(f"a product that TMA stores needs a multiple of {PIECE} columns, not {columns}")
        sums, group_rows = product.accumulators, rows // CONSUMER_GROUPS
        own_row, own_column = sums.lane[0] + sums.origin[0] + row, sums.lane[1] + column
        addresses = self._staging.square_addresses(self._type, PIECE)
        pieces = [(down, across) for down in range(0, group_rows, PIECE) for across in range(0, columns, PIECE)]
        for first in range(0, len(pieces), PIECES):
            slots = dict(zip(range(0, PIECES * self._piece_bytes, self._piece_bytes), pieces[first:], strict=False))
            self._staging.wait_until_free()
            for slot, (top, left) in slots.items():
                for step, address in addresses.items():
                    places = ((top + down, left + step + across) for across, down in stmatrix_store.OFFSETS)
                    values = [epilogue(own_row + each[0], own_column + each[1], sums[each]) for each in places]
                    stmatrix_store.store_planes(address + slot, self._type, values)
            first_row = self._roles.first_row(group_rows) + row
            copies = (
                (self._staging.address + slot, [column + left, first_row + top]) for slot, (top, left) in slots.items()
            )
            self._staging.send(self._map, copies)

    def finish(self) -> None:
        """Comes after the consumers' last store."""
        self._staging.finish()

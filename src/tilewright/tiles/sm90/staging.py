"""The buffer in shared memory through which a consumer warpgroup's outputs leave by TMA."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tilewright.lang import Int, Type, Value, shared, when
from tilewright.targets.nvidia import tma, wgmma
from tilewright.targets.nvidia.dialect import SHARED_ALIGNMENT_BYTES
from tilewright.targets.nvidia.swizzle import swizzled
from tilewright.tiles.epilogue import stmatrix_store
from tilewright.tiles.sm90.roles import CONSUMER_GROUPS, CooperativeRoles


class Staging:
    """Each warpgroup has `group_bytes` from `address` on. It waits until they are free, fills them, and sends them."""

    def __init__(self, roles: CooperativeRoles, group_bytes: int) -> None:
        self._roles = roles
        self.address = (
            shared("staging", CONSUMER_GROUPS * group_bytes, SHARED_ALIGNMENT_BYTES) + roles.group * group_bytes
        )

    def square_addresses(self, type: Type, columns: int) -> dict[int, Value]:
        """For a piece of 64 rows and so many `columns`: a lane's address in each square, by its first column."""
        column, row = stmatrix_store.lane_plane(self._roles.lane)
        row += self._roles.warp_in_group * wgmma.WARP_ROWS
        row_bytes = columns * type.bytes
        return {
            step: self.address + swizzled(row * row_bytes + (column + step) * type.bytes, row_bytes)
            for step in range(0, columns, stmatrix_store.SIDE)
        }

    def wait_until_free(self) -> None:
        self.finish()
        self._roles.sync_group()

    def send(self, map: Value, pieces: Iterable[tuple[Value, Sequence[Int]]]) -> None:
        """Each piece comes as its address in the buffer and its place in the tensor."""
        tma.fence_proxy()
        self._roles.sync_group()
        with when(self._roles.leads_group()):
            for address, at in pieces:
                tma.store(map, address, at)
            tma.commit_stores()

    def finish(self) -> None:
        """The group's leader waits until the buffer has been read. A block must not end before that."""
        with when(self._roles.leads_group()):
            tma.wait_for_stores()

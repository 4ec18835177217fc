"""The parts that kernels are built from. Each declares its own arguments and shared memory when it is made."""

from tilewright.targets.capabilities import follow_previous_kernel
from tilewright.tiles.sm90.matrices import TmaLoader, TmaStore, WarpgroupProduct
from tilewright.tiles.sm90.pipeline import Pipeline
from tilewright.tiles.sm90.roles import CooperativeRoles
from tilewright.tiles.warp.matrices import SharedMatrix, WarpProduct

__all__ = [
    "CooperativeRoles",
    "Pipeline",
    "SharedMatrix",
    "TmaLoader",
    "TmaStore",
    "WarpProduct",
    "WarpgroupProduct",
    "follow_previous_kernel",
]

"""The parts that kernels are built from. Each declares its own arguments and shared memory when it is made."""

from tilewright.tiles.warp.matrices import SharedMatrix, WarpProduct

__all__ = ["SharedMatrix", "WarpProduct"]

"""Implicit GEMM for every target and every problem, on the chip's warp-level instruction."""

from tilewright.kernels.portable import mainloop

ALGORITHMS = mainloop.specialised, mainloop.portable

"""Implicit GEMM on Hopper, by TMA and wgmma. The mainloops differ in how they load the input."""

from tilewright.kernels.sm90 import gather, halo, im2col, winograd

ALGORITHMS = im2col.im2col, halo.halo, gather.gather, winograd.winograd

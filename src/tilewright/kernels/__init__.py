"""One algorithm a file, each with the configs that it can run."""

from tilewright.kernels.algorithm import Algorithm
from tilewright.kernels.halo import halo
from tilewright.kernels.im2col import im2col

ALGORITHMS = {algorithm.name: algorithm for algorithm in (im2col, halo)}

__all__ = ["ALGORITHMS", "Algorithm"]

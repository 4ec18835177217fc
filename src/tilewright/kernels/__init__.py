"""One algorithm a file, each with the configs that it can run."""

from tilewright.kernels.algorithm import Algorithm
from tilewright.kernels.banded import banded
from tilewright.kernels.depthwise import depthwise
from tilewright.kernels.gather import gather
from tilewright.kernels.halo import halo
from tilewright.kernels.im2col import im2col
from tilewright.kernels.narrow import narrow
from tilewright.kernels.paired import paired
from tilewright.kernels.portable import portable

DEPTHWISE_ALGORITHMS = depthwise, banded, paired
ALGORITHMS = {each.name: each for each in (portable, im2col, halo, gather, narrow, *DEPTHWISE_ALGORITHMS)}

__all__ = ["ALGORITHMS", "DEPTHWISE_ALGORITHMS", "Algorithm"]

"""One algorithm a file, each with the configs that it can run."""

from tilewright.kernels.algorithm import Algorithm
from tilewright.kernels.banded import banded
from tilewright.kernels.depthwise import depthwise
from tilewright.kernels.gather import gather
from tilewright.kernels.gradients.banded import banded_gradient
from tilewright.kernels.gradients.depthwise import depthwise_gradient
from tilewright.kernels.gradients.patch import patch_gradient
from tilewright.kernels.halo import halo
from tilewright.kernels.im2col import im2col
from tilewright.kernels.narrow import narrow
from tilewright.kernels.paired import paired
from tilewright.kernels.portable import portable, specialised

DEPTHWISE_ALGORITHMS = depthwise, banded, paired
_GRADIENTS = patch_gradient, banded_gradient, depthwise_gradient
# Where the cost model ties, the earlier wins.
_MAIN_LOOPS = specialised, portable, im2col, halo, gather
ALGORITHMS = {each.name: each for each in (*_MAIN_LOOPS, narrow, *DEPTHWISE_ALGORITHMS, *_GRADIENTS)}

__all__ = ["ALGORITHMS", "DEPTHWISE_ALGORITHMS", "Algorithm"]

"""Direct weight gradients, by boxes of pixels (tiles/direct/box_sums.py). The mainloops take the others as GEMMs."""

from tilewright.kernels.wgrad import banded, depthwise, patch

ALGORITHMS = patch.patch_gradient, banded.banded_gradient, depthwise.depthwise_gradient

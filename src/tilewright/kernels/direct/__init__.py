"""Direct convolution for depthwise layers and narrow groups, whose few channels would leave a GEMM tile empty."""

from tilewright.kernels.direct import banded, depthwise, narrow, paired

DEPTHWISE_ALGORITHMS = depthwise.depthwise, banded.banded, paired.paired
ALGORITHMS = narrow.narrow, *DEPTHWISE_ALGORITHMS

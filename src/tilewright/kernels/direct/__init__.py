"""Direct convolution for depthwise layers and narrow groups, whose few channels would leave a GEMM tile empty."""

from tilewright.kernels.direct import banded, depthwise, narrow, paired

ALGORITHMS = narrow.narrow, depthwise.depthwise, banded.banded, paired.paired

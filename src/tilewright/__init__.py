"""Convolution and GEMM kernels for matrix engines, written in Python."""

from tilewright import grad, lang, tiles
from tilewright.api.conv import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from tilewright.api.matmul import matmul
from tilewright.api.norm import group_norm
from tilewright.api.public import explain
from tilewright.custom.jit import autotune, jit
from tilewright.custom.launch import launch
from tilewright.emulator import KernelFault
from tilewright.models import disable, enable, report, sharded, warmup
from tilewright.ops.describe.layouts import from_layout, to_layout
from tilewright.planning.preferences import force, prefer, tuning
from tilewright.runtime.emulation import emulate

__version__ = "0.1.0"

__all__ = [
    "KernelFault",
    "autotune",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "disable",
    "emulate",
    "enable",
    "explain",
    "force",
    "from_layout",
    "grad",
    "group_norm",
    "jit",
    "lang",
    "launch",
    "matmul",
    "prefer",
    "report",
    "sharded",
    "tiles",
    "to_layout",
    "tuning",
    "warmup",
]

"""Convolution and GEMM kernels for matrix engines, written in Python."""

from tilewright import grad, lang, release, tiles
from tilewright.api.conv import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from tilewright.api.matmul import matmul
from tilewright.api.norm import group_norm
from tilewright.api.prepared import prepare
from tilewright.api.public import explain
from tilewright.custom.jit import autotune, jit
from tilewright.custom.launch import launch
from tilewright.emulator import KernelFault
from tilewright.models import disable, enable, freeze, report, rewrite, sharded, warmup
from tilewright.ops.describe.layouts import from_layout, to_layout
from tilewright.planning.preferences import force, prefer, tuning, use_bundle
from tilewright.runtime.emulation import emulate

__version__ = release.VERSION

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
    "freeze",
    "from_layout",
    "grad",
    "group_norm",
    "jit",
    "lang",
    "launch",
    "matmul",
    "prefer",
    "prepare",
    "report",
    "rewrite",
    "sharded",
    "tiles",
    "to_layout",
    "tuning",
    "use_bundle",
    "warmup",
]

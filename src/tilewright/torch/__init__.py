"""Importing this registers `torch.ops.tilewright`, which loading an exported program needs."""

import tilewright.ops.autograd.flops  # noqa: F401

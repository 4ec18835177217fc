"""Importing this registers `torch.ops.tilewright`, which loading an exported program needs."""

import tilewright.ops.autograd.operators  # noqa: F401
